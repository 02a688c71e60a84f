"""scripts/examples/train_hf.py on one rank for 120 s, killed at 30 and 90 s. Always one run.

Goodput is the steps that count, over those of an undisturbed run that saves nothing. The clock
starts at the first step.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

from measure import ROOT, Rows, restarting_launchers, started, until
from recovery import PYTHON, TRAIN

SECONDS, KILLS = 120, (30, 90)


def logged() -> list[tuple[int, int]]:
    """Each step with its pid."""
    found = re.findall(r"pid (\d+) step (\d+)\n", Path("log").read_text())
    return [(int(pid), int(step)) for pid, step in found]


def useful_steps(command: list[str], kills: tuple[int, ...], *flags: str) -> dict[str, float]:
    shutil.rmtree("checkpoints", ignore_errors=True)
    with open("log", "w") as log, started([*command, *TRAIN, *flags], stdout=log):
        until(logged)
        began = time.monotonic()
        for moment in kills:
            time.sleep(began + moment - time.monotonic())
            os.kill(logged()[-1][0], signal.SIGKILL)
        time.sleep(began + SECONDS - time.monotonic())
        steps = logged()
    assert len({pid for pid, _ in steps}) == len(kills) + 1, "not one restart for each kill"
    assert [step for _, step in steps].count(1) == 1, "it has started afresh"
    return {"steps": steps[-1][1], "done again": len(steps) - steps[-1][1]}


def run(runs: int) -> Rows:
    subprocess.run([ROOT / "scripts/setup", "frameworks"], check=True)
    commands = restarting_launchers(1, "", PYTHON)
    rows = {"undisturbed": useful_steps(commands["nodelaunch --no_standby"], (), "--every=1000000")}
    for name, every in (("nodelaunch", 5), ("torchrun", 25), ("torchrun", 100)):
        flags = [f"--every={every}", *["--snapshots"] * (name == "nodelaunch")]
        rows[f"{name} {' '.join(flags)}"] = useful_steps(commands[name], KILLS, *flags)
    calm = rows["undisturbed"]["steps"]
    return {title: {**row, "goodput": row["steps"] / calm} for title, row in rows.items()}
