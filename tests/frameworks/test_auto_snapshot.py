"""With --auto_snapshot, each variant of a script resumes exactly, and keeps the promises."""

import json
import os
import shutil
from importlib.metadata import version

import psutil
import pytest
from autosnapshots import (
    FLAGS,
    LIGHTNING,
    TRAINER,
    assert_resumes_exactly,
    environment,
    results,
    start,
    trained,
)
from snapshotjobs import steps_on_disk

from harness import need

both = pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])

# The snapshots before these are in the first epoch, at its end, and early and late in the second.
DEATHS = [3, 5, 6, 8]


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, "resume"),
        (1, "accumulation=2 workers=2"),
        (2, "workers=2 persistent"),
        (2, "lora class=WithAverage accumulation=3"),
        (1, "lora"),
        (1, "stream"),
        (2, "stream workers=1"),
        (2, "fsdp"),
        (2, "zero=2 resume"),
        (2, "zero=3 accumulation=2"),
    ],
)
def test_trainer(box, ranks, words):
    need("fsdp" not in words or version("accelerate") >= "1.16", "an Accelerate with FSDP on CPUs")
    assert_resumes_exactly(box, TRAINER, ranks, words, DEATHS)


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, "resume package=pytorch_lightning"),
        (1, "generator accumulation=2 workers=2"),
        (1, "workers=2 persistent"),
        (2, "workers=2"),
        (1, "stream"),
        (1, "stream workers=1 persistent"),
        (2, "fsdp"),
        (2, "zero=2"),
    ],
)
def test_lightning(box, ranks, words):
    assert_resumes_exactly(box, LIGHTNING, ranks, words, DEATHS)


@both
def test_later_training_gets_only_its_own_state(box, script):
    calm = start(box, script, 1, "stages steps=5", folder="calm")
    job = start(box, script, 1, "stages steps=5", *FLAGS, deaths=[3, 103])
    assert results(job)["0", "weights"] == results(calm)["0", "weights"]
    assert trained(job) == [1, 2, 3, 3, 4, 5, 101, 102, 103, 1, 2, 3, 4, 5, 103, 104, 105]
    assert "is of the script's training number 2, so number 1 runs again first" in job.err


@both
def test_finished_job_trains_no_more_unless_it_is_given_more_steps(box, script):
    def run(words):
        job = start(box, script, 1, words, "--snapshot_dir=d")
        return job, results(job)["0", "weights"]

    first, weights = run("import steps=6")
    again, same_weights = run("import steps=6")
    assert (trained(first), trained(again), same_weights) == ([*range(1, 7)], [], weights)
    assert trained(run("import steps=8")[0]) == [7, 8]
    other = start(box, script, 1, "import rate=0.5", "--snapshot_dir=d")
    assert other.wait() == 1 and "0.05, and this one has 0.5" in other.report


@both
def test_scripts_newer_checkpoint_is_taken_unless_it_is_partly_written(box, script):
    def run(words, *flags):
        job = start(box, script, 1, words, *flags)
        job.wait()
        return job

    flags = ["--auto_snapshot", "--snapshot_dir=d", "--max_restarts=0"]
    assert start(box, script, 1, "", *flags, deaths=[3]).wait() == 137
    assert run("steps=6").status == 0  # Without the flag, it leaves a checkpoint of step 6.
    shutil.copytree(box.path / "d", box.path / "e")
    job = run("resume steps=8", "--auto_snapshot", "--snapshot_dir=d")
    assert trained(job) == [7, 8] and "is newer than that snapshot" in job.err
    for path in [*box.path.glob("output/*/optimizer.pt"), *box.path.glob("output/*.ckpt")]:
        os.truncate(path, 100)
    job = run("resume steps=4", "--auto_snapshot", "--snapshot_dir=e")
    assert job.status == 0 and trained(job) == [3, 4] and "is passed over" in job.err


@pytest.mark.parametrize(
    ("script", "words", "why"),
    [
        (TRAINER, "class=OwnLoop", "OwnLoop has a training loop of its own"),
        (TRAINER, "class=OwnTrain", "has a train() of its own"),
        (LIGHTNING, "strategy=ddp_spawn", "starts processes of its own"),
    ],
)
def test_what_cannot_be_served_is_refused_before_it_trains(box, script, words, why):
    job = start(box, script, 1, words, *FLAGS, deaths=[0])
    assert job.wait() == 1 and why in job.report and "trains" not in job.out
    assert "no restart: the same error would come again" in job.err


@both
def test_preemption_saves_the_last_step_and_a_smaller_job_goes_on(box, script):
    flags = ["--auto_snapshot", "--snapshot_dir=d", "--snapshot_overhead=0.01"]
    job = start(box, script, 2, "steps=500 save_steps=500 pause=0.2", *flags)
    job.await_text("trains 7")
    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
        process.terminate()  # as Slurm does
    assert job.wait() == 143
    saved = steps_on_disk(box)[-1]
    assert saved >= max(7, trained(job)[-1] - 1)
    rest = start(box, script, 1, f"steps={saved + 2}", *flags)
    assert rest.wait() == 0 and trained(rest) == [saved + 1, saved + 2]


@both
def test_nan_is_rolled_back_past_the_scripts_own_checkpoint(box, script):
    calm = start(box, script, 1, "resume", folder="calm")
    job = start(box, script, 1, "resume nan", *FLAGS, "--fail_on=is nan", deaths=[0])
    assert results(job)["0", "weights"] == results(calm)["0", "weights"]
    assert trained(job) == [*range(1, 8), *range(5, 10)]


@pytest.mark.parametrize(("script", "words"), [(TRAINER, "class=SlowToSave"), (LIGHTNING, "")])
def test_steps_evaluations_and_saves_are_progress(box, script, words):
    flags = ["--auto_snapshot", "--hang_timeout=4", "--first_progress_timeout=100", "--log_dir=l"]
    job = start(box, script, 1, f"{words} steps=3 dawdle=2.5", *flags)
    assert job.wait() == 0
    assert json.loads(box.run("report", "l", "--json").out)["attempts"][0]["last_step"] == 3


def test_accelerate_launch_resumes_under_exec(box):
    calm = start(box, TRAINER, 2, "", folder="calm")
    accelerate = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", TRAINER]
    words = ["exec", *FLAGS, "--max_restarts=1", "--", *accelerate]
    job = box.start(*words, env=environment(box, deaths=[6]))
    assert results(job) == results(calm) and trained(job) == sorted([*range(1, 10), 6])
