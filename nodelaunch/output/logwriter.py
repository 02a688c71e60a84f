"""All writing of log files and records. Its troubles are warnings, and never reach the training."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from nodelaunch.output.console import PATIENCE, Console
from nodelaunch.output.logfile import LogFile
from nodelaunch.system.disk import Disk
from nodelaunch.system.loop import Loop
from nodelaunch.system.signals import Signals

T = TypeVar("T")
_BACKLOG = 8 << 20  # beyond this, the ranks wait for a disk that moves
_FROZEN_AFTER = 10.0
_LAST_WAIT = 30.0


class LogWriter:
    def __init__(self, loop: Loop, console: Console) -> None:
        self._loop, self._console, self._disk = loop, console, Disk(loop)
        self._backlog = 0
        self._complained: set[int | None] = set()

    @property
    def is_behind(self) -> bool:
        return self._backlog > _BACKLOG and not self.is_silent_for(_FROZEN_AFTER)

    def is_silent_for(self, seconds: float) -> bool:
        return bool(self._disk.pending) and time.monotonic() - self._disk.moved_at > seconds

    def write(
        self, files: Sequence[LogFile], data: bytes, then: Callable[[bytes], object] = len
    ) -> None:
        """`then` gets what no file has taken."""
        if self._backlog > (8 * _BACKLOG if self.is_behind else _BACKLOG):
            self._complain(files[0].path, OSError(errno.ETIMEDOUT, "its file system is too slow"))
            then(data)
            return

        def on_written(results: list[tuple[bytes, OSError | None]]) -> None:
            self._backlog -= len(data)
            for file, (_, error) in zip(files, results, strict=True):
                self._complain(file.path, error)
            then(min((rest for rest, _ in results), key=len))

        self._backlog += len(data)
        self._disk.submit(lambda: [file.write(data) for file in files], on_written)

    def run(self, path: str, work: Callable[[], object]) -> None:
        """Any other change to `path`, in its turn."""

        def attempt() -> OSError | None:
            try:
                work()
            except OSError as error:
                return error
            return None

        self._disk.submit(attempt, lambda error: self._complain(path, error))

    def read(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """`work` must not raise."""
        self._disk.submit(work, then)

    def finish(self, signals: Signals) -> None:
        while self._disk.pending:
            patience = PATIENCE if signals.stop else _LAST_WAIT
            if self.is_silent_for(patience):
                self._console.warning("the logs are incomplete: their file system does not answer")
                return
            self._loop.step(self._disk.moved_at + patience + 0.01)

    def _complain(self, path: str, error: OSError | None) -> None:
        if error and error.errno not in self._complained:
            self._complained.add(error.errno)
            self._console.warning(
                f"cannot write {path} ({error.strerror}); the job goes on, and output that no "
                "file takes is shown here"
            )
