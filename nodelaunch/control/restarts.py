"""Whether a job runs again: by a restart on its nodes, or by a return to Slurm's queue."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import NamedTuple

from nodelaunch.control.causes import Cause
from nodelaunch.control.phases import Failure
from nodelaunch.errors import SnapshotError
from nodelaunch.spec.flags import Spec
from nodelaunch.wording import counted

OUT_OF_TIME = "stopped for the time limit"
TIME_LIMIT, SICK_NODE = "time limit", "sick node"  # The reasons for a requeue, as on record.

_EARLY = 30.0  # A failure within so many seconds may well be a fault of the start itself.
_FREE_REPEATS = 2  # So many identical early failures are followed by no pause.
_MOST_REPEATS = 40  # After so many, the pause has long reached --restart_backoff.
_FIRST_PAUSE = 0.25


def error_pattern(cause: Cause) -> str:
    """The last line of the error, less its numbers, which may differ each time."""
    return re.sub("[0-9]+", "", cause.error.rpartition("\n")[2])


def is_refusal(cause: Cause) -> bool:
    """Whether a rank has died because a save or a load was refused."""
    return f"{SnapshotError.__module__}.{SnapshotError.__name__}: " in cause.error


def signature(cause: Cause) -> str:
    """Equal for failures that look the same."""
    return f"{cause.status} {error_pattern(cause)[:80]}"


class Budget(NamedTuple):
    """What is left of --max_restarts."""

    spec: Spec
    restarts: int = 0
    failures: tuple[Failure, ...] = ()

    def left(self, now: float) -> int:
        window = self.spec.restart_window
        used = sum(f.time > now - window for f in self.failures) if window else self.restarts
        return max(self.spec.restarts - used, 0)

    def refusal(self, cause: Cause, now: float) -> str:
        """Why this failure ends the job; empty if the job may restart."""
        spec, window = self.spec, self.spec.restart_window
        if cause.status in (spec.no_restart_codes or ()):
            return f"status {cause.status} is one of --no_restart_codes"
        if is_refusal(cause):
            return "the same error would come again"
        if not self.left(now):
            period = f" within {window:g} s" if window else ""
            return f"--max_restarts allows {counted(spec.restarts, 'restart')}{period}"
        return ""

    def after(self, cause: Cause, now: float, lasted: float) -> Budget:
        """The budget after a restart for this failure. Old failures are forgotten once they
        matter neither to --restart_window nor to the pause.
        """
        new = Failure(now, lasted, cause.status, signature(cause))
        older, recent = self.failures[:-_MOST_REPEATS], self.failures[-_MOST_REPEATS:]
        kept = (f for f in older if f.time > now - self.spec.restart_window)
        return Budget(self.spec, self.restarts + 1, (*kept, *recent, new))

    def pause(self) -> float:
        """The seconds before the next start. They double for as long as the job keeps failing
        early and in the same way.
        """
        last = self.failures[-1].signature
        latest = reversed(self.failures[-_MOST_REPEATS:])
        alike = takewhile(lambda f: f.signature == last and f.lasted < _EARLY, latest)
        repeats = len(list(alike)) - _FREE_REPEATS
        if repeats <= 0:
            return 0
        return min(_FIRST_PAUSE * 2.0 ** (repeats - 1), self.spec.restart_backoff)


class Requeues(NamedTuple):
    """How often a submitted job may return to the queue, and how often it has. The defaults are
    those of a job that was not submitted.
    """

    for_time: int = 0  # --requeue
    for_failures: int = 0  # --failure_requeues
    stop_after: float = 0.0  # Seconds from the warning until ranks that carry on are stopped.
    used_for_time: int = 0
    used_for_failures: int = 0  # With those that Slurm has made by itself, as after preemption.

    def refusal(self) -> str:
        """Why the job must not run, now that Slurm has started it again; empty if it may."""
        if self.used_for_failures <= self.for_failures:
            return ""
        too_often = f"requeued more than {self.for_failures} times after a failure"
        return f"{too_often}; see --failure_requeues"

    def reason(self, is_out_of_time: bool, has_failed_on_sick_node: bool = False) -> str:
        """Why a job that is ending returns to the queue; empty if it does not."""
        if self.refusal():
            return ""
        if is_out_of_time and self.used_for_time < self.for_time:
            return TIME_LIMIT
        if has_failed_on_sick_node and self.used_for_failures < self.for_failures:
            return SICK_NODE
        return ""


NO_REQUEUES = Requeues()
