"""Messages, one a line, to and from another process."""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Callable, Iterator
from typing import Any

from nodelaunch.control.codec import Decoder
from nodelaunch.system.loop import Loop


class Inbox:
    """Messages for a process that has no loop, and may block."""

    def __init__(self, fd: int, decoder: Decoder) -> None:
        self.fd, self.unread, self._decoder = fd, b"", decoder

    def receive(self, patience: float | None = None) -> Any:
        """Raises EOFError if the sender has gone, or is silent for `patience` seconds."""
        while b"\n" not in self.unread:
            is_ready = select.select([self.fd], [], [], patience)[0]
            if not (data := is_ready and os.read(self.fd, 1 << 16)):
                raise EOFError
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        return self._decoder.decode(line)


class LineReader:
    """Calls `on_line` from the loop for each line of `fd`, and `on_end` after the last."""

    def __init__(
        self,
        loop: Loop,
        fd: int,
        on_line: Callable[[bytes], object],
        on_end: Callable[[], object],
        longest: int = 1 << 26,
        unread: bytes = b"",
    ) -> None:
        self._loop, self._fd, self._on_line, self._on_end = loop, fd, on_line, on_end
        self._longest = longest
        self._unfinished = bytearray()
        self.ended = False
        loop.watch(fd, self._on_readable)
        if unread:  # what an earlier reader took from `fd` and did not use
            self._take(unread)

    def drain(self) -> None:
        """Take what is there now, and then nothing more."""
        os.set_blocking(self._fd, False)
        with contextlib.suppress(OSError):
            while not self.ended:
                self._take(os.read(self._fd, 1 << 16))
        self._loop.forget(self._fd)
        self.ended = True

    def _on_readable(self) -> None:
        try:
            data = os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._take(data)

    def _take(self, data: bytes) -> None:
        self._unfinished += data
        if b"\n" in data:
            *lines, rest = bytes(self._unfinished).split(b"\n")
            self._unfinished[:] = rest
            for line in lines:
                self._on_line(line)
        if self._unfinished and (not data or len(self._unfinished) > self._longest):
            self._on_line(bytes(self._unfinished))
            self._unfinished.clear()
        if not data:
            self._loop.forget(self._fd)
            self.ended = True
            self._on_end()


def listen(folder: str, name: str, loop: Loop, on_line: Callable[[socket.socket], object]) -> None:
    """On a unix socket in that folder, if it can be made."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            on_line(listener.accept()[0])

    with contextlib.suppress(OSError), _short_path(folder, name) as path:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        listener.bind(path)
        listener.listen(4096)
        loop.watch(listener.fileno(), accept)


def connect(folder: str, name: str) -> socket.socket:
    """To a socket that `listen` has made. It blocks, whatever default timeout a script has set."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)
    with _short_path(folder, name) as path:
        connection.connect(path)
    return connection


@contextlib.contextmanager
def _short_path(folder: str, name: str) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so its folder is named by a descriptor."""
    handle = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{handle}/{name}"
    finally:
        os.close(handle)


def on_fifo_write(path: str, loop: Loop, action: Callable[[], object]) -> None:
    """Make a FIFO, and call `action` when anything is written to it."""
    with contextlib.suppress(OSError):
        os.mkfifo(path, 0o600)
        fifo = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        loop.watch(fifo, lambda: os.read(fifo, 4096) and action())
