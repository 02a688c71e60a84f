"""A job runs the code that was submitted, and its report says which that was."""

import json
import os
import subprocess
import sys

import pytest

from nodelaunch.jobs.codecopy import plan_copy
from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.system.programs import read_commit

from harness import assert_refused, until


@pytest.fixture
def repository(box):
    box.write(".gitignore", "data/\nmarks/\njob*.*\n*state/\n")
    box.write("data/set", "old data")
    box.write("src/model.py", "SAYS = 'committed'")
    box.write(
        "run/train.py", "import model, new; print('ran', model.SAYS, open('../data/set').read())"
    )
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t", "commit", "-qm."],
    ):
        subprocess.run(["git", *words], cwd=box.path, check=True)
    box.write("run/new.py", "")
    box.env["PYTHONPATH"] = str(box.path / "src")
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=box.path, text=True).strip()


@pytest.fixture
def cli(box, slurm_cluster):
    return lambda *words, **more: box.run(
        *words, via=slurm_cluster.on("login"), cwd=box.path / "run", **more
    )


@pytest.mark.xdist_group("slurm")
def test_a_job_that_starts_later_runs_the_copy(box, repository, cli, slurm_cluster):
    box.write("src/model.py", "SAYS = 'submitted'")
    flags = [
        "--copy_code",
        "--sbatch_arg=--hold",
        "--env=A_TOKEN=hidden",
        "--log_dir=logs",
        "--json",
    ]
    (job,) = json.loads(cli("submit", *flags, box.path / "run/train.py", umask=0o027).out)["jobs"]
    box.write("src/model.py", "SAYS = 'edited'"), box.write("data/set", "new data")
    for name in ("train.py", "new.py"):
        (box.path / "run" / name).unlink()
    assert "pending" in cli("report", job["id"]).out
    slurm_cluster.output("login", "scontrol", "release", job["id"])
    assert cli("wait", job["id"]).status == 0
    assert cli("logs", job["id"], "--rank=0").out == "ran submitted new data\n"
    for name in (job["id"], "logs"):
        report = json.loads(cli("report", name, "--json").out)
        assert report["code"] == [{"commit": repository, "dirty": True, "copy": True}]
    modes = [
        os.stat(f"{job['folder']}/{name}").st_mode & 0o777
        for name in ("", "output.log", "job.sbatch")
    ]
    assert modes[0] == 0o750 and modes[1] & 0o040 and modes[2] == 0o600


@pytest.mark.xdist_group("slurm")
def test_what_cannot_be_copied_is_refused(box, repository, cli):
    box.write("run/weights.bin", "x" * 50_000), box.write("data/tool.py", "")
    big = cli("submit", "--copy_code", "--copy_code_limit=40K", "train.py")
    assert_refused(box, big, "over its limit of 40 KiB", '"run/weights.bin" (49 KiB)')
    assert_refused(box, cli("submit", "--copy_code", "../data/tool.py"), "ignored by git")
    (box.path / ".git").rename(box.path / "data/git")
    assert_refused(box, cli("submit", "--copy_code", "train.py"), "git init")
    assert not (box.path / "run/nodelaunch-jobs").exists()


def test_commit_and_versions_are_recorded_with_no_flag(box, repository):
    job = box.launch(1, "await_mark('done')", "--log_dir=data/logs")
    until(
        lambda: any('"commit"' in path.read_text() for path in box.path.glob("data/*/*/job.jsonl"))
    )
    box.mark("done")
    assert job.wait() == 0
    text = box.run("report", "data/logs").out
    assert (
        f"commit {repository[:12]} with uncommitted changes; Python {sys.version.split()[0]}, "
        in text
    )


def test_tracked_files_are_copied_from_any_folder_and_arguments_follow(
    box, repository, monkeypatch
):
    monkeypatch.chdir(box.path)
    words = ["run/new.py", f"--model={box.path}/src/model.py", f"{box.path}/src"]
    spec = SubmitSpec({"log_dir": ["src"]}, words)
    copy = plan_copy(spec, f"{box.path}/jobs/1", box.env)
    assert copy.adapt(spec, {}).words == (words[0], f"--model={copy.target}/src/model.py", words[2])
    assert [read_commit(".", f"run/{n}.py", box.env)[1] for n in ("train", "new")] == [False, True]


def test_secrets_among_the_arguments_stay_out_of_the_record(box):
    words = ["--wandb_key=abcdef1", "--hf-token", "abcdef2", "--max_tokens", "1000000"]
    assert box.run("--log_dir=L", box.script(""), *words).status == 0
    record = next(box.path.glob("L/*/events.jsonl")).read_text()
    assert "abcdef" not in record and "1000000" in record


def test_env_takes_patterns(box):
    env = {"HF_HOME": "h", "HF_TOKEN": "secret", "SHF_X": "x"}
    box.env = {name: value for name, value in box.env.items() if not name.startswith("HF_")}
    script = box.script("")
    said = box.run("run", "--dry_run", "--env=HF_*", "--env=NO_SUCH_*", script, env=env).err
    assert "HF_HOME, HF_TOKEN" in said and "SHF_X" not in said and "NO_SUCH_* matches no" in said
    batch = box.run(
        "submit", "--script_only", "--container=image", "--env=HF_*", script, env=env
    ).out
    assert "--env=HF_HOME --env=HF_TOKEN image" in batch and "secret" not in batch
