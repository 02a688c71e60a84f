"""Why an attempt or a job has ended, when not in success."""

from __future__ import annotations

import time
from typing import NamedTuple


class Cause(NamedTuple):
    kind: str  # "rank", "hang", "straggler", "signal", "request", "membership" or "launch"
    status: int
    summary: str
    time: float  # for people to read: the hosts' clocks need not agree, so it orders nothing
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    error: str = ""  # the rank's own last words
    secondhand: bool = False  # it only says that a peer, or the coordinator, was lost
    notes: tuple[str, ...] = ()  # what it means, and what to do

    @property
    def is_failure(self) -> bool:
        """Whether it is of a kind that a restart might mend."""
        return self.kind in ("rank", "hang", "straggler")

    @staticmethod
    def now(kind: str, status: int, summary: str) -> Cause:
        return Cause(kind, status, summary, time.time())
