"""Writing to a descriptor that others share, without ever blocking on it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import socket
import stat
import time
from collections import deque
from collections.abc import Callable

from nodelaunch.system.loop import HANG_UP, WRITABLE, Disk, Loop, never

BACKLOG = 1 << 20  # beyond this, writers should wait
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT)


def open_outlet(loop: Loop, fd: int, on_gone: Callable[[], object]) -> Outlet:
    is_file = stat.S_ISREG(os.fstat(fd).st_mode)
    return FileOutlet(loop, fd) if is_file else PipeOutlet(loop, fd, on_gone)


class Outlet:
    """Queues what the reader has not taken yet."""

    def __init__(self) -> None:
        self.gone = False
        self.backlog = 0
        self.moved_at = time.monotonic()  # when the reader last kept up
        self._queue: deque[memoryview] = deque()
        self._waiting: set[Callable[[], object]] = set()

    @property
    def full(self) -> bool:
        return self.backlog > BACKLOG

    def write(self, data: bytes) -> None:
        if self.gone or not data:
            return
        was_idle = not self.backlog
        self._queue.append(memoryview(data))
        self.backlog += len(data)
        if was_idle:
            self.moved_at = time.monotonic()
            self._pump()

    def await_room(self, resume: Callable[[], object]) -> None:
        self._waiting.add(resume)

    def trim(self, most: int) -> int:
        """Drop the oldest of what is queued, but for a block that may have been begun."""
        before = self.backlog
        while self.backlog > most and len(self._queue) > 1:
            self.backlog -= len(self._queue[1])
            del self._queue[1]
        self._release()
        return before - self.backlog

    def widen(self) -> None:
        """Make room for our last words behind a reader that has stalled, where that can be done."""

    def _pump(self) -> None:
        raise NotImplementedError

    def _taken(self, size: int) -> None:
        self.backlog, self.moved_at = self.backlog - size, time.monotonic()
        if self._waiting and self.backlog < BACKLOG // 2:
            self._release()

    def _release(self) -> None:
        waiting, self._waiting = self._waiting, set()
        for resume in waiting:
            resume()


class FileOutlet(Outlet):
    def __init__(self, loop: Loop, fd: int) -> None:
        super().__init__()
        self._disk, self._fd = Disk(loop), fd

    def _pump(self) -> None:
        if self._queue and not self._disk.pending:
            data = b"".join(self._queue)
            self._queue.clear()
            self._disk.submit(lambda: self._write(data), self._on_written)

    def _write(self, data: bytes) -> int:
        # A full disk must not end the training.
        with contextlib.suppress(OSError), open(self._fd, "wb", closefd=False) as file:
            file.write(data)
        return len(data)

    def _on_written(self, size: int) -> None:
        self._taken(size)
        self._pump()


class PipeOutlet(Outlet):
    """Also for a socket, a terminal or a device. It notices when the reader has gone."""

    def __init__(self, loop: Loop, fd: int, on_gone: Callable[[], object] = never) -> None:
        super().__init__()
        self._loop, self._on_gone, self._given = loop, on_gone, fd
        self._fd, self._send = _open_nonblocking(fd)
        self._has_reader, self._is_blocked = True, False
        try:
            loop.watch(self._fd, self._lose_reader, HANG_UP)
        except PermissionError:  # epoll refuses plain files and /dev/null.
            self._has_reader = False

    def widen(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, BACKLOG)
            self._pump()

    def close(self) -> None:
        """Give up what is queued, and our own descriptor for a pipe."""
        self._give_up()
        if self._fd != self._given:
            os.close(self._fd)

    def _pump(self) -> None:
        while self._queue:
            block = self._queue[0]
            try:
                written = self._send(block)
            except BlockingIOError:
                break
            except OSError as error:
                if self._has_reader and error.errno in _READER_GONE:
                    self._lose_reader()
                    return
                written = len(block)
            if written == len(block):
                self._queue.popleft()
            else:
                self._queue[0] = block[written:]
            self._taken(written)
        if self._is_blocked != bool(self._queue) and not self.gone:
            self._is_blocked = bool(self._queue)
            if self._queue:
                self._loop.watch(self._fd, self._pump, WRITABLE)
            else:
                self._loop.watch(self._fd, self._lose_reader, HANG_UP)

    def _give_up(self) -> None:
        self.gone, self.backlog = True, 0
        self._queue.clear()
        self._loop.forget(self._fd)
        self._release()

    def _lose_reader(self) -> None:
        self._give_up()
        self._on_gone()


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
