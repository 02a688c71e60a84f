"""Whether a failed job starts again, and how soon."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import NamedTuple

from nodelaunch.config.spec import Spec
from nodelaunch.errors import SnapshotError
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.commands import Failure
from nodelaunch.wording import counted

EARLY = 30.0  # a failure so soon after the start may well be a fault of the start itself
_FREE_REPEATS = 2
_MOST_REPEATS = 40  # by when the delay is at its longest
_FIRST_DELAY = 0.25


def likeness(cause: Cause) -> str:
    last_line = re.sub("[0-9]+", "", cause.error.rpartition("\n")[2])[:80]
    return f"{cause.status} {last_line}"


class Budget(NamedTuple):
    spec: Spec
    restarts: int = 0
    failures: tuple[Failure, ...] = ()  # those that were followed by a restart

    def left(self, now: float) -> int:
        window = self.spec.restart_window
        used = sum(f.time > now - window for f in self.failures) if window else self.restarts
        return max(self.spec.restarts - used, 0)

    def refusal(self, cause: Cause, now: float) -> str:
        """Why this failure ends the job; empty if it does not."""
        spec, window = self.spec, self.spec.restart_window
        if cause.status in (spec.no_restart_codes or ()):
            return f"status {cause.status} is one of --no_restart_codes"
        if f"{SnapshotError.__module__}.{SnapshotError.__name__}: " in cause.error:
            return "the same error would come again"
        if not self.left(now):
            period = f" within {window:g} s" if window else ""
            return f"--max_restarts allows {counted(spec.restarts, 'restart')}{period}"
        return ""

    def after(self, cause: Cause, now: float, lasted: float) -> Budget:
        """With one restart more, and without the failures that can no longer matter."""
        new = Failure(now, lasted, cause.status, likeness(cause))
        older, recent = self.failures[:-_MOST_REPEATS], self.failures[-_MOST_REPEATS:]
        kept = (f for f in older if f.time > now - self.spec.restart_window)
        return Budget(self.spec, self.restarts + 1, (*kept, *recent, new))

    def delay(self) -> float:
        """Doubles while the job keeps failing early and in the same way."""
        likeness = self.failures[-1].likeness
        latest = reversed(self.failures[-_MOST_REPEATS:])
        run = takewhile(lambda f: f.likeness == likeness and f.lasted < EARLY, latest)
        repeats = len(list(run)) - _FREE_REPEATS
        return min(_FIRST_DELAY * 2.0 ** (repeats - 1), self.spec.restart_backoff) * (repeats > 0)
