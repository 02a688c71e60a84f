"""Log files whose troubles never reach the training."""

from __future__ import annotations

import os
from collections.abc import Callable

from nodelaunch.errors import LaunchError, quoted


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


class LogFile:
    def __init__(self, path: str, warn: Callable[[str], object]) -> None:
        self.path = path
        self._warn = warn
        self._failing = False
        self._fd: int | None = None
        self.write(b"")

    def write(self, data: bytes) -> None:
        try:
            if self._fd is None:
                self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            if not self._failing:
                self._failing = True
                self._warn(f"cannot write {self.path} ({error.strerror}); the job goes on")

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
