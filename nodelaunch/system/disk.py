"""File writes, off the loop. A file system that has frozen blocks its writer beyond any signal."""

from __future__ import annotations

import _thread
import os
import time
import warnings
from _queue import SimpleQueue  # the module queue would import threading, and slow every start
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from nodelaunch.system.loop import Loop

T = TypeVar("T")


class Disk:
    """A thread that starts with the first write, and touches nothing but files."""

    def __init__(self, loop: Loop) -> None:
        self.pending = 0
        self.moved_at = 0.0  # when a write last ended, or began after a rest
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
            _thread.start_new_thread(self._work, (todo, ends[1]))
        except (OSError, RuntimeError):
            for fd in ends:
                os.close(fd)
            return None
        self._loop.watch(ends[0], partial(self._on_done, ends[0]))
        self._todo = todo
        return todo

    def _work(self, todo: SimpleQueue[Any], bell: int) -> None:
        while True:
            work, then = todo.get()
            self._done.append(partial(then, work()))
            os.write(bell, b".")

    def _on_done(self, bell: int) -> None:
        for _ in os.read(bell, 4096):
            self.pending, self.moved_at = self.pending - 1, time.monotonic()
            self._done.popleft()()
