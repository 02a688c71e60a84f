"""The demo's training for 60 s, with a rank killed every 20 s. Always one run.

Steps that had to be done again do not count. The clock starts at the first checkpoint.
"""

from __future__ import annotations

import os
import re
import signal
import time
from pathlib import Path

from measure import (
    ROOT,
    Row,
    Rows,
    forget,
    interleaved,
    only,
    program,
    restarting_launchers,
    started,
    until,
)

SECONDS, KILLS = 60, (10, 30, 50)
REPORTS_PID = f"""
    import os, runpy
    os.write(1, b"rank %s is pid %d\\n" % (os.environb[b"RANK"], os.getpid()))
    runpy.run_path({str(ROOT / "scripts/examples/train_lm.py")!r}, run_name="__main__")
"""


def logged(pattern: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, Path("log").read_text())]


def steps_done() -> int:
    return max(logged(r"step (\d+) loss"), default=0)


def useful_steps(command: list[str], kills: tuple[int, ...]) -> int:
    forget("lm.pt*")
    train = [program("train.py", REPORTS_PID), "--steps=1000000", "--checkpoint=lm.pt"]
    with open("log", "w") as log, started([*command, *train], stdout=log):
        until(steps_done)
        began, first = time.monotonic(), steps_done()
        for moment in kills:
            time.sleep(began + moment - time.monotonic())
            os.kill(logged(r"rank 0 is pid (\d+)")[-1], signal.SIGKILL)
        time.sleep(began + SECONDS - time.monotonic())
        assert len(logged(r"from step (\d+)")) == len(kills) + 1, "not one restart for each kill"
        return steps_done() - first


def trial(command: list[str]) -> Row:
    calm, disturbed = useful_steps(command, ()), useful_steps(command, KILLS)
    return {"steps, undisturbed": calm, "steps, with kills": disturbed, "goodput": disturbed / calm}


def run(runs: int) -> Rows:
    rows: Rows = {}
    for ranks in (1, 2):  # on 2 cores: with a core free, and with none
        commands = only(restarting_launchers(ranks, ""), ("nodelaunch", "torchrun"))
        found = interleaved(1, commands, trial)
        rows |= {f"{ranks} rank{'s' * (ranks > 1)}: {title}": row for title, row in found.items()}
    return rows
