"""A real script, scripts/examples/train_hf.py: what standbys save, and what they cost.

A small GPT-2 on the CPU, or GPT-2 medium where there is a GPU.
"""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import IO, NamedTuple

from measure import ROOT, Row, Rows, interleaved, only, restarting_launchers, started, until

PYTHON = str(ROOT / ".venv-frameworks/bin/python")
HAS_GPU = bool(shutil.which("nvidia-smi"))
TRAIN = [str(ROOT / "scripts/examples/train_hf.py"), "--steps=1000000"]
TRAIN += ["--size=medium", "--every=100"] * HAS_GPU
TIMED_STEPS = 150


class Step(NamedTuple):
    time: float
    rank: int
    pid: int
    number: int


def follow(output: IO[bytes], steps: list[Step]) -> None:
    for line in output:
        for found in re.findall(rb"rank (\d+) pid (\d+) step (\d+)", line):
            steps.append(Step(time.monotonic(), *map(int, found)))


def events(kind: str) -> list[dict[str, int]]:
    lines = "".join(path.read_text() for path in Path().glob("logs/*/events.jsonl")).splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def trial(command: list[str], ranks: int) -> Row:
    for folder in ("checkpoints", "logs"):
        shutil.rmtree(folder, ignore_errors=True)
    is_ours = "nodelaunch" in command
    is_warm = is_ours and "--no_standby" not in command
    steps: list[Step] = []
    began = time.monotonic()
    with started([*command, *["--log_dir=logs"] * is_ours, *TRAIN], stdout=subprocess.PIPE) as job:
        threading.Thread(target=follow, args=(job.stdout, steps), daemon=True).start()
        until(lambda: steps and steps[-1].number > TIMED_STEPS, interval=0.2)
        times = [step.time for step in steps if step.rank == 0][:TIMED_STEPS]
        row = {
            "start to first step (s)": times[0] - began,
            "a step, mean of the first 150 (ms)": (times[-1] - times[0]) / (len(times) - 1) * 1e3,
        }
        if is_warm:
            until(lambda: events("standby"), interval=0.2)
            row["a standby's private memory (MiB)"] = (
                events("standby")[-1]["memory_bytes"] / ranks / 2**20
            )
            row["start until standbys are ready (s)"] = events("standby")[0]["time"] - (
                time.time() - (time.monotonic() - began)
            )
        # The same place between checkpoints each time, and with no save under way.
        seen = len(steps)
        until(lambda: any(step.number % 20 == 5 for step in steps[seen:]), interval=0.01)
        old, killed = {step.pid for step in steps}, time.monotonic()
        os.kill(steps[-1].pid, signal.SIGKILL)
        until(lambda: steps[-1].pid not in old, interval=0.05)
        first = next(step for step in steps if step.pid not in old)
        assert first.number > 1, "it did not resume from a checkpoint"
        if is_ours:
            until(lambda: events("recovery"))
            assert events("recovery")[0]["warm_ranks"] == ranks * is_warm
    return {**row, "kill to first step (s)": first.time - killed}


def run(runs: int) -> Rows:
    subprocess.run([ROOT / "scripts/setup", "frameworks"], check=True)
    rows: Rows = {}
    # With one rank, a core is free for its standby.
    for ranks in (1,) if HAS_GPU else (2, 1):
        names = ("nodelaunch", "nodelaunch --no_standby", "torchrun")
        commands = only(restarting_launchers(ranks, "", PYTHON), names)
        found = interleaved(runs, commands, functools.partial(trial, ranks=ranks))
        rows |= {f"{ranks} rank{'s' * (ranks > 1)}: {title}": row for title, row in found.items()}
    return rows
