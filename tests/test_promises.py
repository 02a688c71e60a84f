"""What a release has offered keeps working. Add to tests/released/, and never change or remove."""

import dataclasses
import inspect
import json
import operator
import os
import shutil

import autosnapshots
import pytest

import nodelaunch
from nodelaunch.spec.commandflags import FLAGS
from nodelaunch.spec.flags import Spec

from harness import PEER_TORCH, ROOT, need_torch

RELEASED = ROOT / "tests/released"


def field_names(value, path=""):
    if isinstance(value, dict):
        below = (field_names(item, f"{path}.{name}") for name, item in value.items())
        return {f"{path}.{name}" for name in value}.union(*below)
    items = value if isinstance(value, list) else ()
    return set().union(*(field_names(item, path) for item in items))


def promised(kind):
    """Each release adds a file with what is new in it."""
    for path in RELEASED.glob(f"{kind}*.json"):
        yield from json.loads(path.read_text()).items()


def test_flags_remain():
    for command, flags in promised("flags"):
        assert set(flags.split()) <= set({"agent": Spec, **FLAGS}[command].spellings())


@pytest.mark.parametrize(("name", "released"), sorted(promised("api")))
def test_python_names_arguments_and_fields_remain(name, released):
    if name.startswith("snapshot.State"):
        need_torch()
    value = operator.attrgetter(name)(nodelaunch)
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


def test_job_record_of_version_1_gives_the_report_that_it_gave(box):
    old = json.loads((RELEASED / "record-1/report.json").read_text())
    new = json.loads(box.run("report", RELEASED / "record-1", "--json").out)
    assert field_names(old) <= field_names(new)
    for key in ("state", "wall_seconds", "goodput", "causes", "versions"):
        assert new[key] == old[key]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["sharded", "replicated"])
def test_snapshot_folder_opens(box, kind, version):
    need_torch(PEER_TORCH)
    shutil.copytree(RELEASED / f"snapshots-{version}" / kind, box.path / "d")
    script = f"""
        import torch; from nodelaunch import snapshot
        step, state = snapshot.load(weights_only=True)
        own = RANK if "{kind}" == "sharded" else 0
        assert state["weight"].equal(torch.arange(6).view(2, 3) + own)
        assert state["tied"].data_ptr() == state["weight"].data_ptr()
        print(step, state["weight"].dtype, state["column"].tolist(), state["lr"])
    """
    job = box.launch(2, script, "--snapshot_dir=d", "--preload=torch")
    assert job.wait() == 0
    assert job.out.count("7 torch.bfloat16 [1, 4] [0.5, None, 'cosine']") == 2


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


@pytest.mark.parametrize("ranks", [2, 1])
def test_snapshot_of_a_state_opens(box, ranks):
    need_torch(PEER_TORCH)
    shutil.copytree(RELEASED / "snapshots-state-1", box.path / "d")
    script = """
        import torch, torch.distributed as dist; from nodelaunch import snapshot
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 4))
        optimizer, notes = torch.optim.SGD(model.parameters(), 1, momentum=0.5), {}
        step = snapshot.State(model=model, optimizer=optimizer, notes=notes).restore()
        assert model.module.weight.equal(torch.arange(12.0).view(4, 3))
        assert optimizer.state[model.module.weight]["momentum_buffer"].eq(2).all()
        print(step, optimizer.param_groups[0]["lr"], notes)
        dist.barrier(); dist.destroy_process_group()
    """
    job = box.launch(ranks, script, "--snapshot_dir=d", "--preload=torch,torch._dynamo")
    assert job.wait() == 0 and job.out.count("7 0.25 {'epoch': 3}") == ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [autosnapshots.TRAINER, autosnapshots.LIGHTNING], ids=os.path.basename
)
def test_snapshot_of_a_trainer_opens(box, script):
    """Each sample is of a job that was killed in step 6."""
    need_torch(PEER_TORCH)
    shutil.copytree(RELEASED / "snapshots-auto-1" / script.stem, box.path / "d")
    job = autosnapshots.start(box, script, 2, "", "--auto_snapshot", "--snapshot_dir=d")
    assert job.wait() == 0 and "the snapshot of step 5, from disk" in job.err
    assert autosnapshots.trained(job) == [6, 7, 8, 9]
