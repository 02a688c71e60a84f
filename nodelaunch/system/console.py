"""The launcher's stdout and stderr, shared by many writers whose lines must not mix."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.control.commands import Notice
from nodelaunch.spec.flags import LOG_LEVELS
from nodelaunch.spec.secrets import redact
from nodelaunch.system.loop import Loop, never
from nodelaunch.system.outlet import BACKLOG, Outlet, open_outlet
from nodelaunch.system.signals import Signals
from nodelaunch.system.terminal import BOLD, FAINT, RED, YELLOW, Screen, size_of

PATIENCE = 2.0  # after a failure, how long a reader may take nothing before we leave
_COLOURS = {"debug": FAINT, "info": BOLD, "warning": YELLOW, "error": RED}


def open_screens(loop: Loop, on_gone: Callable[[], object] = never) -> tuple[Screen, Screen]:
    out = Screen(open_outlet(loop, 1, on_gone), os.isatty(1))
    # After 2>&1 there is one destination, and so there must be one queue.
    is_same = os.path.samestat(os.fstat(1), os.fstat(2))
    return out, out if is_same else Screen(open_outlet(loop, 2, on_gone), os.isatty(2))


class Console:
    def __init__(
        self,
        loop: Loop,
        screens: tuple[Screen, Screen],
        level: str = "info",
        secrets: Mapping[str, str] = os.environ,
    ) -> None:
        self._loop, self._secrets = loop, secrets
        self._level = LOG_LEVELS.index(level)
        self.out, self.err = screens
        self._last_words = b""  # Our latest errors, unless we have printed something since.

    @property
    def screens(self) -> tuple[Screen, Screen]:
        return self.out, self.err

    @property
    def stderr_size(self) -> Sequence[int] | None:
        """Where it is a terminal."""
        return size_of(2)

    def divert(self, path: str) -> None:
        """Append to this file from now on, as the reader has gone with its host."""
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self.out = self.err = Screen(open_outlet(self._loop, fd, never))

    def debug(self, text: str) -> None:
        self.say("debug", text)

    def info(self, text: str) -> None:
        self.say("info", text)

    def warning(self, text: str) -> None:
        self.say("warning", f"warning: {text}")

    def error(self, text: str) -> None:
        self.say("error", text)

    def dropped(self, size: int) -> None:
        if size:
            self.warning(f"{size:,} bytes of output were dropped: its reader had stalled")

    def say(self, level: str, text: str) -> None:
        if LOG_LEVELS.index(level) >= self._level:
            self._show(level, redact(text, self._secrets))

    def tell(self, notice: Notice) -> None:
        if notice.level == "warning":
            self.warning(notice.text)
        else:
            self.say(notice.level, notice.text)

    def trim(self) -> None:
        """Before a restart. Each stop adds to the backlog of a reader that has stalled."""
        self.dropped(sum(outlet.trim(4 * BACKLOG) for outlet in self._outlets()))

    def finish(self, succeeded: bool, signals: Signals) -> None:
        """Deliver the backlog: after a success however long it takes, after a failure while the
        reader moves, and after a stop signal for a moment only. Our last words then go first.
        """
        self.flush(math.inf if succeeded else PATIENCE, unless=lambda: signals.stop)
        if signals.stop:
            self.catch_up(signals)
        last_words, outlet = self._last_words, self.err.outlet
        if missed := self.out is not self.err and self.out.outlet.backlog:
            self.warning(f"the reader of stdout has missed its last {missed:,} bytes")
        if outlet.backlog > len(last_words) + 200:
            dropped = outlet.trim(0)
            outlet.write(b"\n")
            self.dropped(dropped)
            outlet.write(last_words)
        outlet.widen()
        self._loop.run_until(
            lambda: not outlet.backlog, outlet.moved_at + PATIENCE - time.monotonic()
        )

    def catch_up(self, signals: Signals) -> None:
        """Give the reader a moment, so that what is said next comes after the ranks' output."""
        self._loop.run_until(
            lambda: signals.hurry or not any(o.backlog for o in self._outlets()), PATIENCE
        )

    def flush(self, patience: float, unless: Callable[[], object] = never) -> None:
        """Deliver the backlog, but give up on a reader that takes nothing for `patience`."""
        while (behind := [outlet for outlet in self._outlets() if outlet.backlog]) and not unless():
            deadline = max(outlet.moved_at for outlet in behind) + patience
            if time.monotonic() >= deadline:
                return
            self._loop.step(deadline)

    def _outlets(self) -> set[Outlet]:
        return {self.out.outlet, self.err.outlet}

    def _show(self, level: str, text: str) -> None:
        name = self.err.coloured(b"nodelaunch:", _COLOURS[level])
        line = name + f" {text}\n".encode(errors="backslashreplace")
        self._last_words = self._last_words + line if level == "error" else b""
        self.err.write(self, line)
