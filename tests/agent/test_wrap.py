"""--wrap puts a profiler before a rank, which keeps its signals, its stacks and its exit status."""

import json
import signal
import sqlite3
import sys
from pathlib import Path

import pytest

from harness import FOREVER, alive, assert_refused, need_program, until

BIN = Path(sys.executable).parent
STRACE = "strace -f -e trace=exit_group -o out.{rank}"
PY_SPY = f"{BIN}/py-spy record --nonblocking --idle -r 20 -f raw -o out.{{rank}} --"
COVERAGE = f"{BIN}/coverage run --data-file=out.{{rank}}"
# A wrapper in Python that hides the status, and whose file takes as long as the test likes.
SLOW = """
    import subprocess
    mark(f"wrapper{RANK}")
    subprocess.run(sys.argv[1:])
    mark(f"writing{RANK}")
    await_mark("may_finish")
    mark(f"written{RANK}")
"""


@pytest.fixture(params=[STRACE, PY_SPY, COVERAGE], ids=["strace", "py-spy", "coverage"])
def wrapper(request):
    need_program(request.param.split()[0])
    return request.param


def slow(box):
    box.script(SLOW, "slow.py")
    return f"--wrap={sys.executable} slow.py"


def has_seen_the_rank(box, wrapper, rank):
    path = box.path / f"out.{rank}"
    if wrapper == COVERAGE:
        return "train.py" in str(sqlite3.connect(path).execute("select path from file").fetchall())
    return ("+++" if wrapper == STRACE else "train.py") in path.read_text()


def test_only_the_chosen_ranks_are_wrapped(box, wrapper):
    job = box.launch(3, "dump(); time.sleep(1)", "--wrap", wrapper, "--wrap_ranks=0,last")
    assert job.wait() == 0 and "left behind" not in job.err
    assert sorted(path.name for path in box.path.glob("out.*")) == ["out.0", "out.2"]
    assert has_seen_the_rank(box, wrapper, 2)
    first, second, _ = (seen["env"] for seen in box.dumps().values())
    assert first.get("PYTHONPATH") == second.get("PYTHONPATH") and "NODELAUNCH_HOOK" not in first


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise SystemExit(3)", 3),
        ("os._exit(4)", 4),
        ("1 / 0", 1),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 139),
    ],
)
def test_status_is_the_ranks_and_the_others_files_are_written(box, wrapper, ending, status):
    source = f"await_all(); time.sleep(1)\nif RANK: {ending}\nidle()"
    job = box.launch(2, source, "--wrap", wrapper, "--grace", FOREVER)
    assert (
        job.wait() == status
        and "rank 1 on" in job.report
        and f"pid {box.pid('ready1')}" in job.report
    )
    assert has_seen_the_rank(box, wrapper, 0) and not box.leftovers()


def test_signals_and_stacks_reach_the_rank(box, wrapper):
    source = """
        on(signal.SIGUSR1, lambda: mark("usr1"))
        on(signal.SIGTERM, lambda: (mark("term"), sys.exit(0)))
        def deep_in_training(): time.sleep(1); ready(); idle()
        deep_in_training()
    """
    job = box.launch(1, source, "--wrap", wrapper, "--grace", FOREVER)
    (pid,) = box.ready(1)
    assert "deep_in_training" in box.run("stacks").out
    job.signal(signal.SIGUSR1)
    assert box.pid("usr1") == pid
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and box.pid("term") == pid and has_seen_the_rank(box, wrapper, 0)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_wrapper_outlasts_the_grace_and_the_rank_does_not(box, signum):
    source = "ignore_term(); signal.signal(2, signal.SIG_IGN); child('worker'); ready(); idle()"
    job = box.launch(1, source, slow(box), "--grace=0.2")
    box.ready(1)
    job.signal(signum)
    box.read("writing0")
    until(lambda: not alive(box.pid("worker")))
    box.mark("may_finish")
    assert job.wait() == 128 + signum and box.marked("written0")


def test_failure_stops_the_others_while_the_wrapper_still_writes(box):
    job = box.launch(2, "await_all(); RANK and (time.sleep(0.5), sys.exit(5)); idle()", slow(box))
    box.read("writing0")
    box.mark("may_finish")
    assert job.wait() == 5 and box.marked("written0") and box.marked("written1")


def test_wrapper_that_never_finishes_is_killed(box):
    job = box.launch(1, "time.sleep(0.5)", slow(box), "--grace=0", "--linger=0", "--wrap_timeout=1")
    assert job.wait() == 0 and "see --wrap_timeout" in job.err and not box.leftovers()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.closerange(3, 256); kept = [open(f'marks/{n}', 'w') for n in range(20)]", 0),
        ("sys.exit(255)", 255),
        ("(os.wait(), os.kill(os.getpid(), 9)) if os.fork() else sys.exit(0)", 137),
        ("os.execve('/bin/sh', ['sh', '-c', 'exit 0'], env={})", 0),
        ("import ctypes; ctypes.CDLL(None)._exit(3)", 3),
    ],
)
def test_unusual_end_has_its_status_and_harms_no_file(box, ending, status):
    assert box.launch(1, ending, "--wrap=timeout 280").wait() == status
    assert not any(path.read_text() for path in (box.path / "marks").iterdir())


@pytest.mark.parametrize(
    "wrap", [f"timeout 280 {COVERAGE}", "{python} -X dev", "{python} -u -m cProfile -o coverage"]
)
def test_wrapper_that_takes_a_script_is_given_one(box, wrap):
    job = box.launch(1, "ready()", "--wrap", wrap.replace("{python}", sys.executable))
    assert job.wait() == 0 and box.marked("ready0")


def test_rank_outlives_its_wrapper(box):
    source = "time.sleep(0.5); os.kill(os.getppid(), 9); time.sleep(0.5); sys.exit(6)"
    assert box.launch(1, source, slow(box)).wait() == 6


def test_program_that_is_not_python_gets_its_signals(box):
    need_program("strace")
    script = box.write(
        "a.sh", "#!/bin/sh\ntrap 'exit 0' TERM; : >marks/up; sleep 280 & wait", 0o755
    )
    job = box.start("--no_python", "--wrap", STRACE, "--grace", FOREVER, script)
    box.read("up")
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and "+++ exited with 0" in (box.path / "out.0").read_text()


def test_each_attempt_is_wrapped_and_the_words_stay_words(box):
    wrap = "env 'SEEN={attempt} $(id) ${rank} %q{rank}'"
    job = box.launch(1, "dump(); sys.exit(not ATTEMPT)", "--wrap", wrap, "--max_restarts=1")
    assert job.wait() == 0 and box.dumps()[0]["env"]["SEEN"] == "1 $(id) 0 %q{rank}"
    plan = json.loads(box.run("--dry_run", "--json", "--wrap=nsys -o {rank}", "train.py").out)
    assert plan["ranks"][0]["argv"] == ["nsys", "-o", "0", sys.executable, "-u", "train.py"]


@pytest.mark.parametrize(
    ("wrap", "phrase", "status"),
    [
        ("no-such x", "no program", 127),
        ("env {rnak}", "{rank}", 2),
        ("env t.{RANK}", "{rank}", 2),
        (" ", "a command", 2),
    ],
)
def test_bad_wrapper_is_refused(box, wrap, phrase, status):
    assert_refused(box, box.launch(1, "ready()", "--wrap", wrap), phrase, status=status)
