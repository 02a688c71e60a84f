"""scripts/examples/train_hf.py on one rank for 120 s, killed at 30 and 90 s. Always one run.

Goodput is the steps that count, over those of an undisturbed run that saves nothing. A shared
machine's speed drifts by a tenth from one run to the next, which is more than what is measured.
So the undisturbed run's pace is scaled by the median time of each run's steps that save nothing.
"""

from __future__ import annotations

import os
import shutil
import signal
import statistics
import subprocess
import threading
import time
from itertools import pairwise

from measure import ROOT, Row, Rows, restarting_launchers, started, until
from recovery import PYTHON, TRAIN, Step, follow

SECONDS, KILLS = 120, (30, 90)


def train(command: list[str], seconds: int, kills: tuple[int, ...], every: int) -> Row:
    shutil.rmtree("checkpoints", ignore_errors=True)
    steps: list[Step] = []
    with started([*command, f"--every={every}"], stdout=subprocess.PIPE) as job:
        threading.Thread(target=follow, args=(job.stdout, steps), daemon=True).start()
        until(lambda: steps)
        for moment in kills:
            time.sleep(steps[0].time + moment - time.monotonic())
            os.kill(steps[-1].pid, signal.SIGKILL)
        time.sleep(steps[0].time + seconds - time.monotonic())
        seen = steps.copy()
    assert len({step.pid for step in seen}) == len(kills) + 1, "not one restart for each kill"
    assert [step.number for step in seen].count(1) == 1, "it has started afresh"
    plain = (b.time - a.time for a, b in pairwise(seen) if a.number % every and a.pid == b.pid)
    row = {"steps": seen[-1].number, "done again": len(seen) - seen[-1].number}
    median = statistics.median(plain)
    return {**row, "median step (ms)": median * 1000, "goodput": row["steps"] * median / seconds}


def run(runs: int) -> Rows:
    subprocess.run([ROOT / "scripts/setup", "frameworks"], check=True)
    commands = restarting_launchers(1, "", PYTHON)
    rows = {"undisturbed": train([*commands["nodelaunch --no_standby"], *TRAIN], 60, (), 10**6)}
    for name, every in (("nodelaunch", 5), ("torchrun", 25), ("torchrun", 100)):
        command = [*commands[name], *TRAIN, *["--snapshots"] * (name == "nodelaunch")]
        rows[f"{name}, saving every {every} steps"] = train(command, SECONDS, KILLS, every)
    calm = rows["undisturbed"]["goodput"]
    return {title: {**row, "goodput": row["goodput"] / calm} for title, row in rows.items()}
