"""One output stream of one rank: from its pipe to the console and the log files."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Sequence

from nodelaunch.node.console import Console, Screen
from nodelaunch.node.logfile import LogFile
from nodelaunch.node.loop import Loop, Timer
from nodelaunch.node.outlet import BACKLOG

BLOCK = 1 << 16
LONGEST_LINE = 1 << 20  # a longer one is passed on in pieces
TAIL = 1 << 15
IDLE = 0.5  # how long an unfinished line waits for its end
STALLED = 1.0  # a reader that takes nothing for so long no longer holds up a stopping rank


class Stream:
    def __init__(
        self, loop: Loop, console: Console, fd: int, screen: Screen | None, logs: Sequence[LogFile]
    ) -> None:
        self.tail = b""  # the last output, for the report
        self.written_at = 0.0  # on the monotonic clock
        self._loop, self._console, self._fd = loop, console, fd
        self._screen, self._logs = screen, logs
        self._unfinished = bytearray()
        self._idle: Timer | None = None
        self._paused = self._stopping = self._closed = False
        os.set_blocking(fd, False)
        loop.watch(fd, self._on_readable)

    def keep_moving(self) -> None:
        """The rank is being stopped: a stalled reader must not keep it from its checkpoint."""
        self._stopping = True
        self._resume()

    def drain(self) -> None:
        """Take what is in the pipe now. Waits for nothing, as a survivor may hold it open."""
        if not self._closed:
            left = fcntl.fcntl(self._fd, fcntl.F_GETPIPE_SZ)
            while left > 0 and (size := self._read()):
                left -= size

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._show_unfinished()
        self._loop.forget(self._fd)
        os.close(self._fd)

    def _on_readable(self) -> None:
        outlet = self._screen.outlet if self._screen else None
        if outlet and outlet.full and not self._is_dropping():
            self._paused = True
            self._loop.forget(self._fd)
            outlet.waiting.append(self._resume)
            if self._stopping:
                self._loop.after(STALLED, self._resume)
        else:
            self._read()

    def _resume(self) -> None:
        if self._paused and not self._closed:
            self._paused = False
            self._loop.watch(self._fd, self._on_readable)

    def _is_dropping(self) -> bool:
        assert self._screen
        return self._stopping and time.monotonic() - self._screen.outlet.moved_at >= STALLED

    def _read(self) -> int:
        try:
            data = os.read(self._fd, BLOCK)
        except BlockingIOError:
            return 0
        if not data:
            self.close()
            return 0
        self.written_at = time.monotonic()
        self.tail = data[-TAIL:] if len(data) >= TAIL else (self.tail + data)[-TAIL:]
        for log in self._logs:
            log.write(data)
        if self._screen:
            self._show_lines(data)
        return len(data)

    def _show_lines(self, data: bytes) -> None:
        end = data.rfind(b"\n") + 1
        if end:
            self._show(b"".join((self._unfinished, memoryview(data)[:end])))
            self._unfinished.clear()
        self._unfinished += data[end:]
        if len(self._unfinished) > LONGEST_LINE:
            self._show_unfinished()
        elif self._unfinished and not self._idle:
            self._idle = self._loop.after(IDLE, self._on_idle)

    def _on_idle(self) -> None:
        self._idle = None
        if not self._unfinished:
            return
        # While we are not reading, the line's end may well be waiting in the pipe.
        wait = IDLE if self._paused else self.written_at + IDLE - time.monotonic()
        if wait > 0:
            self._idle = self._loop.after(wait, self._on_idle)
        else:
            self._show_unfinished()

    def _show_unfinished(self) -> None:
        if self._unfinished:
            self._show(bytes(self._unfinished))
            self._unfinished.clear()

    def _show(self, data: bytes) -> None:
        assert self._screen
        if self._screen.outlet.backlog > 4 * BACKLOG and self._is_dropping():
            self._console.dropped += len(data)
        else:
            self._screen.write(self, data)
