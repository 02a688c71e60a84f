"""Healthy but awkward jobs must end as they do under torchrun: 40 for each of --runs.

Each runs by default and watched, and the first of each kind under torchrun too. Those that fail on
purpose, or may be stopped once, have --max_restarts 100. Many run at once, and compete for cores.
No rule has been tuned on these seeds; to try one, set AWKWARD_FIRST_SEED to 0.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import ENVIRONMENT, ROOT, Rows, launchers, restarting_launchers, started

AT_ONCE = 16
FIRST_SEED = int(os.environ.get("AWKWARD_FIRST_SEED", "90000"))
# By the seed's last digit.
KINDS = ("pipeline", "outage", "project", "chores", *("join", "evaluation", "checkpoint") * 2)
JOB = str(ROOT / "scripts/bench/awkward_job.py")
WATCHED = ["--hang_timeout=auto", "--on_straggler=drop"]
PROJECT = """
import glob, os, shutil, numpy
NEWEST = max(glob.glob("checkpoint*.pt"), default=None)
SCRATCH = "scratch" + os.environ["RANK"]
shutil.rmtree(SCRATCH, ignore_errors=True)
os.mkdir(SCRATCH)
"""


def launcher(name: str, kind: str, ranks: int) -> list[str]:
    if name == "torchrun":
        return restarting_launchers(ranks, "")["torchrun"]
    flags = list(WATCHED) if name == "watched" else []
    if kind in ("outage", "project") or (kind, name) == ("checkpoint", "watched"):
        flags.append("--max_restarts=100")
    return [*launchers(ranks)["nodelaunch"], *flags]


def trial(seed: int, name: str) -> tuple[list[str], str]:
    """Each rank's weights, and all that was said."""
    kind, folder = KINDS[seed % 10], Path(f"{seed} {name}")
    folder.mkdir()
    ranks = 3 if kind == "pipeline" else 2
    command = [*launcher(name, kind, ranks), JOB, kind, str(seed)]
    with started(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        said = job.communicate(timeout=1200)[0].decode()
    weights = sorted(re.findall(r"weights of rank .*", said)) if job.returncode == 0 else []
    assert name != "torchrun" or len(weights) == ranks, f"seed {seed} is not healthy:\n{said}"
    return weights, said


def run(runs: int) -> Rows:
    Path("site-packages").mkdir()
    Path("site-packages/awkward_project.py").write_text(PROJECT)
    ENVIRONMENT.update(CUDA_VISIBLE_DEVICES="", PYTHONPATH=os.path.abspath("site-packages"))
    seeds, rows = range(FIRST_SEED, FIRST_SEED + 40 * runs), Rows()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        theirs = {seed % 10: pool.submit(trial, seed, "torchrun") for seed in seeds[:10]}
        names = ("by default", "watched")
        jobs = {seed: {name: pool.submit(trial, seed, name) for name in names} for seed in seeds}
        for seed, futures in jobs.items():
            results = {name: future.result() for name, future in futures.items()}
            (expected, _), said = theirs[seed % 10].result(), results["watched"][1]
            row = {name: weights == expected for name, (weights, _) in results.items()}
            for name in (name for name, is_same in row.items() if not is_same):
                print(f"seed {seed}, {name}: {results[name][1][-1500:]}", file=sys.stderr)
            row["named a straggler"] = "is a straggler" in said
            row["an attempt stopped as hung"] = "nodelaunch: hang, seen" in said
            row["an attempt stopped as slow"] = bool(
                re.search(r"attempt \d+ ran .*straggler", said)
            )
            totals = rows.setdefault(KINDS[seed % 10], {})
            for name, count in {"jobs": 1, **row}.items():
                totals[name] = totals.get(name, 0) + count
            print(f"seed {seed}: {row}", file=sys.stderr, flush=True)
    return rows
