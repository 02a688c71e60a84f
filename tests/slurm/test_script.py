"""Rendering and job files. No Slurm is needed here."""

import json
import os
import subprocess

import pytest

from nodelaunch.slurm.script import DOCKER_FUNCTION

from harness import LAUNCHER, ROOT, assert_refused, need_program

EXAMPLE = ROOT / "scripts/examples/roles/job.toml"
NASTY = 'it\'s "$(touch pwned)" `x` # \\ %j'


def submit(box, *words):
    job = box.spawn([*LAUNCHER, "submit", *words], env={"PATH": "/nonexistent"})
    job.wait()
    return job


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            ["--cpus=4", "--requeue", f"--name={NASTY}", f"--env=A={NASTY}", "t.py", NASTY, "a\nb"],
            "\n    --kill-on-bad-exit=1 --cpus-per-task=4",
        ),
        (["--container=i.sif", "--gpus_per_node=1", "--mount=/data", "t.py"], "--bind=/data:/data"),
        (["--container=i.sqsh", "--mount=/data:/d", "t.py"], "--container-image=i.sqsh"),
        (["--container=pytorch/pytorch:2", "--env=HF_TOKEN", "t.py"], "docker rm --force"),
        (
            ["--setup=module load cuda", "--array=0-3%2", "--sbatch_arg=--mail-type=END", "t.py"],
            "#SBATCH --mail-type=END",
        ),
        ([EXAMPLE], "#SBATCH --nodes=2\n"),
    ],
)
def test_script_needs_no_slurm_and_passes_shellcheck(box, words, expected):
    job = submit(box, "--script_only", *words)
    assert job.status == 0 and expected in job.out
    assert not (box.path / "nodelaunch-jobs").exists()
    check = [need_program("shellcheck"), "-"]
    assert subprocess.run(check, input=job.out, text=True, capture_output=True).stdout == ""


def test_missing_slurm_and_bad_flags(box):
    script = box.script("")
    assert_refused(box, submit(box, script), "sbatch is not on PATH", status=127)
    assert_refused(box, submit(box, "--name=a\n#SBATCH -x", script), "one line of text")
    assert_refused(box, submit(box, "--spare_nodes=1", script), "needs --max_restarts")
    assert_refused(box, submit(box, "--array=0-9999999", script), "up to 100,000 tasks")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "replicas = 2",
            "replica = 2",
            'roles.server: unknown key "replica"; did you mean replicas?',
        ),
        ("gpus = 1", 'gpus = "one"', "roles.server.gpus: expected the GPUs of one replica"),
        ("gpus = 1", "gpus = 2", "roles.server needs 4 GPUs a node"),
        ("gpus = 1", "nodes = 3", "roles.server.replicas: expected a multiple of nodes"),
        ('["server"]', '["servers"]', 'roles.trainer.after: there is no role "servers"'),
        ("seed = 100", 'after = "trainer"', "server, trainer would wait for ever"),
        ('command = ["python", "trainer.py"]', "", "roles.trainer.command: expected words"),
        ("gpus_per_node = 2", "gpus_per_node = -2", "job.toml: gpus_per_node: expected a whole"),
        ('"roles-example"', "roles-example", "line 4"),
        ("version = 1", "version = 2", "reads version 1"),
    ],
)
def test_mistake_in_a_job_file_names_the_key_and_the_fix(box, old, new, message):
    box.write("job.toml", EXAMPLE.read_text().replace(old, new, 1))
    assert_refused(box, submit(box, "--script_only", "job.toml"), message)


def test_gres_bounds_the_roles_of_a_node(box):
    box.write("job.toml", EXAMPLE.read_text().replace("gpus_per_node = 2", 'gres = "gpu:big:2"'))
    assert "#SBATCH --nodes=2\n" in submit(box, "--script_only", "job.toml").out


