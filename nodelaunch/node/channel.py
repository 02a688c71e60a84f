"""JSON messages, one a line, to and from another process."""

from __future__ import annotations

import contextlib
import json
import os
import select
from collections.abc import Callable
from typing import Any

from nodelaunch.node.loop import Loop

Message = dict[str, Any]


def encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Inbox:
    """Messages for a process that has no loop, and may block."""

    def __init__(self, fd: int) -> None:
        self.fd, self.unread = fd, b""

    def receive(self, patience: float | None) -> Message | None:
        """None after a silence of `patience` seconds. Raises EOFError if the sender has gone."""
        while b"\n" not in self.unread:
            if not select.select([self.fd], [], [], patience)[0]:
                return None
            if not (data := os.read(self.fd, 1 << 16)):
                raise EOFError
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        message: Message = json.loads(line)
        return message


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
        self.resume()
        if unread:  # what an earlier reader took from `fd` and did not use
            self._take(unread)

    def drain(self) -> None:
        """Take what is there now, and then nothing more."""
        os.set_blocking(self._fd, False)
        with contextlib.suppress(OSError):
            while not self.ended:
                self._take(os.read(self._fd, 1 << 16))
        self.pause()
        self.ended = True

    def pause(self) -> None:
        self._loop.forget(self._fd)

    def resume(self) -> None:
        if not self.ended:
            self._loop.watch(self._fd, self._on_readable)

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
            self.pause()
            self.ended = True
            self._on_end()
