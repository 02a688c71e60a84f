"""Runs the helper processes that write snapshots to disk and prune them, one after another."""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nodelaunch.host.files import read_text
from nodelaunch.protocol.codec import encode
from nodelaunch.protocol.snapshots import PruneOrder, WriteOrder
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import describe_exit
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.kernel import nameless_file, send_signal
from nodelaunch.system.spawn import own_python, spawn

_STUCK_AFTER = 120.0  # an fsync of many gigabytes shows no progress either


class Result(NamedTuple):
    problem: str
    output: str = ""
    seconds: float = 0.0


_Job = tuple[WriteOrder | PruneOrder, Callable[[Result], object]]


class SnapshotWriter:
    def __init__(self, runtime: Runtime, environ: Mapping[str, str]) -> None:
        self._runtime, self._environ = runtime, environ
        self._queue: deque[_Job] = deque()  # the first is running

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def submit(self, order: WriteOrder | PruneOrder, then: Callable[[Result], object]) -> None:
        self._queue.append((order, then))
        if len(self._queue) == 1:
            self._start(self._queue[0])

    def _start(self, job: _Job) -> None:
        runtime, order, began = self._runtime, job[0], time.monotonic()

        def on_exit(code: int, _: object) -> None:
            said = last_words(os.pread(log, 1 << 16, 0)).last_line
            os.close(log)
            problem = (said or f"the writer {describe_exit(code)}") if code else ""
            self._end(job, Result(problem, said, time.monotonic() - began))

        def check(seen: str) -> None:
            if not self._is_running(job):
                return
            if (done := read_text(f"/proc/{helper.pid}/io")) != seen:
                runtime.loop.after(_STUCK_AFTER, lambda: check(done))
            else:  # it may be long in dying, but it will write no more
                send_signal(helper, signal.SIGKILL)
                self._end(job, Result("its file system does not answer"))

        buffers = order.buffers if isinstance(order, WriteOrder) else ()
        keep = [fd for _, fd in buffers if fd is not None]
        try:
            with open(nameless_file(), "r+b") as stdin, open(nameless_file(), "rb") as output:
                os.pwrite(stdin.fileno(), encode(order), 0)
                stdio = (stdin.fileno(), output.fileno(), output.fileno())
                pid = spawn(
                    own_python("nodelaunch.snapshot.files"), self._environ, stdio, keep=keep
                )
                log = os.dup(output.fileno())
        except OSError as error:
            failure = Result(f"the writer cannot start: {error.strerror}")
            runtime.loop.after(0, lambda: self._end(job, failure))
            return
        helper = runtime.tree.adopt(pid, on_exit, is_helper=True)
        runtime.loop.after(1, lambda: check(""))

    def _is_running(self, job: _Job) -> bool:
        return bool(self._queue) and self._queue[0] is job

    def _end(self, job: _Job, result: Result) -> None:
        if self._is_running(job):
            self._queue.popleft()
            if self._queue:
                self._start(self._queue[0])
            job[1](result)
