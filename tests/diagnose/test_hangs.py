"""--hang_timeout, heartbeat(), and the stacks and clean commands."""

import os
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import LAUNCHER, alive, need_torch, until

PATIENT = ["--first_progress_timeout", "200"]
SLEEPS = """
    def read_shard():
        idle()
    def wait_for_peers():
        idle()
    await_all()
    print("started")
    read_shard() if RANK == 2 else wait_for_peers()
"""
NO_PY_SPY = {"PATH": "/nonexistent"}
WITH_PY_SPY = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def outlast(seconds):
    """Here the passing of time is the very thing under test."""
    time.sleep(seconds)


def command(box, *words, **options):
    job = box.spawn([*LAUNCHER, *words], **options)
    job.wait()
    return job


@pytest.mark.slow
def test_hang_in_a_collective_points_at_the_odd_rank(box):
    need_torch()
    source = """
        import torch, torch.distributed as dist
        def read_shard():
            time.sleep(280)
        dist.init_process_group("gloo")
        dist.barrier()
        print("started")
        if RANK == 2:
            read_shard()
        dist.all_reduce(torch.ones(1))
    """
    job = box.launch(4, source, "--hang_timeout=2", *PATIENT, via=["prlimit", "--core=unlimited"])
    assert job.wait() == 124
    assert "ranks 0-1,3 wait in all_reduce; rank 2 is in read_shard, train.py:4" in job.err
    assert "rank 2, the odd one out" in job.err
    assert not box.leftovers() and not list(box.path.glob("core*"))


def assert_stopped_only_after(box, ranks, source):
    """The hang that follows shows that the short timeout was in force, and not the first one."""
    job = box.launch(ranks, source + "ready(); idle()", "--hang_timeout=2", *PATIENT)
    assert job.wait() == 124 and box.marked("ready0") and "any progress" not in job.err


@pytest.mark.parametrize(
    "source",
    [
        "nodelaunch.heartbeat(allow=4); time.sleep(4)",
        "nodelaunch.heartbeat(1, allow=10**30); time.sleep(4); nodelaunch.heartbeat(2)",
        "[nodelaunch.heartbeat(allow=odd) for odd in (None, 'long', -1, float('nan'))]",
    ],
)
def test_announced_pause_is_no_hang_and_ends(box, source):
    assert_stopped_only_after(box, 1, f"import nodelaunch; {source}\n")


def test_output_of_any_rank_is_progress(box):
    source = "for _ in range(30):\n    time.sleep(0.1)\n    if RANK == 0: print('.')\n"
    assert_stopped_only_after(box, 2, source)


def test_first_progress_has_its_own_timeout(box):
    assert box.launch(1, "time.sleep(1)", "--hang_timeout=0.1", *PATIENT).wait() == 0
    job = box.launch(1, "idle()", "--hang_timeout=200", "--first_progress_timeout=0.2")
    assert job.wait() == 124
    # With preload on a busy machine, the imports may be what uses the time up.
    assert re.search("(shown any progress for|imports have not ended after) 0.2 s", job.err)


def test_chatter_cannot_hide_the_hang_of_a_rank_that_beats(box):
    source = """
        import nodelaunch
        nodelaunch.heartbeat()
        while True:
            print("still here")
            time.sleep(0.02)
            if RANK == 0:
                nodelaunch.heartbeat()
    """
    job = box.launch(2, source, "--hang_timeout=2", *PATIENT)
    assert job.wait() == 124
    assert "no heartbeat from rank 1 for 2 s" in job.err


def test_beats_keep_a_silent_rank_alive_and_do_nothing_outside(box, both_modes):
    source = """
        import nodelaunch
        RANK and idle()  # it never beats, and outlasts the rank that does
        for _ in range(30): nodelaunch.heartbeat(); time.sleep(0.1)
        ready(); sys.exit()
        """
    assert_stopped_only_after(box, 2, source)
    assert (
        box.spawn([sys.executable, "-c", "import nodelaunch; nodelaunch.heartbeat()"]).wait() == 0
    )


def test_clock_pauses_while_the_reader_is_stalled(box):
    source = "ready(); print('x' * 20_000_000)"
    job = box.launch(1, source, "--hang_timeout=1", *PATIENT, stdout=subprocess.PIPE)
    box.ready(1)
    outlast(3)
    job.process.stdout.read()
    assert job.wait() == 0


