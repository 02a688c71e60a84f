"""Log files, and the writer through which all of them and all records go. Its troubles are
warnings, and never reach the training.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.system.console import PATIENCE, Console
from nodelaunch.system.loop import Disk, Loop
from nodelaunch.system.signals import Signals
from nodelaunch.wording import quoted

T = TypeVar("T")
_BACKLOG = 8 << 20  # With more bytes than this queued, ranks wait for the disk, unless it is stuck.
_FROZEN_AFTER = 10.0
_LAST_WAIT = 30.0


def make_log_folder(path: str, flag: str) -> None:
    """Find out now, and not from the first rank, that the folder cannot be written."""
    try:
        os.makedirs(path, exist_ok=True)
        probe = os.path.join(path, f".nodelaunch-{os.urandom(6).hex()}")
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        os.unlink(probe)
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise LaunchError(
            f"{flag}: cannot write in {quoted(path, 300)} ({why}); name a folder that you can write"
        ) from None


def check_metrics_file(path: str) -> None:
    """Each write replaces the file, which must not happen to a device, a pipe or our own stdout."""
    if os.path.isdir(path):
        raise LaunchError(
            f"--metrics_file: {quoted(path, 300)} is a folder; name a .prom file in it"
        )
    is_a_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if is_a_stream or (os.path.exists(path) and not os.path.isfile(path)):
        raise LaunchError(
            f"--metrics_file: {quoted(path, 300)} is no regular file; name a .prom file, or drop it"
        )
    make_log_folder(os.path.dirname(path) or ".", "--metrics_file")


class LogFile:
    """At `max_size` bytes, the file becomes NAME.1, then NAME.2, and a new one starts."""

    def __init__(self, path: str, max_size: int | None = None, keep: int | None = None) -> None:
        self.path, self._max_size, self._keep = path, max_size, keep
        self._fd: int | None = None
        self._size = self._pieces = 0
        self._at_line_start = True

    def write(self, data: bytes) -> tuple[bytes, OSError | None]:
        """Returns what could not be written, and why. Each call tries again."""
        try:
            fd = self._open()
            while data:
                if room := self._room_for(data):
                    written = os.write(fd, data[:room])
                    self._size += written
                    self._at_line_start = data[written - 1] == ord("\n")
                    data = data[written:]
                else:
                    self._rotate()
                    fd = self._open()
        except OSError as error:
            return data, error
        return b"", None

    def close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):  # NFS reports a full disk here
                os.close(self._fd)
            self._fd = None

    def _open(self) -> int:
        if self._fd is None:
            self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        return self._fd

    def _room_for(self, data: bytes) -> int:
        """How much of `data` belongs in this piece: whole lines, unless one is too long."""
        if not self._max_size:
            return len(data)
        room = self._max_size - self._size
        if not self._at_line_start and 0 <= data.find(b"\n") < room + self._max_size:
            room = max(room, data.find(b"\n") + 1)  # finish the line that was begun
        if len(data) <= room:
            return len(data)
        whole_lines = data.rfind(b"\n", 0, max(room, 0)) + 1
        return whole_lines or (0 if self._size and self._at_line_start else max(room, 0))

    def _rotate(self) -> None:
        self.close()
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path, f"{self.path}.{self._pieces + 1}")
        self._size, self._pieces, self._at_line_start = 0, self._pieces + 1, True
        if self._keep is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.path}.{self._pieces - self._keep}")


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
