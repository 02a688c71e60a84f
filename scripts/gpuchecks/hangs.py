"""The diagnosis of hangs and stragglers, from NCCL's own records."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checking import GPUS, PROGRAMS, ROOT, Check, Job, expect

FAULTS = ROOT / "tests/faults.py"
WATCH = ["--hang_timeout=5", "--first_progress_timeout=100", "--grace=1"]
# It takes a majority to tell which rank is the odd one.
RANKS = 4 if len(GPUS) >= 4 else 3


def capture_records(check: Check, job: Job) -> None:
    """Until the job ends, as its state folder goes with it."""

    def has_ended() -> bool:
        for path in Path("state").rglob("*"):
            if path.suffix in (".answer", ".records", ".final"):
                with contextlib.suppress(OSError):
                    check.captured[path.name] = json.loads(path.read_text())
        return job.process.poll() is not None

    check.until(has_ended, "the job's end")


def culprit_is_named(check: Check, fault: str) -> str:
    job = check.launch(*WATCH, FAULTS, fault, 1, 9, "one", ranks=RANKS)
    capture_records(check, job)
    # Gloo aborts a collective whose sizes differ, where NCCL hangs or goes on with wrong values.
    expect(job.process.returncode == 124 or (fault == "larger" and not GPUS), "status 124")
    expect(check.captured, "records of collectives")
    return job.find(r"rank 1 on \S+ ((?:never|called|passed|is stopped).*)")


def straggler_is_named(check: Check) -> str:
    job = check.launch("--on_straggler=warn", FAULTS, "slow", 1, 9, "one", ranks=2)
    job.await_text("is a straggler")
    return job.find(r"rank 1 on \S+ is a straggler: since about \S+ (.*)")


def batched_transfers_are_progress(check: Check) -> str:
    job = check.launch(*WATCH, PROGRAMS / "ring.py", ranks=RANKS)
    capture_records(check, job)
    job.wait()
    return "a silent job ran for three times its --hang_timeout"


def missing_sender_is_named(check: Check) -> str:
    job = check.launch(*WATCH, PROGRAMS / "ring.py", "stuck", ranks=RANKS)
    capture_records(check, job)
    # Gloo records no transfers, so there only the stacks tell.
    return job.wait(124).find(r"rank 1 on \S+ (never .*)" if GPUS else "rank 1, the odd one out")


_FAULTS = {
    "skip": "a skipped collective",
    "loader": "a stuck DataLoader worker",
    "swap": "a swapped collective",
    "larger": "a tensor of another size",
    "deadlock": "a deadlock",
    "stop": "a stopped process",
    "gil": "a held GIL",
}
CHECKS: dict[str, Callable[[Check], str]] = {
    "batched sends and receives": batched_transfers_are_progress,
    "a rank that never sends": missing_sender_is_named,
    **{title: partial(culprit_is_named, fault=fault) for fault, title in _FAULTS.items()},
    "a straggler": straggler_is_named,
}
