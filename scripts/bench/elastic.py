"""--nnodes 2:3 on the testbed: from each event to the next all-reduce. One run, whatever --runs.

A launcher that has not recovered after 60 s gets no figure.
"""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from measure import (
    Row,
    Rows,
    forget,
    interleaved,
    only,
    program,
    restarting_launchers,
    started,
    testbed,
    until,
    wall_time,
)

REDUCES = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    open(f"world-{dist.get_world_size()}-{dist.get_rank()}-{time.monotonic()}", "w").close()
    while True:
        dist.all_reduce(torch.ones(1))
        if os.uname().nodename == "node2" and os.path.exists("crash"):
            os.unlink("crash")
            os._exit(1)
        time.sleep(0.01)
"""
# Our defaults, which are much shorter than torchrun's.
MEET = ["--nnodes=2:3", "--rdzv_backend=c10d", "--rdzv_endpoint=node1", "--rdzv_id=bench"]
MEET += ["--rdzv_conf=last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5"]


def trial(command: list[str]) -> Row:
    row: Row = {}
    agents: dict[int, subprocess.Popen[bytes]] = {}
    own = ["--grow_cooldown=0"] if "nodelaunch" in command else []
    words = [*(word for word in command if word != "--standalone"), *MEET, *own]

    def start(*hosts: int) -> None:
        for host in hosts:
            on_host = [bed, "on", f"node{host}", *words, program("reduces.py", REDUCES)]
            agents[host] = running.enter_context(started(on_host))

    def measure(title: str, size: int, event: Callable[[], object]) -> None:
        time.sleep(1)
        forget("world-*")
        began = time.monotonic()
        event()
        until(lambda: len(list(Path().glob(f"world-{size}-*"))) >= size, patience=60)
        ends = (float(path.name.split("-")[-1]) for path in Path().glob(f"world-{size}-*"))
        row[f"{title} (s)"] = max(ends) - began

    with contextlib.ExitStack() as running, testbed(4) as bed, contextlib.suppress(TimeoutError):
        measure("three agents start", 3, lambda: start(1, 2, 3))
        measure("a rank crashes", 3, Path("crash").touch)
        measure("a node gets SIGTERM", 2, agents[3].terminate)
        measure("a node joins, from its agent's start", 3, lambda: start(3))
        start(4)
        time.sleep(10)
        measure("a node gets SIGTERM, and a spare steps in", 3, agents[3].terminate)
        measure("a node loses power", 2, lambda: wall_time([bed, "crash", "node4"]))
    return row


def run(runs: int) -> Rows:
    commands = only(restarting_launchers(1, "torch"), ["nodelaunch --preload", "torchrun"])
    return interleaved(1, commands, trial)
