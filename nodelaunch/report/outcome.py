"""How an attempt ended, as plain values."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.host.processes import Process


class RankEnd(NamedTuple):
    rank: int
    local_rank: int
    host: str
    pid: int
    code: int | None  # -N for signal N; None while it runs
    time: float
    sent: tuple[int, ...] = ()  # the signals that we had sent to stop it
    stderr: bytes = b""  # the last of it
    stderr_time: float = 0.0
    stdout: bytes = b""
    stdout_time: float = 0.0
    peak_memory: int = 0  # bytes
    cpu_seconds: float = 0.0


class Cause(NamedTuple):
    """Why an attempt ended, when not in success."""

    kind: str  # "rank", "hang", "signal", "membership" or "launch"
    status: int
    summary: str
    time: float
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    error: str = ""  # the rank's own last words
    secondhand: bool = False  # they only say that a peer was lost
    notes: tuple[str, ...] = ()  # what it means, and what to do

    @property
    def is_failure(self) -> bool:
        """Whether it is of a kind that a restart might mend."""
        return self.kind in ("rank", "hang")

    @staticmethod
    def from_json(fields: Sequence[Any] | None) -> Cause | None:
        cause = Cause(*fields) if fields else None
        return cause and cause._replace(notes=tuple(cause.notes))

    @staticmethod
    def now(kind: str, status: int, summary: str) -> Cause:
        return Cause(kind, status, summary, time.time())


class Outcome(NamedTuple):
    cause: Cause | None
    ranks: tuple[RankEnd, ...]
    survivors: tuple[Process, ...]
    started: float
    ended: float
    attempt: int
    first_output: float = 0.0  # when a rank first printed; 0 if none did
    last_progress: float = 0.0  # the last output or heartbeat before the stop; likewise
    noticed: float = 0.0  # when the supervisor knew that it must end

    @property
    def failed(self) -> float:
        """When it stopped being of use, as far as its cause shows."""
        return max(self.cause.time, self.started) if self.cause else self.ended

    @property
    def last_sign(self) -> float:
        """Its last progress before the failure, whose traceback is none."""
        return min(self.last_progress or self.failed, self.failed)

    @property
    def status(self) -> int:
        if self.cause:
            return self.cause.status
        return LAUNCH_FAILED if self.survivors else 0

    def without_output(self) -> Outcome:
        """Small enough to keep for each of a thousand attempts."""
        return self._replace(ranks=tuple(r._replace(stderr=b"", stdout=b"") for r in self.ranks))


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def status_of(code: int) -> int:
    """An exit code, or -N for a signal, as a shell would give it."""
    return code if code >= 0 else 128 - code


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by {signal_name(-code)}"
