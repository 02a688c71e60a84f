"""One running rank: its process, its output and how it ended."""

from __future__ import annotations

import resource
import signal
import time

from nodelaunch.host.processes import Process, catches
from nodelaunch.node.kernel import send_signal
from nodelaunch.node.stream import Stream
from nodelaunch.plan.ranks import RankPlan
from nodelaunch.report.outcome import RankEnd


class Rank:
    process: Process

    def __init__(self, plan: RankPlan, out: Stream, err: Stream) -> None:
        self.plan = plan
        self.streams = (out, err)
        self.end: RankEnd | None = None
        self.sent: set[int] = set()  # the signals that we sent to stop it

    def on_exit(self, code: int, usage: resource.struct_rusage) -> None:
        for stream in self.streams:
            stream.drain()
        self.end = self.state()._replace(
            code=code,
            peak_memory=usage.ru_maxrss * 1024,
            cpu_seconds=round(usage.ru_utime + usage.ru_stime, 3),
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
        )

    def ask_to_stop(self, signum: int) -> None:
        # Unhandled, these two would end it with no checkpoint, or with a core file.
        if signum in (signal.SIGHUP, signal.SIGQUIT) and not catches(self.process.pid, signum):
            signum = signal.SIGTERM
        self.sent.add(signum)
        send_signal(self.process, signum)
