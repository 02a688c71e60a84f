"""The launcher's stdout and stderr, shared by many writers whose lines must not mix."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.node.loop import Loop, never
from nodelaunch.node.orders import Orders
from nodelaunch.node.output.outlet import Outlet
from nodelaunch.node.output.screen import BOLD, FAINT, RED, YELLOW, Screen
from nodelaunch.node.output.terminal import size_of
from nodelaunch.plan.spec import LOG_LEVELS
from nodelaunch.report.secrets import redact

PATIENCE = 2.0  # after a failure, how long a reader may take nothing before we leave
_COLOURS = {"debug": FAINT, "info": BOLD, "warning": YELLOW, "error": RED}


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
        self.stderr_size: Sequence[int] | None = size_of(2)  # under `run`, that of the driver's
        self.outlets = {self.out.outlet, self.err.outlet}
        self.divert: Callable[[str, str], object] | None = None  # takes our own words instead
        self._complained: set[int | None] = set()

    @property
    def screens(self) -> tuple[Screen, Screen]:
        return self.out, self.err

    def debug(self, text: str) -> None:
        self.say("debug", text)

    def info(self, text: str) -> None:
        self.say("info", text)

    def warning(self, text: str) -> None:
        self.say("warning", f"warning: {text}")

    def error(self, text: str) -> None:
        self.say("error", text)

    def cannot_write(self, path: str, error: OSError) -> None:
        if error.errno not in self._complained:
            self._complained.add(error.errno)
            self.warning(
                f"cannot write {path} ({error.strerror}); the job goes on, and output that no "
                "file takes is shown here"
            )

    def dropped(self, size: int) -> None:
        if size:
            self.warning(f"{size:,} bytes of output were dropped: its reader had stalled")

    def say(self, level: str, text: str) -> None:
        if LOG_LEVELS.index(level) < self._level:
            return
        text = redact(text, self._secrets)
        if self.divert:
            self.divert(level, text)
        else:
            name = self.err.coloured(b"nodelaunch:", _COLOURS[level])
            self.err.write(self, name + f" {text}\n".encode(errors="backslashreplace"))

    def finish(self, succeeded: bool, orders: Orders) -> None:
        """Deliver the backlog: after a success however long it takes, after a failure while the
        reader moves, and after a stop signal for a moment only.
        """
        self.flush(math.inf if succeeded else PATIENCE, unless=lambda: orders.stop)
        if orders.stop:
            self.catch_up(orders)
        if self.out.outlet.backlog and not self.err.outlet.backlog:
            self.warning(
                f"the reader of stdout has missed its last {self.out.outlet.backlog:,} bytes"
            )

    def catch_up(self, orders: Orders) -> None:
        """Give the reader a moment, so that what is said next comes after the ranks' output."""
        self._loop.run_until(
            lambda: orders.hurry or not any(o.backlog for o in self.outlets), PATIENCE
        )

    def flush(self, patience: float, unless: Callable[[], object] = never) -> None:
        """Deliver the backlog, but give up on a reader that takes nothing for `patience`."""
        while (behind := [outlet for outlet in self.outlets if outlet.backlog]) and not unless():
            deadline = max(outlet.moved_at for outlet in behind) + patience
            if time.monotonic() >= deadline:
                return
            self._loop.step(deadline)
