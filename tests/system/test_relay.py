"""Output: whole lines, bounded memory, and a reader that cannot hold up the launcher."""

import os
import signal
import socket
import subprocess
from collections import Counter

import psutil
import pytest

from harness import FOREVER, until

FLOOD = """
    def checkpoint():
        for _ in range(200):
            os.write(1, b"saving" * 10_000 + b"\\n")
        mark(f"saved{RANK}")
        os._exit(0)
    on(signal.SIGTERM, checkpoint)
    ready()
    while True:
        os.write(1, b"x" * 99 + b"\\n")
"""


def await_blocked(pid):
    """Wait until the rank sleeps in a write, and stays there."""
    process, last = psutil.Process(pid), [None, 0]

    def settled():
        written = process.io_counters().write_chars
        last[:] = written, last[1] + 1 if written == last[0] else 0
        return last[1] > 20 and process.status() == psutil.STATUS_SLEEPING

    until(settled, "the rank to block")


def open_channel(kind):
    if kind == "socket":
        return [end.detach() for end in socket.socketpair()]
    return os.pipe() if kind == "pipe" else os.openpty()


@pytest.mark.parametrize("channel", ["pipe", "socket", "terminal"])
def test_stalled_reader_delays_neither_signal_nor_checkpoint(box, channel):
    ours, theirs = open_channel(channel)
    job = box.launch(2, FLOOD, "--grace", FOREVER, stdout=theirs, stderr=theirs)
    for pid in box.ready(2):
        await_blocked(pid)
    assert job.supervisor.memory_info().rss < 64 << 20
    assert os.get_blocking(theirs)  # which the launcher shares with whoever started it
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert box.marked("saved0") and box.marked("saved1")
    os.close(ours), os.close(theirs)


def test_failure_is_reported_while_stdout_is_stalled(box):
    source = "if RANK:\n        await_mark('fail'); raise ValueError('late')" + FLOOD
    job = box.launch(2, "    " + source, stdout=subprocess.PIPE)
    await_blocked(box.pid("ready0"))
    box.mark("fail")
    assert job.wait() == 1
    assert "ValueError: late" in job.report
    assert "bytes of output were dropped" in job.err


def test_slow_reader_gets_every_line_of_a_clean_exit(box):
    job = box.launch(1, "for n in range(50_000): print(n)\nready()", stdout=subprocess.PIPE)
    (rank,) = box.ready(1)
    until(lambda: not psutil.pid_exists(rank))
    assert job.process.stdout.read().split() == [b"%d" % n for n in range(50_000)]
    assert job.wait() == 0


def test_lines_of_different_ranks_never_mix(box):
    source = """
        await_all()
        for length in [10, 5_000, 200_000] * 20:
            for fd in (1, 2):
                for piece in range(4):
                    os.write(fd, b"%d" % (2 * RANK + fd) * length)
                os.write(fd, b"\\n")
    """
    job = box.launch(4, source, "-q", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    totals = Counter()
    for line in job.process.stdout:
        assert len(set(line)) == 2  # one digit, and the newline
        totals[line[:1]] += len(line) - 1
    assert job.wait() == 0
    assert totals == {b"%d" % digit: 205_010 * 80 for digit in range(1, 9)}


def test_unfinished_line_is_shown_and_never_continued_by_another_rank(box, both_modes):
    source = """
        if RANK == 0:
            print("loading...", end="")
        await_mark("go")
        if RANK == 1:
            print("hello")
    """
    job = box.launch(2, source)
    job.await_text("loading...")
    box.mark("go")
    assert job.wait() == 0
    assert job.out == "loading...\nhello\n"


def test_launcher_does_not_wake_while_the_ranks_are_quiet(box):
    job = box.launch(2, "print('started'); ready(); idle()")
    box.ready(2)
    job.await_text("started", 2)
    launcher, last = [psutil.Process(job.pid), job.supervisor], [None, 0]

    def slept_through():
        switches = [process.num_ctx_switches() for process in launcher]
        last[:] = switches, last[1] + 1 if switches == last[0] else 0
        return last[1] > 150

    until(slept_through, "a long undisturbed sleep")


def test_trickling_reader_delays_neither_checkpoint_nor_exit(box):
    job = box.launch(1, FLOOD, "--grace", FOREVER, stdout=subprocess.PIPE)
    await_blocked(box.pid("ready0"))
    job.signal(signal.SIGTERM)
    until(lambda: not os.read(job.process.stdout.fileno(), 200), "the end of its output")
    assert job.wait() == 143 and box.marked("saved0")
    assert "has missed its last" in job.err
