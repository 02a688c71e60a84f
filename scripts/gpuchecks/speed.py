"""Recovery and stall on GPT-2 medium beside torchrun; on CPUs, on a small model."""

from __future__ import annotations

import os
import re
import signal
import statistics
import time
from collections.abc import Callable

from checking import GPUS, TRAIN, Check, Job, expect

RANKS = max(len(GPUS), 1)
LONG_JOB = [TRAIN, "--size=medium" if GPUS else "--size=small", "--steps=1000000"]


def recover(job: Job) -> str:
    """Kills a rank half way between two of torchrun's checkpoints."""
    seen = len(job.steps())
    job.until(
        lambda: any(s.number % 40 == 20 and s.number > 40 for s in job.steps()[seen:]), "steps"
    )
    last, killed = job.steps()[-1], time.time()
    os.kill(last.pid, signal.SIGKILL)
    job.until(
        lambda: any(s.pid != last.pid and s.number >= last.number for s in job.steps()),
        "the way back",
    )
    since = [step for step in job.steps() if step.pid != last.pid]
    back = next(step for step in since if step.number >= last.number)
    expect(since[0].number > 1, "the job to resume")
    job.stop()
    return f"a step after {since[0].time - killed:.1f} s, back after {back.time - killed:.1f} s"


def recovery(check: Check) -> str:
    ours = check.launch("--max_restarts=1", *LONG_JOB, "--saving=paced", ranks=RANKS)
    ours.await_text(" ready, in ")
    figures = f"nodelaunch: {recover(ours)}"
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={RANKS}"]
    torchrun += ["--max_restarts=1", "--monitor_interval=0.01"]
    # With its shared store, restarted ranks read stale keys and fail.
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    theirs = Job(check, [*torchrun, *LONG_JOB, "--saving=file", "--every=40"], own_store)
    return f"{figures}; torchrun: {recover(theirs)}"


def stall(check: Check) -> str:
    figures = []
    for saving, title in (("state", "State.save"), ("copy", "a bare copy"), ("file", "torch.save")):
        job = check.launch(*LONG_JOB, f"--saving={saving}", "--steps=24", "--every=4", ranks=RANKS)
        # The first saves must also find and pin their memory.
        times = list(map(float, re.findall(r"save takes (\S+)\n", job.wait().output)))[3:]
        expect(times and "skipped" not in job.output, "saves that count")
        figures.append(f"{title} {statistics.median(times) * 1000:,.0f} ms")
    return ", ".join(figures)


CHECKS: dict[str, Callable[[Check], str]] = {
    "a kill, to the next step and back to where it was": recovery,
    "the stall of a save": stall,
}
