"""The user's terminal, and those that stand for it in the ranks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios
from collections.abc import Iterator, Sequence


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
    modes[1] &= ~termios.OPOST  # the real terminal will do that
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
