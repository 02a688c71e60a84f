"""Writing to a descriptor that others share, without ever blocking on it."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import stat
import time
from collections import deque
from collections.abc import Callable

from nodelaunch.node.loop import HANG_UP, WRITABLE, Loop

BACKLOG = 1 << 20  # beyond this, writers should wait
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT)


class Outlet:
    """Queues what the reader has not taken yet, and notices when the reader has gone."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self.gone = False
        self.backlog = 0
        self.moved_at = time.monotonic()  # when the reader last kept up
        self.on_gone: Callable[[], object] = lambda: None
        self.waiting: list[Callable[[], object]] = []  # each is called once there is room
        self._loop = loop
        self._queue: deque[memoryview] = deque()
        self._fd, self._send = _open_nonblocking(fd)
        self._has_reader, self._held, self._given = True, False, fd
        try:
            loop.watch(self._fd, self._lose_reader, HANG_UP)
        except PermissionError:  # a file, or /dev/null
            self._has_reader = False

    @property
    def full(self) -> bool:
        return self.backlog > BACKLOG or self._held

    def write(self, data: bytes) -> None:
        if self.gone or not data:
            return
        self._queue.append(memoryview(data))
        self.backlog += len(data)
        if len(self._queue) == 1:
            self.moved_at = time.monotonic()
            self._pump()
            if self._queue:
                self._loop.watch(self._fd, self._on_writable, WRITABLE)

    def hold(self, on: bool) -> None:
        """A reader further on has stalled, or moves again."""
        self._held = on
        self.release_waiting()

    def close(self) -> None:
        """Give up what is queued, and our own descriptor for a pipe."""
        self.on_gone = lambda: None
        self._lose_reader()
        if self._fd != self._given:
            os.close(self._fd)

    def release_waiting(self) -> None:
        waiting, self.waiting = self.waiting, []
        for resume in waiting:
            resume()

    def _pump(self) -> None:
        while self._queue:
            block = self._queue[0]
            try:
                written = self._send(block)
            except BlockingIOError:
                return
            except OSError as error:
                if self._has_reader and error.errno in _READER_GONE:
                    self._lose_reader()
                    return
                written = len(block)  # a full disk must not end the training
            self.backlog -= written
            self.moved_at = time.monotonic()
            if written == len(block):
                self._queue.popleft()
            else:
                self._queue[0] = block[written:]

    def _on_writable(self) -> None:
        self._pump()
        if not self._queue and not self.gone:
            self._loop.watch(self._fd, self._lose_reader, HANG_UP)
        if self.backlog < BACKLOG // 2:
            self.release_waiting()

    def _lose_reader(self) -> None:
        self.gone = True
        self.backlog = 0
        self._queue.clear()
        self._loop.forget(self._fd)
        self.release_waiting()
        self.on_gone()


def _open_nonblocking(fd: int) -> tuple[int, Callable[[memoryview], int]]:
    """O_NONBLOCK on `fd` itself would also break the shell and all else that shares it."""
    mode = os.fstat(fd).st_mode
    if stat.S_ISSOCK(mode):
        connection = socket.socket(fileno=os.dup(fd))
        return connection.fileno(), lambda block: connection.send(block, socket.MSG_DONTWAIT)
    if not (stat.S_ISFIFO(mode) or os.isatty(fd)):
        return fd, lambda block: os.write(fd, block)
    with contextlib.suppress(OSError):
        own = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        return own, lambda block: os.write(own, block)

    # Another user's pipe cannot be reopened. A writable one takes PIPE_BUF bytes at once.
    poll = select.poll()
    poll.register(fd, select.POLLOUT)

    def send_a_little(block: memoryview) -> int:
        if not poll.poll(0):
            raise BlockingIOError
        return os.write(fd, block[: select.PIPE_BUF])

    return fd, send_a_little
