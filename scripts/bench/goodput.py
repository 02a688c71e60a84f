"""The demo's training on 8 ranks for 60 s, with a rank killed every 20 s. One run, whatever --runs.

Steps that had to be done again do not count. The clock starts at the first checkpoint.
"""

from __future__ import annotations

import re
import time
from pathlib import Path

import psutil
from measure import ROOT, Row, Rows, forget, interleaved, restarting_launchers, started, until

TRAIN = [str(ROOT / "scripts/examples/train_lm.py"), "--steps=1000000", "--every=5"]


def steps_done() -> int:
    return max(map(int, re.findall(r"step (\d+) loss", Path("log").read_text())), default=0)


def useful_steps(command: list[str], kills: tuple[int, ...]) -> int:
    forget("lm.pt*")
    with (
        open("log", "w") as log,
        started([*command, *TRAIN, "--checkpoint=lm.pt"], stdout=log) as job,
    ):
        until(steps_done)
        began, first = time.monotonic(), steps_done()
        for moment in kills:
            time.sleep(began + moment - time.monotonic())
            ranks = [
                p for p in psutil.Process(job.pid).children(recursive=True) if not p.children()
            ]
            max(ranks, key=lambda process: (process.create_time(), process.pid)).kill()
        time.sleep(began + 60 - time.monotonic())
        return steps_done() - first


def trial(command: list[str]) -> Row:
    calm, disturbed = useful_steps(command, ()), useful_steps(command, (10, 30, 50))
    return {"steps, undisturbed": calm, "steps, with kills": disturbed, "goodput": disturbed / calm}


def run(runs: int) -> Rows:
    return interleaved(1, restarting_launchers(8, "torch,torch._dynamo"), trial)
