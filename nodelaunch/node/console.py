"""The launcher's stdout and stderr, shared by many writers whose lines must not mix."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping

from nodelaunch.node.loop import Loop
from nodelaunch.node.outlet import Outlet
from nodelaunch.node.screen import Screen
from nodelaunch.plan.spec import LOG_LEVELS
from nodelaunch.report.secrets import redact

_COLOURS = {"debug": 2, "info": 1, "warning": 33, "error": 31}


class Console:
    def __init__(
        self, loop: Loop, level: str = "info", secrets: Mapping[str, str] = os.environ
    ) -> None:
        self._loop, self._secrets = loop, secrets
        self._level = LOG_LEVELS.index(level)
        self.out = Screen(Outlet(loop, 1), os.isatty(1))
        # After 2>&1 there is one destination, and so there must be one queue.
        same = os.path.samestat(os.fstat(1), os.fstat(2))
        self.err = self.out if same else Screen(Outlet(loop, 2), os.isatty(2))
        self.outlets = {self.out.outlet, self.err.outlet}
        self.screens = (self.out, self.err)
        self._complained: set[int | None] = set()

    def debug(self, text: str) -> None:
        self._say("debug", text)

    def info(self, text: str) -> None:
        self._say("info", text)

    def warning(self, text: str) -> None:
        self._say("warning", f"warning: {text}")

    def error(self, text: str) -> None:
        self._say("error", text)

    def cannot_write(self, path: str, error: OSError) -> None:
        if error.errno not in self._complained:
            self._complained.add(error.errno)
            self.warning(
                f"cannot write {path} ({error.strerror}); the job goes on, and output that no "
                "file takes is shown here"
            )

    def _say(self, level: str, text: str) -> None:
        if LOG_LEVELS.index(level) >= self._level:
            text = redact(text, self._secrets)
            name = self.err.coloured(b"nodelaunch:", _COLOURS[level])
            self.err.write(self, name + f" {text}\n".encode(errors="backslashreplace"))

    def flush(self, patience: float = math.inf, unless: Callable[[], object] = bool) -> None:
        """Deliver the backlog, but give up on a reader that takes nothing for `patience`."""
        while (behind := [outlet for outlet in self.outlets if outlet.backlog]) and not unless():
            deadline = max(outlet.moved_at for outlet in behind) + patience
            if time.monotonic() >= deadline:
                return
            self._loop.step(deadline)
