"""The user's terminal, for the one rank that may read it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import termios
from collections.abc import Iterator


def open_pty() -> tuple[int, int]:
    """Like os.pipe(), but the writer sees a terminal of the same size as ours."""
    try:
        reader, writer = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST  # the real terminal will do that
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    with contextlib.suppress(OSError):
        fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)))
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
