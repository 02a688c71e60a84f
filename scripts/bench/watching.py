"""What it costs to watch collectives: two ranks with steps of about 10 ms, for 10 s.

The machine's noise is larger than the cost, so it is also counted directly: the CPU time of the
rank's sampler, and that of the launcher, each as a share of the time that has passed.
"""

from __future__ import annotations

import json
from pathlib import Path

from measure import Row, Rows, interleaved, launchers, program, wall_time

STEPS = """
    import json, os, statistics, sys, threading, time, torch, torch.distributed as dist
    def cpu(task):
        return int(open(f"/proc/{task}/schedstat").read().split()[0]) / 1e9
    dist.init_process_group("gloo")
    matrix, times = torch.rand(400, 400), []
    for _ in range(100):  # by when the sampler has had the GIL, and so a frame
        dist.all_reduce(torch.ones(1000))
    samplers = sys._current_frames().keys() - {threading.get_ident()}
    def spent():
        clocks = map(time.pthread_getcpuclockid, samplers)
        return time.monotonic(), sum(map(time.clock_gettime, clocks)), cpu(os.getppid())
    before = spent()
    for _ in range(1000):
        began = time.perf_counter()
        for _ in range(6): matrix @ matrix
        dist.all_reduce(torch.ones(1000))
        times.append(time.perf_counter() - began)
    passed, sampler, launcher = (b - a for a, b in zip(before, spent()))
    if dist.get_rank() == 0:
        json.dump({
            "mean step (ms)": 1000 * statistics.mean(times),
            "the sampler's CPU (%)": 100 * sampler / passed,
            "the launcher's CPU (%)": 100 * launcher / passed,
        }, open("figures.json", "w"))
    dist.destroy_process_group()
"""


def trial(command: list[str]) -> Row:
    wall_time([*command, "steps.py"])
    row: Row = json.loads(Path("figures.json").read_text())
    assert bool(row["the sampler's CPU (%)"]) != ("--no_stack_hook" in command), "no sampler ran"
    return row


def run(runs: int) -> Rows:
    program("steps.py", STEPS)
    ours = launchers(2)["nodelaunch"]
    flags = ("--hang_timeout=auto", "--no_stack_hook")
    return interleaved(runs, {flag: [*ours, flag] for flag in flags}, trial)
