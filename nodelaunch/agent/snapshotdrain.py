"""The memory that holds a snapshot, and the helper that drains it to disk."""

from __future__ import annotations

import functools
import json
import os
import signal
import time
from collections.abc import Callable, Sequence

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.journal import Journal
from nodelaunch.host.files import read_text
from nodelaunch.protocol.snapshots import Copy
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import describe_exit
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.kernel import nameless_file, send_signal
from nodelaunch.system.spawn import own_python, spawn

_STUCK_AFTER = 120.0  # an fsync of many gigabytes shows no progress either


class Slot:
    def __init__(self) -> None:
        self.copy: Copy | None = None  # None while it is being filled
        self.rank = 0  # whose it is

    @functools.cached_property
    def fd(self) -> int:
        return nameless_file()

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def untouched(self) -> int:
        """What it will yet take of the node's memory."""
        return max(self.size - os.fstat(self.fd).st_blocks * 512, 0)


class Drain:
    """One snapshot at a time. Does nothing without --snapshot_dir."""

    def __init__(
        self, job: NodeJob, runtime: Runtime, journal: Journal, on_idle: Callable[[], object]
    ) -> None:
        self._job, self._runtime, self._journal, self._on_idle = job, runtime, journal, on_idle
        self.folder = os.path.abspath(job.spec.snapshot_dir) if job.spec.snapshot_dir else ""
        self._reading: Sequence[Slot] = ()
        self._next: tuple[Copy, Sequence[Slot]] | None = None
        self._written: Copy | None = None
        self._problem = ""

    def is_reading(self, slot: Slot) -> bool:
        return slot in self._reading

    def write(self, copy: Copy, slots: Sequence[Slot]) -> None:
        if self._reading:
            self._next = copy, slots
        elif self.folder and copy != self._written and all(slot.copy == copy for slot in slots):
            try:
                self._start(copy, slots)
            except OSError as error:
                self._complain(copy, str(error.strerror))

    def wait(self) -> None:
        self._runtime.loop.run_until(lambda: not self._reading or self._runtime.signals.hurry)

    def _start(self, copy: Copy, slots: Sequence[Slot]) -> None:
        job, runtime, began = self._job, self._runtime, time.monotonic()
        buffers = [(slot.rank, slot.fd) for slot in slots]
        task = json.dumps([self.folder, job.spec.snapshot_keep, copy, buffers])
        argv, log = [*own_python("nodelaunch.snapshot.files"), task], nameless_file()

        def on_exit(code: int, _: object) -> None:
            said = last_words(os.pread(log, 1 << 16, 0)).last_line
            os.close(log)
            if self._reading is slots:
                problem = (said or f"the writer {describe_exit(code)}") if code else ""
                self._end(copy, problem, time.monotonic() - began)

        def check(seen: str) -> None:
            if self._reading is not slots:
                return
            if (done := read_text(f"/proc/{writer.pid}/io")) != seen:
                runtime.loop.after(_STUCK_AFTER, lambda: check(done))
            else:  # it may be long in dying, but it will write no more
                send_signal(writer, signal.SIGKILL)
                self._next = None
                self._end(copy, "its file system does not answer", 0)

        pid = spawn(argv, job.machine.environ, (log, log, log), keep=[slot.fd for slot in slots])
        writer, self._reading = runtime.tree.adopt(pid, on_exit, is_helper=True), slots
        runtime.loop.after(1, lambda: check(""))

    def _end(self, copy: Copy, problem: str, seconds: float) -> None:
        if problem:
            self._complain(copy, problem)
        else:
            self._written, self._problem, path = copy, "", f"{self.folder}/{copy.folder}"
            self._journal.note("snapshot", step=copy.step, folder=path, seconds=seconds)
            self._runtime.console.info(f"step {copy.step} is written to {path}")
        self._reading, waiting, self._next = (), self._next, None
        if waiting:
            self.write(*waiting)
        self._on_idle()

    def _complain(self, copy: Copy, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            self._runtime.console.warning(
                f"cannot write the snapshot of step {copy.step} to {self.folder} ({problem}); the "
                "older ones there are whole, and the one in memory is kept"
            )
