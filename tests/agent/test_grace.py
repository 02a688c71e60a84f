"""Ranks get one shared grace, and can use it."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import FOREVER, alive, need_torch, state, until

CHECKPOINTS = """
    def checkpoint():
        mark(f"told{RANK}")
        await_mark("go")
        mark(f"saved{RANK}")
        sys.exit(0)
    on(signal.SIGTERM, checkpoint)
    ready()
    if RANK == 2:
        await_mark("fail")
        sys.exit(3)
    idle()
"""


@pytest.mark.parametrize("path", ["TERM", "HUP", "QUIT", "KILL", "failure", "reader"])
def test_ranks_can_checkpoint_on_every_path(box, path):
    job = box.launch(3, CHECKPOINTS, "--grace", FOREVER, stdout=subprocess.PIPE)
    box.ready(3)
    if path == "failure":
        box.mark("fail")
    elif path == "reader":
        job.process.stdout.close()
    else:
        job.signal(signal.Signals[f"SIG{path}"])
    box.read("told0"), box.read("told1")  # both are in their grace at once
    box.mark("go")
    box.await_nothing_left()
    assert box.marked("saved0") and box.marked("saved1")


def test_ranks_that_ignore_term_are_killed_at_one_deadline(box):
    # Were each given a grace of its own in turn, this would outlast the test's patience.
    source = "ignore_term(); daemon(f'd{RANK}', stubborn=True); await_all()\n"
    job = box.launch(42, source + "sys.exit(1) if RANK == 0 else idle()", "--grace", 3)
    assert job.wait() == 1
    assert not box.leftovers()
    assert "ranks 1-41 did not stop in time" in job.report


def test_stopped_rank_is_woken_to_checkpoint(box, both_modes):
    job = box.launch(1, CHECKPOINTS, "--grace", FOREVER)
    (rank,) = box.ready(1)
    os.kill(rank, signal.SIGSTOP)
    until(lambda: state(rank) == psutil.STATUS_STOPPED)
    box.mark("go")
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert box.marked("saved0")


@pytest.mark.parametrize("wrapped", [False, True])
def test_dataloader_workers_live_until_the_checkpoint_is_done(box, wrapped):
    need_torch()
    source = """
        from torch.utils.data import DataLoader
        def checkpoint():
            mark("saved", sum(int(next(batches)) for _ in range(200)))
            sys.exit(0)
        if __name__ == "__main__":
            batches = iter(DataLoader(range(10_000), num_workers=2))
            next(batches)
            on(signal.SIGTERM, checkpoint)
            ready()
            idle()
    """
    command = [box.script(source)]
    if wrapped:
        box.flags.clear()
        command = ["--no_python", "sh", "-c", '"$@"; true', "sh", sys.executable, *command]
    job = box.start("--grace", FOREVER, *command)
    box.ready(1)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert box.marked("saved") and box.read("saved") == str(sum(range(1, 201)))
    assert not box.leftovers()


def test_children_of_an_ended_rank_are_stopped_while_another_rank_saves(box, both_modes):
    source = """
        child(f"child{RANK}")
        if RANK == 0:
            on(signal.SIGTERM, lambda: (await_mark("go"), sys.exit(0)))
        ready()
        idle()
    """
    job = box.launch(2, source, "--grace", FOREVER)
    box.ready(2)
    job.signal(signal.SIGTERM)
    until(lambda: not alive(box.pid("child1")), "rank 1's child to end")
    assert alive(box.pid("child0"))
    box.mark("go")
    assert job.wait() == 143
