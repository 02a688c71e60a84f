"""A terminal or another destination that many writers share, and the terminals that stand for it
in the ranks.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios
from collections.abc import Iterator, Sequence

from nodelaunch.spec.variables import JOB_LOG
from nodelaunch.system.outlet import Outlet

BOLD, FAINT, RED, YELLOW, CYAN = 1, 2, 31, 33, 36
_ERASE_LINE = b"\r\x1b[K"
_LONGEST_BAR = 4096


class Screen:
    def __init__(self, outlet: Outlet, is_terminal: bool = False) -> None:
        self.outlet = outlet
        # Slurm merges the nodes' output by lines, and cuts a long one anywhere, even within a
        # character. So in a submitted job's log, each state of a progress bar is a line.
        self._ends_bars = JOB_LOG in os.environ and not is_terminal
        self.is_terminal = is_terminal
        self._colours = is_terminal and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
        self._open_by: object = None  # The writer that has left a line unfinished.
        self._bar = b""  # that line, if it is a progress bar on a terminal
        self._bar_prefix = b""
        # By writer: an unfinished line that another writer has interrupted.
        self._cut_off: dict[object, bytes] = {}

    def coloured(self, text: bytes, code: int) -> bytes:
        return b"\x1b[%dm%s\x1b[0m" % (code, text) if self._colours and text else text

    def write(self, writer: object, data: bytes, prefix: bytes = b"") -> None:
        """Write whole lines, or the start of one. A line that another writer has left open is
        ended first. If it is a progress bar, it is erased, and drawn again below.
        """
        if self._ends_bars and not (data := _with_bar_ended(data)):
            return
        owner, bar, bar_prefix = self._open_by, self._bar, self._bar_prefix
        head = b""
        if owner is not writer:
            if writer in self._cut_off and not (data := self._continue(writer, data)):
                return
            if owner is not None:
                self._cut_off[owner] = bar
                head = _ERASE_LINE if bar else b"\n"
            if not _redraws(data):
                head += prefix
            self._bar = b""

        finished = data.endswith(b"\n")
        self._open_by = None if finished else writer
        if self.is_terminal:
            line = (self._bar + data).rpartition(b"\n")[2]
            self._bar = line[line.rfind(b"\r") :] if b"\r" in line[-_LONGEST_BAR:] else b""
            self._bar_prefix = prefix
        self.outlet.write(head + _prefixed(data, prefix) if prefix or head else data)
        if bar and finished and owner is not writer:
            self.write(owner, bar, bar_prefix)

    def leave(self, writer: object) -> None:
        """The writer is done. What it has left on the screen stays there."""
        self._cut_off.pop(writer, None)
        if self._open_by is writer:
            self._open_by, self._bar = object(), b""

    def _continue(self, writer: object, data: bytes) -> bytes:
        bar = self._cut_off.pop(writer)
        if bar:
            return data if _redraws(data) else bar + data
        return data.removeprefix(b"\n")  # The interruption has already ended the line.


def _with_bar_ended(data: bytes) -> bytes:
    lines, end, unfinished = data.rpartition(b"\n")
    if b"\r" not in unfinished:
        return data
    states = [state + b"\n" for state in unfinished.split(b"\r") if state.strip()]
    return b"".join([lines, end, *states])


def _redraws(data: bytes) -> bool:
    return data.startswith(b"\r") and not data.startswith(b"\r\n")


def _prefixed(data: bytes, prefix: bytes) -> bytes:
    if not prefix:
        return data
    if b"\r" in data:
        data = b"\r\n".join(part.replace(b"\r", b"\r" + prefix) for part in data.split(b"\r\n"))
    marked = data.replace(b"\n", b"\n" + prefix)
    return marked[: -len(prefix)] if data.endswith(b"\n") else marked


def size_of(fd: int) -> tuple[int, int] | None:
    """A terminal's columns and lines; None for anything else."""
    try:
        columns, lines = os.get_terminal_size(fd)
    except OSError:
        return None
    return columns or 80, lines or 24  # tqdm draws nothing on a terminal with no size


def open_pty(size: Sequence[int] | None) -> tuple[int, int]:
    """Like os.pipe(), but the writer sees a terminal of that size."""
    try:
        reader, writer = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST  # The user's real terminal translates line ends.
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    if size:
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
    return reader, writer


@contextlib.contextmanager
def modes_restored() -> Iterator[None]:
    """A rank that is killed at a debugger's prompt leaves the terminal without echo."""

    def in_foreground() -> bool:
        return os.tcgetpgrp(0) == os.getpgrp()

    saved = None
    with contextlib.suppress(OSError, termios.error):
        # With a pager after us in the pipeline, the modes are its business.
        saved = termios.tcgetattr(0) if in_foreground() and os.isatty(1) else None
    try:
        yield
    finally:
        with contextlib.suppress(OSError, termios.error):
            if saved and in_foreground() and termios.tcgetattr(0) != saved:
                termios.tcsetattr(0, termios.TCSANOW, saved)
