"""The event loop, which waits for descriptors, signals and deadlines on one thread, and the
thread that does file I/O for it.
"""

from __future__ import annotations

import heapq
import math
import os
import select
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

READABLE = select.EPOLLIN
WRITABLE = select.EPOLLOUT
HANG_UP = 0  # The mask to watch for a hang-up alone, which epoll always reports.
T = TypeVar("T")


def never() -> bool:
    return False


class Timer:
    def __init__(self, when: float, action: Callable[[], object]) -> None:
        self.when = when
        self.action: Callable[[], object] | None = action

    def __lt__(self, other: Timer) -> bool:
        return self.when < other.when

    def cancel(self) -> None:
        self.action = None


class Loop:
    """Handlers only record what happened. Callers wait for it with `run_until`, so that a
    procedure such as stopping a job reads from top to bottom.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._timers: list[Timer] = []

    def watch(self, fd: int, handler: Callable[[], object], events: int = READABLE) -> None:
        (self._epoll.modify if fd in self._handlers else self._epoll.register)(fd, events)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        timer = Timer(time.monotonic() + seconds, action)
        heapq.heappush(self._timers, timer)
        return timer

    def on_signals(self, signals: Iterable[int], handler: Callable[[int], object]) -> None:
        """Call `handler` from the loop for these signals, also for any that are now blocked."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        wanted = set(signals)
        for signum in wanted:
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, wanted)

        def deliver() -> None:
            arrived = os.read(reader, 4096)
            # Children last: a signal that was sent to them and to us is why they died.
            for signum in arrived.replace(bytes([signal.SIGCHLD]), b""):
                if signum in wanted:  # Python writes the number of every signal that has a handler.
                    handler(signum)
            if signal.SIGCHLD in arrived:
                handler(signal.SIGCHLD)

        self.watch(reader, deliver)

    def run_until(self, done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Handle events until `done()` is true. Returns False if the time ran out first."""
        deadline = time.monotonic() + timeout
        while not done():
            if time.monotonic() >= deadline:
                return False
            self.step(deadline)
        return True

    def step(self, deadline: float = 0) -> None:
        """Handle one batch of events, waiting for it no longer than until `deadline`."""
        while self._timers and not self._timers[0].action:
            heapq.heappop(self._timers)
        if self._timers:
            deadline = min(deadline, self._timers[0].when)
        # A day at most, as epoll counts milliseconds in an int.
        wait = min(max(deadline - time.monotonic(), 0), 86_400)
        ready = [(fd, self._handlers[fd]) for fd, _ in self._epoll.poll(wait)]
        for fd, handler in ready:
            if self._handlers.get(fd) is handler:  # an earlier handler may have closed it
                handler()
        now = time.monotonic()
        while self._timers and self._timers[0].when <= now:
            if action := heapq.heappop(self._timers).action:
                action()


class Disk:
    """A thread that starts with the first write, and touches nothing but files."""

    def __init__(self, loop: Loop) -> None:
        self.pending = 0
        self.moved_at = 0.0  # When a write last ended, or began on an empty queue.
        self._loop = loop
        self._todo: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]]] | None = None
        self._done: deque[Callable[[], object]] = deque()

    def submit(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """`work` must not raise. Works run in order, and `then` gets each result on the loop."""
        if not self.pending:
            self.moved_at = time.monotonic()
        if todo := self._todo or self._start():
            self.pending += 1
            todo.put((work, then))
        else:
            then(work())

    def _start(self) -> SimpleQueue[Any] | None:
        """None if we are out of descriptors or threads, which must not cost the report of that."""
        # The thread holds no lock that a forked child needs.
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        todo: SimpleQueue[Any] = SimpleQueue()
        ends: tuple[int, ...] = ()
        try:
            ends = os.pipe()
            threading.Thread(target=self._work, args=(todo, ends[1]), daemon=True).start()
        except (OSError, RuntimeError):
            for fd in ends:
                os.close(fd)
            return None
        self._loop.watch(ends[0], partial(self._on_done, ends[0]))
        self._todo = todo
        return todo

    def _work(self, todo: SimpleQueue[Any], wakeup: int) -> None:
        while True:
            work, then = todo.get()
            self._done.append(partial(then, work()))
            os.write(wakeup, b".")

    def _on_done(self, wakeup: int) -> None:
        for _ in os.read(wakeup, 4096):
            self.pending, self.moved_at = self.pending - 1, time.monotonic()
            self._done.popleft()()
