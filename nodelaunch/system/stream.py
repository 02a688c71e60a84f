"""One output stream of one rank: from its pipe to the console and the log files."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Callable, Mapping

from nodelaunch.control.lastwords import without_noise
from nodelaunch.spec.plan import TIME, Route
from nodelaunch.system.logs import LogFile, LogWriter
from nodelaunch.system.loop import Loop, Timer, never
from nodelaunch.system.outlet import BACKLOG
from nodelaunch.system.terminal import CYAN, Screen

BLOCK = 1 << 16
LONGEST_LINE = 1 << 20  # a longer one is passed on in pieces
TAIL = 1 << 15
IDLE = 0.5  # how long an unfinished line waits for its end
ECHO_IDLE = 0.02  # the same for a rank that someone may be typing at
STALLED = 1.0  # for how long a slow reader may hold up a rank that is being stopped


class Stream:
    def __init__(
        self,
        loop: Loop,
        fd: int,
        route: Route,
        screen: Screen,
        writer: LogWriter,
        logs: Mapping[str, LogFile] = {},
        *,
        is_stderr: bool = False,
        is_typed_at: bool = False,
        on_first_output: Callable[[], object] = never,
        on_lines: Callable[[bytes], object] | None = None,
    ) -> None:
        self.tail = b""  # the last output, for the report
        self.written_at = 0.0  # on the monotonic clock
        self.dropped = 0  # bytes that a stalled reader missed
        self._loop, self._fd, self._route, self._screen = loop, fd, route, screen
        self._writer, self._logs = writer, [logs[path] for path in route.files]
        self._matches = logs[route.matches_file] if route.matches_file else None
        self._prefix = os.fsencode(route.prefix)
        self._unfinished = bytearray()
        self._spilled = b""  # an unfinished line that no file has taken
        self._writes = 0  # How many writes to log files have not finished.
        self._idle = ECHO_IDLE if is_typed_at else IDLE
        self._timer: Timer | None = None
        self._on_first_output, self._on_lines = on_first_output, on_lines
        self._resumed_at = self._read_at = 0.0
        self._is_stderr, self._noisy_line = is_stderr, b""
        self._stopping_since = math.inf
        self._paused = self._closed = self._spilling = self._has_begun = False
        os.set_blocking(fd, False)
        loop.watch(fd, self._on_readable)
        # Take what a standby has printed, which must not count as the rank's progress.
        self.drain()
        self._has_begun = True

    @property
    def held_at(self) -> float:
        """When a slow reader last kept the rank from writing."""
        return time.monotonic() if self._paused else self._resumed_at

    def keep_moving(self) -> None:
        """The rank is being stopped: a slow reader must not keep it from its checkpoint."""
        self._stopping_since = time.monotonic()
        self._resume()

    def drain(self) -> None:
        """Take what is in the pipe now. Waits for nothing, as a survivor may hold it open."""
        if self._closed:
            return
        left = 2 * BLOCK  # more than a pty holds
        with contextlib.suppress(OSError):
            left = fcntl.fcntl(self._fd, fcntl.F_GETPIPE_SZ)
        while left > 0 and (size := self._read()):
            left -= size

    def close(self) -> None:
        if self._closed:
            return
        self._closed, self._paused = True, False
        self._pass_on_unfinished()
        self._leave_screen()
        self._loop.forget(self._fd)
        os.close(self._fd)

    def _on_readable(self) -> None:
        outlet = self._screen.outlet
        awaits_reader = outlet.full and (self._route.console or self._spilling)
        awaits_disk = self._logs and self._writer.is_behind
        if self._is_dropping() or not (awaits_reader or awaits_disk):
            self._read()
            return
        self._paused = True
        self._loop.forget(self._fd)
        if awaits_reader:
            outlet.await_room(self._resume)
        if not awaits_reader or self._stopping_since < math.inf:
            self._loop.after(STALLED if awaits_reader else 0.01, self._resume)

    def _resume(self) -> None:
        if self._paused:
            self._paused, self._resumed_at = False, time.monotonic()
            self._loop.watch(self._fd, self._on_readable)

    def _is_dropping(self) -> bool:
        return time.monotonic() - self._stopping_since >= STALLED

    def _read(self) -> int:
        try:
            data = os.read(self._fd, BLOCK)
        except BlockingIOError:
            return 0
        except OSError:  # A pty's end shows as EIO.
            data = b""
        if not data:
            self.close()
            return 0
        self._read_at = time.monotonic()
        if said := self._without_noise(data) if self._is_stderr else data:
            if self._has_begun and not self.written_at:
                self._on_first_output()
            self.written_at = self._read_at if self._has_begun else 0
            self.tail = said[-TAIL:] if len(said) >= TAIL else (self.tail + said)[-TAIL:]
        if self._logs:
            self._writes += 1
            self._writer.write(self._logs, data, self._spill)
        if self._route.console or self._matches or self._on_lines:
            self._cut_into_lines(data)
        return len(data)

    def _spill(self, unwritten: bytes) -> None:
        """What no file could take goes to the console, where it may yet be kept."""
        self._writes -= 1
        self._spilling = bool(unwritten) and not self._route.console
        data = self._spilled + (unwritten if self._spilling else b"")
        may_grow = self._spilling and len(data) <= LONGEST_LINE
        end = data.rfind(b"\n") + 1 if may_grow else len(data)
        self._spilled = data[end:]
        if end:
            self._show(data[:end])
        self._leave_screen()

    def _leave_screen(self) -> None:
        """Not before the disk has answered, which may be after the pipe's end."""
        if self._closed and not self._writes:
            if self._spilled:
                self._show(self._spilled)
            self._screen.leave(self)

    def _without_noise(self, data: bytes) -> bytes:
        """Torch's repeated warnings are relayed, but are no progress and none of the last words."""
        if self._noisy_line:  # The line was cut between two reads.
            data = self._noisy_line + data
        said = without_noise(data)
        last_line = data[data.rfind(b"\n") + 1 :][:BLOCK]
        self._noisy_line = last_line if said is not data and not without_noise(last_line) else b""
        return said

    def _cut_into_lines(self, data: bytes) -> None:
        end = data.rfind(b"\n") + 1
        if data.find(b"\r", end, len(data) - 1) >= 0:  # a progress bar: show it now
            end = len(data)
        if end:
            self._pass_on(b"".join((self._unfinished, memoryview(data)[:end])))
            self._unfinished.clear()
        self._unfinished += data[end:]
        if len(self._unfinished) > LONGEST_LINE:
            self._pass_on_unfinished()
        elif self._unfinished and not self._timer:
            self._timer = self._loop.after(self._idle, self._on_idle)

    def _on_idle(self) -> None:
        self._timer = None
        if not self._unfinished:
            return
        # While we were not reading, the line's end may well have been waiting in the pipe.
        wait = max(self._read_at, self.held_at) + self._idle - time.monotonic()
        if wait > 0:
            self._timer = self._loop.after(wait, self._on_idle)
        else:
            self._pass_on_unfinished()

    def _pass_on_unfinished(self) -> None:
        if self._unfinished:
            self._pass_on(bytes(self._unfinished))
            self._unfinished.clear()

    def _pass_on(self, data: bytes) -> None:
        if self._on_lines:
            self._on_lines(data)
        if self._matches:
            needles = [os.fsencode(needle) for needle in self._route.needles]
            found = [ln for ln in data.splitlines() if any(needle in ln for needle in needles)]
            if lines := b"".join(self._timed_prefix() + line + b"\n" for line in found):
                self._writer.write([self._matches], lines)
        if self._route.console:
            self._show(data)

    def _show(self, data: bytes) -> None:
        if self._screen.outlet.backlog > 4 * BACKLOG and self._is_dropping():
            self.dropped += len(data)
        else:
            self._screen.write(self, data, self._screen.coloured(self._timed_prefix(), CYAN))

    def _timed_prefix(self) -> bytes:
        if TIME not in self._route.prefix:
            return self._prefix
        return self._prefix.replace(TIME.encode(), time.strftime("%Y-%m-%d %H:%M:%S").encode())