def test_clock_pauses_while_the_job_is_suspended(box):
    source = "print('x'); ready(); await_mark('go')"
    options = {"start_new_session": False, "preexec_fn": os.setpgrp}
    job = box.launch(1, source, "--hang_timeout=2", *PATIENT, **options)
    box.ready(1)
    job.signal(signal.SIGTSTP)
    outlast(4)
    box.mark("go")
    job.signal(signal.SIGCONT)
    assert job.wait() == 0


def test_clock_pauses_while_a_debugger_has_stdin(box, both_modes):
    source = "breakpoint()\nmark('continued')\nidle()"
    job = box.launch(1, source, "--hang_timeout=0.5", *PATIENT, stdin=subprocess.PIPE)
    job.await_text("(Pdb)")
    outlast(3)
    job.process.communicate(b"c\n")
    assert box.marked("continued") and job.wait() == 124


def test_stack_of_a_python_behind_a_shell(box):
    box.flags.clear()
    wrapper = ["--no_python", "sh", "-c", '"$@"; true', "-", sys.executable, "-u"]
    job = box.run("--hang_timeout=1", *PATIENT, *wrapper, box.script(SLEEPS))
    assert job.status == 124 and "in wait_for_peers" in job.err


def test_stacks_shows_a_live_job_and_leaves_it_unharmed(box, both_modes):
    job = box.launch(4, SLEEPS)
    job.await_text("started", 4)
    shown = until(
        lambda: (out := command(box, "stacks", job.pid).out).count("in idle\n") == 2 and out
    )
    assert "ranks 0-1,3:" in shown and "rank 2, the odd one out" in shown and "read_shard" in shown
    assert job.running and all(map(alive, box.ready(4)))
    assert command(box, "stacks", "12").status == 1


def test_py_spy_adds_native_frames(box):
    job = box.launch(1, SLEEPS, "--no_stack_hook")
    job.await_text("started")
    shown = command(box, "stacks", env=WITH_PY_SPY).out
    assert "in wait_for_peers" in shown and "native: " in shown


@pytest.mark.parametrize("how", ["opted out", "exec"])
def test_rank_without_the_hook_is_never_signalled(box, both_modes, how):
    if how == "exec":
        job = box.launch(1, "ready(); os.execv('/bin/sleep', ['sleep', '280'])")
        until(lambda: psutil.Process(box.pid("ready0")).name() == "sleep")
    else:
        job = box.launch(1, "ready(); idle()", "--no_stack_hook")
        box.ready(1)
    until(lambda: "rank 0 gave no Python stack" in command(box, "stacks", env=NO_PY_SPY).out)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143


@pytest.mark.parametrize("pythonpath", [None, "", "site"])
def test_hook_leaves_no_trace_and_the_users_sitecustomize_runs(box, both_modes, pythonpath):
    box.write("site/sitecustomize.py", "print('mine')")
    source = "print(os.environ.get('PYTHONPATH'), sys.path, sys.modules.get('sitecustomize'))"
    script, env = box.script(source), {"PYTHONPATH": pythonpath}
    plain = box.spawn([sys.executable, script], env=env)
    assert plain.wait() == 0
    assert box.run(script, env=env).out.splitlines()[-1] == plain.out.splitlines()[-1]


def test_clean_removes_only_what_a_destroyed_job_left(box):
    script = box.script("daemon(sys.argv[1] + '-daemon'); mark(sys.argv[1]); idle()")
    unneeded, healthy = box.start(script, "unneeded"), box.start(script, "healthy")
    box.read("unneeded"), box.read("healthy")
    assert command(box, "clean").out == "nothing to clean\n"
    both = [psutil.Process(unneeded.pid), unneeded.supervisor]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in both:
            act(process)
    until(lambda: not any(map(alive, [*both, box.pid("unneeded")])))

    left = box.pid("unneeded-daemon")
    assert f"found sleep (pid {left})" in command(box, "clean", "--dry_run").out and alive(left)
    assert f"killing sleep (pid {left})" in command(box, "clean").out and not alive(left)
    assert healthy.running and alive(box.pid("healthy-daemon"))
    assert command(box, "clean").out == "nothing to clean\n"


def test_state_is_private_and_goes_with_the_job(box):
    assert box.launch(1, "").wait() == 0
    state = box.path / "state"
    assert stat.S_IMODE(state.stat().st_mode) == 0o700 and not list(state.iterdir())


def test_state_folder_that_is_not_ours_is_left_alone(box):
    (box.path / "elsewhere").mkdir()
    (box.path / "state").symlink_to("elsewhere")
    job = box.launch(1, "print(os.listdir('elsewhere'))")
    assert job.wait() == 0
    assert job.out == "[]\n" and "not a folder of yours" in job.err
