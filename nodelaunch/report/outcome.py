"""How an attempt ended, as plain values."""

from __future__ import annotations

import signal
from typing import NamedTuple

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.host.processes import Process
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.events import Timing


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
    failed: float = 0.0  # when it stopped being of use, as far as this node has seen

    @property
    def timing(self) -> Timing:
        last_sign = min(self.last_progress or self.failed, self.failed)  # a traceback is none
        return Timing(self.started, self.first_output, last_sign, self.failed, self.ended)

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
