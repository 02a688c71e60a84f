"""What a release has offered keeps working. Add to tests/released/, and never change or remove."""

import dataclasses
import inspect
import json
import shutil

import pytest

import nodelaunch
from nodelaunch.config.commandflags import FLAGS
from nodelaunch.config.spec import Spec

from harness import ROOT

RELEASED = ROOT / "tests/released"


def field_names(value, path=""):
    if isinstance(value, dict):
        below = (field_names(item, f"{path}.{name}") for name, item in value.items())
        return {f"{path}.{name}" for name in value}.union(*below)
    items = value if isinstance(value, list) else ()
    return set().union(*(field_names(item, path) for item in items))


def test_flags_remain():
    for command, flags in json.loads((RELEASED / "flags.json").read_text()).items():
        assert set(flags.split()) <= set({"agent": Spec, **FLAGS}[command].spellings())


def test_python_names_arguments_and_fields_remain():
    for name, released in json.loads((RELEASED / "api.json").read_text()).items():
        value = getattr(nodelaunch, name)
        if dataclasses.is_dataclass(value):
            assert set(released) <= {field.name for field in dataclasses.fields(value)}
        else:
            parameters = inspect.signature(value).parameters.values()
            named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            assert named[: len(released)] == released


@pytest.mark.parametrize("name", ["result.json", "events.jsonl"])
def test_run_record_keeps_the_fields_of_version_1(box, name):
    assert box.launch(1, "sys.exit(3)", "--log_dir=logs").wait() == 3
    (written,) = box.path.glob(f"logs/*/{name}")
    old, new = (
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in (RELEASED / "run-1" / name, written)
    )
    assert ".cause.summary" in field_names(old) and field_names(old) <= field_names(new)


def test_job_record_of_version_1_opens(box):
    shutil.copytree(RELEASED / "job-1/state", box.env["XDG_STATE_HOME"])
    shutil.copytree(RELEASED / "job-1/folder", box.path / "folder")
    (job,) = json.loads(box.run("status", "--json").out)["jobs"]
    assert [job[key] for key in ("id", "name", "state", "status")] == [
        "run-3f1a07",
        "lm",
        "failed",
        3,
    ]
    assert "rank 0 on boxa (pid 4243) exited with code 3\n    out of tape" in job["report"]
    assert (job["cause"]["rank"], job["cause"]["error"]) == (0, "out of tape")
    assert box.run("logs", "lm").out == "out of tape\n"


def test_submit_takes_false_and_true_as_released(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(nodelaunch.LaunchError, match="sbatch is not on PATH"):  # the last check
        nodelaunch.submit(__file__, standalone=False, max_restarts=True)


def test_job_file_of_version_1_opens(box):
    job = box.run("submit", "--script_only", RELEASED / "job-1.toml")
    assert job.status == 0
    for wanted in (
        "--nodes=2",
        "--gres=gpu:2",
        "--mem=4096M",
        "--cpus-per-task=5",
        "--time=1:00:00",
        "image.sif",
        '"seed": 7',
        '"MODE": "fast"',
        '"after": {"server": 2}',
        "--grace=10",
    ):
        assert wanted in job.out
