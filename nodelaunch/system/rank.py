"""One running rank: its process, its output and how it ended."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nodelaunch.control.causes import Cause
from nodelaunch.control.evidence import Sample
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.spec.plan import RankPlan
from nodelaunch.system.processes import Process, catches, commands_of, outlives
from nodelaunch.system.statefolder import LiveRank
from nodelaunch.system.stream import TAIL, Stream
from nodelaunch.system.tree import send_signal
from nodelaunch.system.wrapper import Wrapped


class Mark(NamedTuple):
    at: float
    step: int | None


class Rank:
    child: Process  # The supervisor's child, which leads the rank's process group.
    wrapped: Wrapped | None = None  # Set if that child is a --wrap command, and not the rank.

    def __init__(self, plan: RankPlan, out: Stream, err: Stream) -> None:
        self.plan = plan
        self.streams = (out, err)
        self.end: RankEnd | None = None
        self.sent: set[int] = set()  # the signals that we sent to stop it
        self.saved_at = 0.0  # When the rank last saved a snapshot.
        self.restored_at = 0.0  # When its first load of one was over.
        self._waited_for_disk_at = 0.0
        self.saves: list[Mark] = []  # Its first and its latest save.

    @property
    def process(self) -> Process:
        return self.wrapped.rank if self.wrapped else self.child

    @property
    def has_wrapper_left(self) -> bool:
        return bool(self.wrapped and self.wrapped.is_finishing)

    def stderr_and_signals(self) -> tuple[bytes, set[int]]:
        self.streams[1].drain()
        return self.streams[1].tail, self.sent

    def on_exit(
        self, code: int, usage: resource.struct_rusage | None, may_read_files: bool
    ) -> None:
        for stream in self.streams:
            stream.drain()
        self.end = self.state()._replace(
            **(self._recorded_error() if code and not self.sent and may_read_files else {}),
            code=code,
            peak_memory=usage.ru_maxrss * 1024 if usage else 0,
            cpu_seconds=round(usage.ru_utime + usage.ru_stime, 3) if usage else 0,
        )

    def state(self) -> RankEnd:
        """How it ended; for a rank that still runs, what is known so far."""
        if self.end:
            return self.end
        out, err = self.streams
        now = time.time()
        return RankEnd(
            rank=self.plan.rank,
            local_rank=self.plan.local_rank,
            host=self.plan.host,
            pid=self.process.pid,
            code=None,
            time=now,
            sent=tuple(sorted(self.sent)),
            stderr=err.tail,
            stderr_time=now - (time.monotonic() - err.written_at),
            stdout=out.tail,
            stdout_time=now - (time.monotonic() - out.written_at),
        )

    @property
    def live(self) -> LiveRank:
        return LiveRank(self.plan.rank, *self.process.identity, self.plan.state_file)

    def beats(self) -> list[Mark]:
        """Its first and its last call of heartbeat(), if any."""
        last, step, first, first_step, _ = self._read_beats()
        pairs = ((first, first_step), (last, step)) if last else ()
        return [Mark(at / 1e9, None if number < 0 else number) for at, number in pairs]

    def has_stepped(self) -> bool:
        return any(mark.step is not None for mark in (*self.saves, *self.beats()))

    def _read_beats(self) -> Sequence[int]:
        """As diagnose/heartbeat.py writes them."""
        data = b""
        with contextlib.suppress(OSError), open(f"{self.plan.state_file}.beat", "rb") as file:
            data = file.read(40)
        return memoryview(data.ljust(40, b"\0")).cast("q")

    def last_beat(self) -> float:
        """When it last called heartbeat(), or saved since; 0 if it has never called it."""
        return max(beats[-1].at, self.saved_at) if (beats := self.beats()) else 0

    def note_save(self, step: int | None) -> None:
        self.saved_at = time.monotonic()
        if step is not None:
            self.saves = [*self.saves[:1], Mark(self.saved_at, step)]

    def note_restored(self) -> None:
        self.restored_at = self.restored_at or time.monotonic()

    def note_wait_for_disk(self) -> None:
        self._waited_for_disk_at = time.monotonic()

    def sample(self) -> Sample:
        try:
            with open(f"{self.plan.state_file}.sample", "rb") as file:
                return Sample(*memoryview(file.read()).cast("d"))
        except (OSError, TypeError):
            return Sample()

    def progress_at(self) -> float:
        signs = (self.saved_at, *(stream.written_at for stream in self.streams))
        return self.last_beat() or max(self.sample().finished_at, *signs)

    def excused_at(self) -> float:
        """When it last waited for a slow reader, a snapshot's write or a person in a debugger, or
        was in a pause that it had announced.
        """
        out, err = self.streams
        prompted = any(prompt in out.tail[-200:] for prompt in (b"(Pdb) ", b"ipdb> "))
        announced = min(self._read_beats()[-1] / 1e9, time.monotonic())
        waits = (out.held_at, err.held_at, self._waited_for_disk_at, announced)
        return max(*waits, out.written_at if prompted else 0)

    def _recorded_error(self) -> dict[str, Any]:
        """What torch's @record has written stands in for the rank's stderr."""
        path = self.plan.env["TORCHELASTIC_ERROR_FILE"]
        try:
            with open(path, "rb") as file:
                message = json.loads(file.read(1 << 20))["message"]
            text = message if isinstance(message, str) else message["extraInfo"]["py_callstack"]
            return {"stderr": text.encode()[-TAIL:], "stderr_time": os.path.getmtime(path)}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}

    def forward(self, signum: int) -> None:
        has_handler = outlives(self.process, signum)
        commands = commands_of(self.process, background=not has_handler)
        # A shell with no trap would die of the signal, and the job with it.
        for process in [self.process, *commands] if has_handler or not commands else commands:
            send_signal(process, signum)

    def ask_to_stop(self, signum: int) -> None:
        # Unhandled, these two would end it with no checkpoint, or with a core file.
        if signum in (signal.SIGHUP, signal.SIGQUIT) and not catches(self.process.pid, signum):
            signum = signal.SIGTERM
        # A wrapper that runs the script writes its file only if Python unwinds.
        if self.plan.is_run_by_wrapper and not catches(self.process.pid, signum):
            signum = signal.SIGINT if catches(self.process.pid, signal.SIGINT) else signum
        self.sent.add(signum)
        send_signal(self.process, signum)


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
    last_progress: float = 0.0  # The last output or heartbeat before the stop; 0 if none.
    noticed: float = 0.0  # When the supervisor knew that the attempt must end.
    failed: float = 0.0  # When the attempt stopped doing useful work, as this node saw it.

    @property
    def status(self) -> int:
        if self.cause:
            return self.cause.status
        return LAUNCH_FAILED if self.survivors else 0

    def without_output(self) -> Outcome:
        """Small enough to keep for each of a thousand attempts."""
        return self._replace(ranks=tuple(r._replace(stderr=b"", stdout=b"") for r in self.ranks))
