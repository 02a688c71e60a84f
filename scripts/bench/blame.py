"""How often the report names the true culprit, over 40 real gloo jobs for each of --runs.

The culprit and its way of failing are drawn at random, with a fixed seed.
"""

from __future__ import annotations

import random
import re
import subprocess

from measure import Rows, launchers, program, started

RANKS = 3
FAILS = """
    import atexit, os, signal, sys, time, torch, torch.distributed as dist
    culprit, way, delay = int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    dist.init_process_group("gloo")
    def shut_down_slowly():
        dist.destroy_process_group()
        time.sleep(delay)
    for step in range(10):
        if step == 5 and dist.get_rank() == culprit:
            if way == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            if way in ("raises, then exits slowly", "exits slowly with no message"):
                atexit.register(shut_down_slowly)
            if way == "exits slowly with no message":
                sys.exit(3)
            try:
                raise ValueError("the true cause")
            finally:
                if way == "cleans up slowly, then raises":
                    shut_down_slowly()
        dist.all_reduce(torch.ones(1000))
"""
WAYS = (
    "raises",
    "SIGKILL",
    "raises, then exits slowly",
    "cleans up slowly, then raises",
    "exits slowly with no message",
)


def run(runs: int) -> Rows:
    chance = random.Random(0)
    rows: Rows = {way: {"jobs": 0, "right": 0} for way in WAYS}
    command = [*launchers(RANKS)["nodelaunch"], program("fails.py", FAILS)]
    for _ in range(40 * runs):
        culprit, way = chance.randrange(RANKS), chance.choice(WAYS)
        words = [str(culprit), way, str(chance.uniform(0.5, 2))]
        with started([*command, *words], stderr=subprocess.PIPE) as job:
            named = re.search(rb"first failure, at .*?: rank (\d+)", job.communicate()[1])
        rows[way]["jobs"] += 1
        rows[way]["right"] += bool(named and int(named[1]) == culprit)
    return rows
