"""What each recovery has spent its time on, from the last progress to the next attempt's work."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from nodelaunch.record.history import History, PastAttempt

PHASES = {
    "detecting": "from the last progress until the failure was noticed",
    "stopping": "until the old ranks had gone",
    "starting": "until the new ones asked for their snapshot, or else until their work began",
    "restoring": "until they had it",
    "first_step": "until they had finished a step, with any compiling",
}
# What a recovery is counted up to, from the most telling to the least.
_ENDS = {
    "step": "the first step",
    "load": "the snapshot's load",
    "output": "the first output",
    "start": "the ranks' start",
}


class Recovery(NamedTuple):
    attempt: int  # The one that it has led to.
    until: str  # A key of _ENDS.
    seconds: dict[str, float | None]  # By phase. None for one that could not be told apart.

    @property
    def total(self) -> float:
        return sum(filter(None, self.seconds.values()))


def find_recoveries(history: History) -> list[Recovery]:
    queued = [(start, end) for kind, start, end in history.spans if kind == "queued"]
    return [
        _split(last, attempt, sum(b - a for a, b in queued if last.ended <= a < attempt.started))
        for last, attempt in pairwise(history.attempts)
    ]


def _split(last: PastAttempt, attempt: PastAttempt, queued: float) -> Recovery:
    work, resumed = attempt.work, attempt.resumed
    end = max(min(attempt.origin[0], attempt.stalled), last.ended)
    asked = min(resumed[0], end) if resumed else end
    restored = min(max(work.restored or asked, asked), end)
    has_step = work.first_step is not None if resumed else work.basis == "step"
    seconds = (
        last.noticed - last.stalled,
        last.ended - last.noticed,
        max(asked - last.ended - queued, 0),
        restored - asked if work.restored else None,
        end - restored if resumed and has_step else None,
    )
    until = "step" if has_step else "load" if resumed else work.basis or "start"
    return Recovery(attempt.attempt, until, dict(zip(PHASES, seconds, strict=True)))


def describe_end(recoveries: list[Recovery]) -> str:
    """What they are counted up to. That is short of the truth unless it is a step."""
    ends = [words for end, words in _ENDS.items() if any(r.until == end for r in recoveries)]
    return f"up to {' or '.join(ends)}"