def test_job_file_is_read_as_people_save_it_in_any_locale(box):
    text = '[roles.a]\nreplicas = "2"\ncommand = "python\N{NO-BREAK SPACE}träin.py"\n'
    (box.path / "JOB.TOML").write_bytes(text.encode("utf-8-sig").replace(b"\n", b"\r\n"))
    for env in ({}, {"LC_ALL": "C", "PYTHONUTF8": "0"}):
        job = box.run("submit", "--script_only", "JOB.TOML", env=env)
        assert job.status == 0 and "--nproc_per_node=2" in job.out
        assert "träin.py'" in job.out
    assert "python 'träin.py'" in box.run("submit", "--script_only", "JOB.TOML").out


@pytest.mark.parametrize(
    ("devices", "visible", "expected"),
    [
        (["nvidiactl"], "0,1", '--gpus "device=4,5"'),
        (["nvidiactl"], "MIG-a", '--gpus "device=MIG-a" --env CUDA_VISIBLE_DEVICES=MIG-a'),
        (["kfd"], "0,1", "--device /dev/kfd --device /dev/dri --group-add"),
        (["kfd"], "0,1", "--env ROCR_VISIBLE_DEVICES=4,5"),
    ],
)
def test_docker_gets_the_steps_devices(box, devices, visible, expected):
    for device in devices:
        box.write(f"root/dev/{device}", "")
    box.write("bin/docker", '#!/bin/sh\necho "$@"', 0o755)
    env = {"PATH": f"{box.path}/bin:{box.env['PATH']}", "NODELAUNCH_SYSROOT": "root"}
    env |= {"CUDA_VISIBLE_DEVICES": visible, "SLURM_STEP_GPUS": "4,5"}
    job = box.spawn(["bash", "-c", f"{DOCKER_FUNCTION}\nin_docker image"], env=env)
    assert job.wait() == 0 and expected in job.out and ("--gpus" in job.out) != ("kfd" in devices)
    assert f"--group-add {os.getgid()} " in job.out and "--env USER=" in job.out


def test_roles_are_refused_before_slurm_22_05(box):
    box.write("bin/sinfo", "#!/bin/sh\necho slurm 21.08.8", 0o755)
    box.write("bin/sbatch", "#!/bin/sh\ntouch marks/submitted", 0o755)
    job = box.run("submit", EXAMPLE, env={"PATH": f"{box.path}/bin:{box.env['PATH']}"})
    assert_refused(box, job, "before Slurm 22.05", "21.08")


@pytest.mark.parametrize(
    ("in_slurm", "written", "state", "words"),
    [
        ("TIMEOUT", 143, "failed", "Slurm says TIMEOUT: the job reached its time limit"),
        ("OUT_OF_MEMORY", 137, "failed", "raise --mem"),
        ("OUT_OF_MEMORY", 0, "completed", ""),
        ("STAGE_OUT", 0, "running", ""),
        ("REQUEUE_HOLD", 1, "pending", ""),
        ("PREEMPTED", 143, "pending", ""),
        ("OF_THE_FUTURE", 0, "unknown", ""),
    ],
)
def test_slurms_states(box, in_slurm, written, state, words):
    box.write("bin/sbatch", "#!/bin/sh\necho 7", 0o755)
    box.env["PATH"] = f"{box.path}/bin:{box.env['PATH']}"
    assert box.run("submit", box.script("")).status == 0
    (folder,) = box.path.glob("nodelaunch-jobs/*")
    (folder / "status").write_text(str(written))
    box.write("bin/squeue", f"#!/bin/sh\necho '7|{in_slurm}|None|nodelaunch:{folder.name}'", 0o755)
    (job,) = json.loads(box.run("status", "--json").out)["jobs"]
    assert job["state"] == state and words in job["report"]
    box.write("bin/scancel", "#!/bin/sh\ntouch marks/cancelled", 0o755)
    assert box.run("stop", "7").status == 0
    assert box.marked("cancelled") == (state not in ("failed", "completed"))
