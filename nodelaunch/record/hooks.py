"""--on_event: the user's command, with an event on its stdin."""

from __future__ import annotations

import json
import os
import signal
from collections import deque
from collections.abc import Mapping

from nodelaunch.control.lastwords import last_words
from nodelaunch.control.news import JobEvent
from nodelaunch.record.formats import SNAPSHOT_WARNINGS, VERSION, Fields
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.secrets import redact_fields
from nodelaunch.system.processes import Process, descendants
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import spawn
from nodelaunch.system.tree import nameless_file, send_signal
from nodelaunch.wording import describe_exit

_AS_THEY_ARE: tuple[str, ...] = (
    "start",
    "hang_warning",
    "straggler",
    "node_dropped",
    "node_lost",
    "end",
)
_AS_THEY_ARE += SNAPSHOT_WARNINGS
# Seconds that a hook runs before the next may start. That keeps events in order, and a stuck
# command holds nothing back for long.
_HEAD_START = 1.0
_MOST_WAITING = 100


def name_for_hook(event: JobEvent) -> str:
    """Empty for one that is not worth a message."""
    if event.event == "attempt":
        return "restart" if event.attempt else ""
    if event.event == "attempt_end" and event.cause:
        names = {"rank": "failure", "launch": "failure", "hang": "hang"}
        return names.get(event.cause.kind, "")
    return event.event if event.event in _AS_THEY_ARE else ""


class Hooks:
    def __init__(self, spec: Spec, runtime: Runtime, environ: Mapping[str, str]) -> None:
        self._command, self._limit = spec.on_event or "", spec.on_event_timeout
        self._runtime, self._environ = runtime, environ
        self._waiting: deque[Fields] = deque(maxlen=_MOST_WAITING)
        self._running: list[Process] = []
        self._ahead: Process | None = None  # The hook that has its head start just now.
        self._has_warned = False

    def run(self, event: Fields) -> None:
        self._waiting.append(event)
        self._start_next()

    def finish(self) -> None:
        """One time limit for all that are left."""
        loop, signals = self._runtime.loop, self._runtime.signals
        loop.run_until(lambda: not self._waiting, _HEAD_START)
        while self._waiting:
            self._start(self._waiting.popleft())
        loop.run_until(lambda: not self._running or signals.hurry, self._limit + 1)

    def _start_next(self, after: Process | None = None) -> None:
        if self._ahead is after:
            self._ahead = None
            while self._waiting and not self._ahead:
                self._ahead = self._start(self._waiting.popleft())

    def _start(self, event: Fields) -> Process | None:
        runtime, what = self._runtime, f"the --on_event command for {event['event']}"
        line = json.dumps(redact_fields({"version": VERSION, **event}, self._environ)) + "\n"

        def on_exit(code: int, _: object) -> None:
            timer.cancel()
            self._running.remove(process)
            said = last_words(os.pread(output, 1000, max(os.fstat(output).st_size - 1000, 0)))
            os.close(output)
            if code:
                self._warn(f"{what} {describe_exit(code)}: {said.last_line}".rstrip(": "))
            self._start_next(process)

        def on_timeout() -> None:
            self._warn(f"{what} did not end within {self._limit:g} s")
            for each in [process, *descendants(process.pid)]:
                send_signal(each, signal.SIGKILL)

        try:
            with open(nameless_file(), "r+b") as stdin, open(nameless_file(), "rb") as stdout:
                os.pwrite(stdin.fileno(), line.encode(), 0)
                stdio = (stdin.fileno(), stdout.fileno(), stdout.fileno())
                pid = spawn(["/bin/sh", "-c", self._command], self._environ, stdio)
                output = os.dup(stdout.fileno())
        except OSError as error:
            self._warn(f"{what} cannot start: {error.strerror}")
            return None
        self._running.append(process := runtime.tree.adopt(pid, on_exit, is_helper=True))
        timer = runtime.loop.after(self._limit, on_timeout)
        runtime.loop.after(_HEAD_START, lambda: self._start_next(process))
        return process

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._runtime.console.warning(f"{text}; the job is not affected")
