"""--auto_snapshot with the real Trainers. tests/frameworks has many more variants."""

import json
import zipfile

import pytest
from autosnapshots import LIGHTNING, TRAINER, assert_resumes_exactly

from harness import assert_refused

FAILS_TWICE = "print('working'); sys.exit(ATTEMPT < 2)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "ranks", "words"),
    [(TRAINER, 2, "accumulation=2 resume"), (LIGHTNING, 1, "workers=2 persistent resume")],
    ids=["trainer", "lightning"],
)
def test_unchanged_script_resumes_bit_for_bit(box, script, ranks, words):
    job = assert_resumes_exactly(box, script, ranks, words, deaths=[5, 7])
    assert "from the snapshot of step 6, from memory" in job.err and "itself" not in job.err


def test_first_restart_without_a_snapshot_names_the_flag(box):
    job = box.launch(1, FAILS_TWICE, "--max_restarts=2", "--log_dir=logs")
    assert job.wait() == 0
    [line] = [line for line in job.err.splitlines() if "--auto_snapshot" in line]
    assert "the script resumes only if it does so itself" in line
    assert job.err.index("restart 1 of 2") < job.err.index(line) < job.err.index("restart 2 of 2")
    seconds = json.loads(box.run("report", "logs", "--json").out)["seconds"]
    assert seconds["unconfirmed"] > 0


def test_script_with_no_trainer_is_told_that_nothing_was_saved(box):
    source = "assert not [name for name in sys.modules if name.startswith('nodelaunch')]"
    job = box.launch(2, source, "--auto_snapshot")
    assert job.wait() == 0
    assert "nothing was saved" in job.err and "snapshot.State" in job.err.splitlines()[-1]


@pytest.mark.parametrize("flags", [[], ["--auto_snapshot"], ["--auto_snapshot", "--preload=json"]])
def test_trainer_is_patched_only_with_the_flag(box, flags):
    box.write("transformers/__init__.py", "")
    box.write("transformers/trainer.py", "")
    box.write("nodelaunch_stand_in/nodelaunch/__init__.py", "")
    box.write("nodelaunch_stand_in/nodelaunch/snapshot/auto.py", "print('adapted')")
    source = "sys.path.insert(0, 'nodelaunch_stand_in'); import transformers.trainer"
    job = box.launch(1, source, *flags)
    assert job.wait() == 0 and job.out == "adapted\n" * bool(flags)


def test_flag_needs_the_hook(box):
    job = box.launch(1, "ready()", "--auto_snapshot", "--no_stack_hook")
    assert_refused(box, job, "--auto_snapshot and --no_stack_hook exclude each other")


@pytest.mark.parametrize(
    ("damage", "step"),
    [
        ({}, 7),
        ({"trainer_state.json": None}, None),
        ({"trainer_state.json": 5}, None),
        ({"optimizer.pt": 40}, None),
        ({"optimizer.pt": 0}, None),
        ({"model.safetensors": -4}, None),
        ({"rng_state_0.pth": None}, None),
        ({"rng_state_1.pth": None, "rng_state_2.pth": None}, None),
    ],
)
def test_checkpoint_that_is_partly_written_is_told_from_a_whole_one(tmp_path, damage, step):
    import numpy
    import safetensors.numpy

    from nodelaunch.snapshot.auto.folders import step_if_whole

    (tmp_path / "trainer_state.json").write_text('{"global_step": 7}')
    safetensors.numpy.save_file({"weight": numpy.ones(9)}, tmp_path / "model.safetensors")
    for name in ("optimizer.pt", *(f"rng_state_{rank}.pth" for rank in range(3))):
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("data.pkl", bytes(100))
    for name, length in damage.items():
        data = (path := tmp_path / name).read_bytes()
        path.unlink() if length is None else path.write_bytes(data[:length])
    assert step_if_whole(tmp_path) == step
