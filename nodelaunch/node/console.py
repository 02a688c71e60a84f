"""The launcher's stdout and stderr, shared by many writers whose lines must not mix."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from nodelaunch.node.loop import Loop
from nodelaunch.node.outlet import Outlet
from nodelaunch.plan.spec import LOG_LEVELS


class Screen:
    """One destination. It remembers who left a line unfinished."""

    def __init__(self, outlet: Outlet, is_terminal: bool) -> None:
        self.outlet = outlet
        self.is_terminal = is_terminal
        self._open_by: object = None

    def write(self, writer: object, data: bytes) -> None:
        if self._open_by is not None and self._open_by is not writer:
            data = b"\n" + data
        self._open_by = None if data.endswith(b"\n") else writer
        self.outlet.write(data)


class Console:
    def __init__(self, loop: Loop, level: str = "info") -> None:
        self._loop = loop
        self._level = LOG_LEVELS.index(level)
        self.out = Screen(Outlet(loop, 1), os.isatty(1))
        # After 2>&1 there is one destination, and so there must be one queue.
        same = os.path.samestat(os.fstat(1), os.fstat(2))
        self.err = self.out if same else Screen(Outlet(loop, 2), os.isatty(2))
        self.outlets = {self.out.outlet, self.err.outlet}
        self.dropped = 0  # bytes that a stalled reader missed

    def debug(self, text: str) -> None:
        self._say("debug", text)

    def info(self, text: str) -> None:
        self._say("info", text)

    def warning(self, text: str) -> None:
        self._say("warning", f"warning: {text}")

    def error(self, text: str) -> None:
        self._say("error", text)

    def _say(self, level: str, text: str) -> None:
        if LOG_LEVELS.index(level) >= self._level:
            self.err.write(self, f"nodelaunch: {text}\n".encode(errors="backslashreplace"))

    def flush(self, patience: float = math.inf, unless: Callable[[], object] = bool) -> None:
        """Deliver the backlog, but give up on a reader that takes nothing for `patience`."""
        while (behind := [outlet for outlet in self.outlets if outlet.backlog]) and not unless():
            deadline = max(outlet.moved_at for outlet in behind) + patience
            if time.monotonic() >= deadline:
                return
            self._loop.step(deadline)
