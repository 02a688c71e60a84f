"""Injected faults, and healthy but uneven jobs: 40 of each for each of --runs, with fixed seeds.

Each job is 4 gloo ranks on two testbed hosts, under `run` or, one time in five, `submit`. To save
imports, most healthy ones run on one host. Several run at once, and so compete for the cores.
"""

from __future__ import annotations

import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure import ENVIRONMENT, PYTHON, ROOT, Row, Rows, program, started, testbed

AT_ONCE = 4
# What the cause must say of each fault.
KINDS = {
    "crash": "exited with code 1",
    "skip": "called all_gather where|out of its usual order",
    "swap": "called broadcast where",
    "larger": "passed 2,000 x float32",
    "smaller": "passed (less|500 x float32)",
    "loader": "never entered .* DataLoader worker is at faults.py",
    "deadlock": "never entered",
    "gil": "never entered",
    "order": "called all_gather where|out of its usual order",
    "stop": "is stopped",
    "slow": "is a straggler",
}
UNEVEN = """
    import random, sys, time, torch, torch.distributed as dist
    job = random.Random(int(sys.argv[1]))
    def work(seconds):
        began = time.monotonic()
        while time.monotonic() < began + seconds:
            sum(range(100_000)); time.sleep(0.01)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    own, step_time, is_silent = random.Random(rank), job.uniform(0.05, 0.3), job.random() < 0.5
    time.sleep(job.uniform(0, 4) * own.random())  # start-up
    buckets = [torch.ones(size) for size in (20_000, 20_000, 100)]
    dist.broadcast(buckets[0], 0)
    work(job.uniform(0, 4) * own.random())  # compilation
    steps = int(job.choice([2, 2, 2, 2, 2, 20]) / step_time)
    pauses = {job.randrange(steps): job.choice(["evaluate", "save"]) for _ in range(2)}
    for step in range(steps):
        time.sleep(step_time * own.uniform(0.3, 1.7))
        [each.wait() for each in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]]
        if rank == 0 and not is_silent:
            print("step", step)
        if rank == 0 and step in pauses:
            pause = job.uniform(2, 6)
            work(pause) if pauses[step] == "evaluate" else time.sleep(pause / 3)
    dist.barrier()
    dist.destroy_process_group()
"""


def launch(bed: str, seed: int, name: str, *words: str) -> tuple[int, list[dict[str, Any]], str]:
    """Its status, its events and its output."""
    first = 2 * (seed % 2) + 1
    hosts = f"node[{first}-{first + 1}]"
    how = ["run", f"--host={hosts}"]
    if seed % 5 == 0:
        how = ["submit", "--wait", "--nodes=2", "--mem=100M", "--cpus_per_task=1"]
    if name == "healthy" and seed % 5 > 1:
        how = []
    flags = [
        f"--nproc_per_node={2 if how else 4}",
        "--preload=torch",
        "--grace=1",
        f"--log_dir={name}{seed}",
    ]
    command = [bed, "on", "login", PYTHON, "-m", "nodelaunch", *how, *flags, *words]
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        said = job.communicate(timeout=400)[0].decode()
    records = Path(f"{name}{seed}").glob("*/events.jsonl")
    events = [json.loads(line) for path in records for line in path.read_text().splitlines()]
    return job.returncode, events, said


def faulty(bed: str, seed: int) -> tuple[str, Row]:
    chance, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    rank, step, layout = (
        chance.randrange(4),
        chance.randint(4, 30),
        chance.choice(["one", "several"]),
    )
    flags = ["--hang_timeout=3", "--first_progress_timeout=100", "--on_straggler=drop"]
    script = [str(ROOT / "tests/faults.py"), kind, str(rank), str(step), layout]
    status, events, said = launch(bed, seed, "faulty", *flags, *script)
    causes = [event["cause"] for event in events if event["event"] == "end" and event["cause"]]
    assert status and causes, f"seed {seed}: the fault has not ended the job\n{said}"
    named = {e["rank"] for e in [*causes, *(e for e in events if e["event"] == "straggler")]}
    is_right = named == {rank} and all(re.search(KINDS[kind], c["summary"]) for c in causes)
    row = {"jobs": 1.0, "right": is_right, "a wrong rank": bool(named - {rank, None})}
    if not is_right:
        print(f"seed {seed}, {' '.join(script[1:])}: {causes[0]['summary']}", file=sys.stderr)
    elif kind == "slow":
        began = float(re.findall(r"slow from ([\d.]+)", said)[0])
        row["longest until named (s)"] = (
            min(e["time"] for e in events if e["event"] == "straggler") - began
        )
    return kind, row


def healthy(bed: str, seed: int) -> tuple[str, Row]:
    flags = ["--hang_timeout=auto:4", "--on_straggler=drop", os.path.abspath("uneven.py")]
    status, events, said = launch(bed, seed, "healthy", *flags, str(seed))
    if status:
        print(f"seed {seed}, healthy: {said[-600:]}", file=sys.stderr)
    has_warned = any(event["event"] == "hang_warning" for event in events)
    return "healthy", {"jobs": 1, "right": not status, "warned of a hang": has_warned}


def run(runs: int) -> Rows:
    program("uneven.py", UNEVEN)
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""
    rows: Rows = {}
    trial: Callable[[str, int], tuple[str, Row]]
    with testbed(4, "--slurm") as bed:
        for trial, at_once in ((faulty, AT_ONCE), (healthy, AT_ONCE + 2)):
            began, seeds = time.monotonic(), range(40 * runs)
            with ThreadPoolExecutor(at_once) as pool:
                for kind, row in pool.map(trial, [bed] * len(seeds), seeds):
                    totals = rows.setdefault(kind, {})
                    for name, figure in row.items():
                        merge = max if name.startswith("longest") else sum
                        totals[name] = merge([totals.get(name, 0), figure])
            print(f"{trial.__name__}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return rows
