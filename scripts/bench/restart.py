"""8 torch ranks: from the start, and from a crash, to an all-reduce."""

from __future__ import annotations

import os
import time
from pathlib import Path

import psutil
from measure import (
    Row,
    Rows,
    await_standbys,
    forget,
    interleaved,
    program,
    restarting_launchers,
    started,
    until,
)

RANKS = 8
REDUCES = """
    import os, sys, time, torch, torch.distributed as dist
    def note(name):
        with open(f".{name}", "w") as file:
            file.write(str(time.monotonic()))
        os.rename(f".{name}", name)
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    note(f"reduced{attempt}-{rank}")
    if rank == 3:
        way = open("trigger").read()
        note("crashed")
        os.kill(os.getpid(), 9) if way == "kill" else 1 / 0
    dist.all_reduce(torch.ones(1))
"""


def all_reduced(attempt: int) -> float:
    until(lambda: len(list(Path().glob(f"reduced{attempt}-*"))) == RANKS, interval=0.1)
    return max(float(path.read_text()) for path in Path().glob(f"reduced{attempt}-*"))


def recovery(command: list[str], attempt: int, way: str) -> float:
    await_standbys(command, "log", attempt)
    time.sleep(0.5)
    Path("trigger").write_text(way)
    return all_reduced(attempt) - float(Path("crashed").read_text())


def trial(command: list[str]) -> Row:
    forget("reduced*")
    began = time.monotonic()
    script = program("reduces.py", REDUCES)
    with open("log", "w") as log, started([*command, script], stderr=log) as job:
        first = all_reduced(0) - began
        await_standbys(command, "log", 1)
        top = psutil.Process(job.pid)
        memory = sum(p.memory_full_info().pss for p in [top, *top.children(recursive=True)])
        return {
            "start to first all-reduce (s)": first,
            "SIGKILL of a rank to all-reduce again (s)": recovery(command, 1, "kill"),
            "an exception in a rank to all-reduce again (s)": recovery(command, 2, "raise"),
            "memory of the whole job (PSS, MiB)": memory / 2**20,
        }


def run(runs: int) -> Rows:
    os.mkfifo("trigger")
    return interleaved(runs, restarting_launchers(RANKS, "torch"), trial)
