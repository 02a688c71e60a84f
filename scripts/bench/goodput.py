"""scripts/examples/train_hf.py, unchanged, on one rank that is killed every minute for two minutes.

Goodput is the steps that count, times the time of a step, over the time that has passed. A shared
machine's speed drifts by a tenth from one run to the next, which is more than what is measured. So
the time of a step is the run's own median, and an undisturbed run's goodput is taken as 100%.
torchrun gets the interval between checkpoints that Young's formula gives for their measured cost.
"""

from __future__ import annotations

import math
import os
import shutil
import signal
import statistics
import subprocess
import threading
import time
from itertools import pairwise
from pathlib import Path

from measure import ROOT, Row, Rows, restarting_launchers, started, until
from recovery import PYTHON, TRAIN, Step, follow

PERIOD, KILLS, NEVER = 60, 2, 10**6


def train(command: list[str], every: int, seconds: float, kills: int = 0) -> list[Step]:
    for folder in ("checkpoints", "nodelaunch-jobs"):
        shutil.rmtree(folder, ignore_errors=True)
    steps: list[Step] = []
    words = [*command, *TRAIN, f"--every={every}"]
    with open("log", "w") as log, started(words, stdout=subprocess.PIPE, stderr=log) as job:
        threading.Thread(target=follow, args=(job.stdout, steps), daemon=True).start()
        until(lambda: steps)
        for kill in range(kills):
            time.sleep(steps[0].time + (kill + 0.5) * PERIOD - time.monotonic())
            os.kill(steps[-1].pid, signal.SIGKILL)
        time.sleep(steps[0].time + seconds - time.monotonic())
        seen = steps.copy()
    assert len({step.pid for step in seen}) == kills + 1, "not one restart for each kill"
    assert [step.number for step in seen].count(1) == 1, "it has started afresh"
    return seen


def step_times(steps: list[Step]) -> list[float]:
    return [b.time - a.time for a, b in pairwise(steps) if a.pid == b.pid]


def goodput(steps: list[Step]) -> float:
    counted = (steps[-1].number - 1) * statistics.median(step_times(steps))
    return counted / (steps[-1].time - steps[0].time)


def best_interval(command: list[str]) -> int:
    times = step_times(train(command, 20, 10))
    step = statistics.median(times)
    cost = statistics.median(times[19::20]) - step
    return round(math.sqrt(2 * cost * PERIOD) / step)


def trial(command: list[str], every: int, calm: float) -> Row:
    steps = train(command, every, PERIOD * KILLS, KILLS)
    if "--auto_snapshot" in command:
        assert Path("log").read_text().count("resuming from the snapshot") == KILLS
    gaps = [b.time - a.time for a, b in pairwise(steps) if a.pid != b.pid]
    return {
        "goodput (%)": 100 * goodput(steps) / calm,
        "a kill to the next step (s)": statistics.mean(gaps),
        "steps done again, for each kill": (len(steps) - steps[-1].number) / KILLS,
        "median step (ms)": statistics.median(step_times(steps)) * 1000,
    }


def run(runs: int) -> Rows:
    subprocess.run([ROOT / "scripts/setup", "frameworks"], check=True)
    commands = restarting_launchers(1, "", PYTHON)
    every = best_interval(commands["torchrun"])
    calm = goodput(train(commands["nodelaunch --no_standby"], NEVER, 30))
    rows = {}
    for number in range(1, runs + 1):
        ours = [*commands["nodelaunch"], "--auto_snapshot"]
        rows[f"nodelaunch --auto_snapshot, run {number}"] = trial(ours, NEVER, calm)
        theirs = trial(commands["torchrun"], every, calm)
        rows[f"torchrun, a checkpoint every {every} steps, run {number}"] = theirs
    return rows
