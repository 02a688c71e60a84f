"""Whether a failed job starts again, and how soon."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from nodelaunch.plan.spec import Spec
from nodelaunch.wording import counted

EARLY = 30.0  # a failure so soon after the start may well be a fault of the start itself
_FREE_REPEATS = 2
_MOST_REPEATS = 40  # by when the delay is at its longest
_FIRST_DELAY = 0.25


class Failure(NamedTuple):
    time: float
    lasted: float
    status: int
    likeness: str  # equal for failures that look the same

    @staticmethod
    def of(time: float, lasted: float, status: int, error: str) -> Failure:
        last_line = re.sub("[0-9]+", "", error.rpartition("\n")[2])[:80]
        return Failure(time, lasted, status, f"{status} {last_line}")


def remember(spec: Spec, failures: Sequence[Failure], new: Failure) -> list[Failure]:
    """With the new one, and without those that can no longer matter."""
    older, recent = failures[:-_MOST_REPEATS], failures[-_MOST_REPEATS:]
    return [*(f for f in older if f.time > new.time - spec.restart_window), *recent, new]


def refusal(spec: Spec, failures: Sequence[Failure], restarts: int) -> str | None:
    """Why the last of these failures ends a job that has had so many restarts, if it does."""
    last = failures[-1]
    if last.status in (spec.no_restart_codes or ()):
        return f"status {last.status} is one of --no_restart_codes"
    window = spec.restart_window
    used = sum(f.time > last.time - window for f in failures[:-1]) if window else restarts
    if used >= spec.restarts:
        period = f" within {window:g} s" if window else ""
        return f"--max_restarts allows {counted(spec.restarts, 'restart')}{period}"
    return None


def delay(spec: Spec, failures: Sequence[Failure]) -> float:
    """Doubles while the job keeps failing early and in the same way."""
    likeness = failures[-1].likeness
    latest = reversed(failures[-_MOST_REPEATS:])
    run = takewhile(lambda f: f.likeness == likeness and f.lasted < EARLY, latest)
    repeats = len(list(run)) - _FREE_REPEATS
    return min(_FIRST_DELAY * 2.0 ** (repeats - 1), spec.restart_backoff) if repeats > 0 else 0
