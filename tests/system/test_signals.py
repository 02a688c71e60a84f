"""Signals that do not simply stop the job, and terminals."""

import shlex
import signal
import subprocess

import psutil
import pytest

from harness import FOREVER, LAUNCHER, alive, state, until
from terminal import Terminal


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGUSR2])
def test_user_signals_reach_the_ranks_alone_and_the_job_goes_on(box, both_modes, signum):
    source = f"""
        child(f"child{{RANK}}")
        on({int(signum)}, lambda: mark(f"got{{RANK}}"))
        ready()
        await_mark("go")
    """
    job = box.launch(2, source, "--grace", 0, "--linger", 0)
    box.ready(2)
    job.signal(signum)
    box.read("got0"), box.read("got1")
    assert alive(box.pid("child0"))
    box.mark("go")
    assert job.wait() == 0


def test_under_nohup_sighup_and_a_lost_reader_are_ignored(box, both_modes):
    source = """
        on(signal.SIGUSR1, lambda: mark("later"))
        mark("disposition", signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)
        await_mark("later")
        print("x" * 10_000_000)
    """
    job = box.launch(1, source, via=["nohup"], stdout=subprocess.PIPE)
    assert box.read("disposition") == "True"
    job.process.stdout.close()
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)
    assert job.wait() == 0


def test_rank_that_handles_sighup_gets_sighup(box, both_modes):
    job = box.launch(1, "on(signal.SIGHUP, lambda: (mark('hup'), sys.exit())); ready(); idle()")
    box.ready(1)
    job.signal(signal.SIGHUP)
    assert job.wait() == 129
    assert box.marked("hup")


def test_ranks_start_with_no_signal_blocked_or_ignored(box, both_modes):
    box.flags.clear()
    job = box.run("--no_python", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")
    direct = subprocess.check_output(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])
    assert job.raw == direct


def test_sigint_reaches_the_ranks_group_and_a_second_skips_the_grace(box, both_modes):
    source = """
        name = "child" if os.fork() == 0 else "rank"
        on(signal.SIGINT, lambda: mark(f"{name} interrupted"))
        mark(name)
        idle()
    """
    job = box.launch(1, source, "--grace", FOREVER)
    box.read("rank"), box.read("child")
    job.signal(signal.SIGINT)
    box.read("rank interrupted"), box.read("child interrupted")
    until(lambda: job.signal(signal.SIGINT) or not job.running, "a later Ctrl-C to count")
    assert job.wait() == 130
    assert not box.leftovers()


def test_ctrl_c_that_a_wrapper_repeats_counts_once(box):
    source = "on(2, lambda: (mark('told'), time.sleep(1), mark('saved'), exit())); ready(); idle()"
    job = box.launch(1, source, "--grace", FOREVER)
    box.ready(1)
    job.signal(signal.SIGINT)
    box.read("told")
    job.signal(signal.SIGINT)
    assert job.wait() == 130 and box.marked("saved")


def test_signal_sent_to_every_process_at_once_is_the_cause(box, both_modes):
    job = box.launch(2, "ready(); idle()")
    ranks = [psutil.Process(pid) for pid in box.ready(2)]
    supervisor = job.supervisor
    supervisor.suspend()  # so that it learns of the deaths and the signal together
    for rank in ranks:
        rank.terminate()
    until(lambda: not any(map(alive, ranks)))
    supervisor.terminate()
    job.signal(signal.SIGTERM)
    supervisor.resume()
    assert job.wait() == 143
    assert "stopped by SIGTERM" in job.err and "first failure" not in job.err


def test_launcher_works_when_sigchld_was_ignored(box, both_modes):
    via = ["env", "--ignore-signal=CHLD"]
    assert box.launch(2, "sys.exit(5)", via=via).wait() == 5


def start_in_shell(box, terminal):
    script = box.script("daemon(f'daemon{RANK}'); ready(); idle()")
    terminal.type(shlex.join([*LAUNCHER, *box.flags, "--nproc_per_node", "2", script]) + "\n")
    return [*box.ready(2), box.pid("daemon0")]


def test_ctrl_z_stops_everything_and_fg_resumes_it(box, both_modes):
    with Terminal(box) as terminal:
        pids = start_in_shell(box, terminal)
        terminal.type("\x1a")
        terminal.expect("Stopped")
        until(lambda: all(state(pid) == psutil.STATUS_STOPPED for pid in pids), "the stop")
        terminal.type("fg\n")
        until(lambda: all(state(pid) == psutil.STATUS_SLEEPING for pid in pids), "the resume")
        terminal.type("\x03")
        terminal.expect("stopped by SIGINT")
        terminal.type("echo status=$?\n")
        terminal.expect("status=130")
        assert not any(map(alive, pids))


def test_closing_the_terminal_leaves_nothing(box):
    with Terminal(box) as terminal:
        start_in_shell(box, terminal)
    box.await_nothing_left()
