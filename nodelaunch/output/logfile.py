"""A log file. Its calls block, so they go through a LogWriter."""

from __future__ import annotations

import contextlib
import os

from nodelaunch.errors import LaunchError
from nodelaunch.wording import quoted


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
