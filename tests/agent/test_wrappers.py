"""Terminals, shell wrappers, DataLoader workers, and hints for what the peers do otherwise."""

import json
import os
import shlex
import signal
import sys

import psutil
import pytest

from debugger import Debugger
from harness import FOREVER, LAUNCHER, alive, free_port, need_torch, until
from terminal import Terminal

SAVES = """
    count = []
    on(signal.SIGTERM, lambda: count.append(1))
    on(signal.SIGUSR1, lambda: mark("warned"))
    ready()
    while not count: time.sleep(0.01)
    time.sleep(0.3)
    mark("saved", len(count))
"""
TRAIN = shlex.join([sys.executable, "train.py"])


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    ("wrapper", "grace"),
    [
        (f"trap 'echo bye' TERM; {TRAIN}; true", FOREVER),
        (f"trap '' TERM; {TRAIN}; true", FOREVER),
        (f"trap 'echo bye' TERM; ({TRAIN}; true); true", FOREVER),
        (f"trap 'kill $!' TERM; {TRAIN} & wait; wait", FOREVER),
        (f"trap 'echo bye' TERM; {TRAIN} & wait; wait", "6"),
    ],
    ids=["traps", "ignores", "nested", "forwards", "waits on"],
)
def test_trainer_behind_a_shell_gets_sigterm_once_and_has_its_grace(box, shell, wrapper, grace):
    box.script(SAVES)
    job = box.start("--no_python", "--grace", grace, shell, "-c", wrapper)
    box.ready(1)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and box.read("saved") == "1" and "SIGKILL" not in job.err


@pytest.mark.parametrize("trap", ["", "trap 'echo hi' USR1;"])
def test_warning_reaches_the_trainer_behind_a_shell(box, trap):
    box.script(SAVES)
    job = box.start("--no_python", "bash", "-c", f"{trap} {TRAIN}; true")
    (trainer,) = box.ready(1)
    job.signal(signal.SIGUSR1)
    box.read("warned")
    os.kill(trainer, signal.SIGTERM)
    assert job.wait() == 0


@pytest.mark.parametrize(
    ("method", "hook"), [("fork", True), ("spawn", True), ("forkserver", True), ("fork", False)]
)
def test_warning_to_every_process_spares_dataloader_workers(box, method, hook):
    need_torch()
    source = f"""
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            batches = iter(DataLoader(range(99), num_workers=2, multiprocessing_context="{method}"))
            next(batches), next(batches)
            on(signal.SIGUSR1, lambda: mark("warned"))
            ready()
            await_mark("warned", "sent")
            list(batches)
    """
    job = box.launch(1, source, *["--no_stack_hook"] * (not hook))
    rank = psutil.Process(*box.ready(1))
    for process in [*rank.children(recursive=True), rank]:  # as Slurm does
        process.send_signal(signal.SIGUSR1)
    box.mark("sent")
    assert (job.wait() == 0) == hook
    assert "died unexpectedly" not in job.err


def test_other_child_of_multiprocessings_fork_server_gets_the_warning(box):
    source = """
        import multiprocessing
        if __name__ == "__main__":
            warn = (signal.SIGUSR1,)
            context = multiprocessing.get_context("forkserver")
            other = context.Process(target=signal.raise_signal, args=warn)
            other.start()
            other.join()
            print(other.exitcode)
    """
    job = box.launch(1, source)
    assert job.wait() == 0 and int(job.out) == -signal.SIGUSR1


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], True),
        (["--tee=3", "--log_dir=logs"], True),
        (["--log_dir=logs"], True),
        (["run", "--python", sys.executable], True),
        (["--redirects=2", "--log_dir=logs"], False),
    ],
    ids=str,
)
def test_stderr_is_a_terminal_when_it_goes_to_one(box, words, expected):
    box.script("mark(f'tty{RANK}', os.isatty(2) and os.get_terminal_size(2).columns == 123)")
    with Terminal(box) as terminal:
        command = shlex.join([*LAUNCHER, *words, "--nproc=2", "train.py"])
        terminal.type(f"stty cols 123 rows 40; {command}; echo status=$?\n")
        terminal.expect("status=0")
    assert [box.read("tty0"), box.read("tty1")] == [str(expected)] * 2
    assert box.run(*words, "train.py").status == 0 and box.read("tty0") == "False"


def test_end_of_stdin_is_explained(box):
    assert "--stdin_rank" in box.run("--nproc=2", box.script("RANK and input()")).report


def test_import_that_needs_the_current_folder_is_explained(box):
    box.write("models/net.py", "")
    assert "PYTHONPATH=$PWD" in box.run(box.write("bin/train.py", "import models.net")).report
    assert "PYTHONPATH" not in box.run(box.write("bin/train.py", "import absent")).report


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_debugpy_stops_at_a_breakpoint_in_every_rank(box, program):
    script, port = box.script("print(sys.argv[1:])"), free_port()
    debugpy = [sys.executable, "-m", "debugpy", "--listen", port, "--wait-for-client"]
    job = box.spawn(
        [*debugpy, "-m", "nodelaunch", "--nproc=2", "--max_restarts=1", *program, "a b"]
    )
    debugger = Debugger(port, script, 2, "RANK")
    assert job.wait() == 0 and sorted(debugger.values) == ["0", "1"]
    assert job.out == "['a b']\n" * 2


def test_viztracer_has_every_rank_in_its_trace(box):
    script = box.script("def step(): pass\nstep(); await_all()")
    job = box.spawn([sys.executable, "-m", "viztracer", "-m", "nodelaunch", "--nproc=2", script])
    assert job.wait() == 0
    events = json.loads((box.path / "result.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"].startswith("step ")} == {
        *box.ready(2)
    }


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_end_with_the_tracer(box, signum):
    script = box.script("ready(); idle()")
    job = box.spawn([sys.executable, "-m", "viztracer", "-m", "nodelaunch", script])
    (rank,) = box.ready(1)
    job.signal(signum)
    until(lambda: not alive(rank))
    box.await_nothing_left()
