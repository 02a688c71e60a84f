"""No descendant outlives the launcher, however the job ends."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest

from harness import FOREVER, alive, until

FAMILY = """
    child(f"child{RANK}")
    daemon(f"daemon{RANK}")
    await_all()
"""


def test_control_the_family_survives_without_the_launcher(box):
    job = box.spawn([sys.executable, box.script(FAMILY)], env={"WORLD_SIZE": "1"})
    assert job.wait() == 0
    assert {p.pid for p in box.leftovers()} == {box.pid("child0"), box.pid("daemon0")}


def test_dead_ranks_children_and_daemons_die_with_the_job(box, both_modes):
    job = box.launch(2, FAMILY + "    sys.exit(3) if RANK else idle()", "--grace", FOREVER)
    assert job.wait() == 3
    assert not box.leftovers()


def test_leftovers_of_a_clean_exit_are_stopped_and_named(box, both_modes):
    job = box.launch(2, FAMILY, "--linger", "0.1", "--grace", FOREVER)
    assert job.wait() == 0
    assert not box.leftovers()
    assert f"(pid {box.pid('daemon1')})" in job.err


def test_leftover_may_finish_by_itself(box):
    source = """
        rank = os.getpid()
        if os.fork() == 0:
            while os.path.exists(f"/proc/{rank}"):
                time.sleep(0.01)
            print("uploaded")
    """
    job = box.launch(1, source, "--linger", FOREVER)
    assert job.wait() == 0
    assert job.out == "uploaded\n"


def test_processes_forked_during_teardown_die_too(box):
    source = """
        def breed():
            for number in range(100):
                daemon(f"late{RANK}-{number}", stubborn=True)
            idle()
        on(signal.SIGTERM, breed)
        ready()
        idle()
    """
    job = box.launch(2, source, "--grace", FOREVER)
    box.ready(2)
    job.signal(signal.SIGTERM)
    box.read("late0-3")
    while job.running:  # two of them skip the grace, in the midst of the forking
        job.signal(signal.SIGINT)
        time.sleep(0.01)
    assert job.wait() == 143
    assert not box.leftovers()


def test_process_that_keeps_changing_its_pid_is_caught(box):
    source = """
        ignore_term()
        end = time.monotonic() + 60
        if os.fork() == 0:
            for hop in range(50_000):
                if os.fork() or time.monotonic() > end:
                    os._exit(0)
                os.setsid()
                if hop == 20:
                    mark("hopping")
            mark("escaped")
        await_mark("hopping")
        sys.exit(3)
    """
    job = box.launch(1, source, "--grace", "0.1")
    assert job.wait() == 3
    assert not box.leftovers() and not box.marked("escaped")


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_stop_signal_leaves_nothing(box, both_modes, signum):
    job = box.launch(2, FAMILY + "    idle()", "--grace", FOREVER)
    box.ready(2)
    job.signal(signum)
    assert job.wait() == 128 + signum
    assert not box.leftovers()
    assert f"nodelaunch: stopped by {signum.name}" in job.err
    assert "nodelaunch/" not in job.err  # no traceback of the launcher's


@pytest.mark.parametrize("victim", ["front", "group", "supervisor"])
def test_sigkill_to_the_launcher_leaves_nothing(box, both_modes, victim):
    job = box.launch(2, FAMILY + "    idle()", "--grace", FOREVER)
    box.ready(2)
    if victim == "supervisor":
        job.supervisor.kill()
        assert job.wait() == 137
        assert not box.leftovers()
    else:
        (os.killpg if victim == "group" else os.kill)(job.pid, signal.SIGKILL)
        box.await_nothing_left()


def test_ranks_die_even_when_both_launcher_processes_are_killed(box, both_modes):
    job = box.launch(2, "ready(); idle()")
    box.ready(2)
    both = [psutil.Process(job.pid), job.supervisor]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in both:
            act(process)
    box.await_nothing_left()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signal_at_any_moment_of_start_up_leaves_nothing(box, both_modes, signum):
    chance = random.Random(signum)
    script = box.script("daemon(f'daemon{os.getpid()}'); idle()")
    for trial in range(12):
        job = box.start("--nproc_per_node", 6, "--grace", 1, script)
        # Half of the trials aim at the imports, and half at the spawning.
        if trial % 2:
            assert job.supervisor
        time.sleep(chance.uniform(0, 0.06))
        job.signal(signum)
        status = job.wait()
        if signum == signal.SIGKILL:
            box.await_nothing_left()
        assert not box.leftovers()
        if trial % 2:  # before that, it may be Python's own start-up that is interrupted
            assert status in (128 + signum, -signal.SIGKILL)


@pytest.mark.parametrize("channel", ["pipe", "socket"])
def test_silent_job_stops_when_its_reader_goes(box, channel):
    import socket

    ours, theirs = os.pipe() if channel == "pipe" else [s.detach() for s in socket.socketpair()]
    job = box.launch(2, FAMILY + "    idle()", "--grace", FOREVER, stdout=theirs)
    os.close(theirs)
    box.ready(2)
    os.close(ours)
    assert job.wait() == 129
    assert not box.leftovers()
    assert "the reader of its output has gone" in job.err


def test_other_jobs_are_never_touched(box):
    script = box.script("daemon(sys.argv[1] + '-daemon'); mark(sys.argv[1]); idle()")
    first, second = box.start(script, "first"), box.start(script, "second")
    box.read("first"), box.read("second")
    first.signal(signal.SIGTERM)
    assert first.wait() == 143
    assert second.running and alive(box.pid("second")) and alive(box.pid("second-daemon"))
    assert not alive(box.pid("first-daemon"))


def test_child_inherited_from_the_shell_is_not_part_of_the_job(box):
    shell = ["sh", "-c", 'sleep 280 & echo $! > marks/bystander; exec "$@"', "sh"]
    job = box.launch(1, "ready(); idle()", via=shell)
    psutil.Process(box.ready(1)[0]).parent().kill()
    assert job.wait() == 137
    assert [process.pid for process in box.leftovers()] == [box.pid("bystander")]


def test_orphans_are_reaped_while_the_job_runs(box):
    source = """
        for _ in range(20):
            os.system("true &")
        ready()
        idle()
    """
    job = box.launch(1, source, stdout=subprocess.DEVNULL)
    box.ready(1)
    until(lambda: all(p.name() != "sh" for p in job.supervisor.children()), "the zombies to go")
    assert job.running
