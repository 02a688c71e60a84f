"""Finds a moment at which torch's Flight Recorder is safe to read.

A dump walks the recorder's table of groups without its lock, and crashes if it meets the entry
that a group's first collective is just adding. That collective takes the GIL for a traceback a few
microseconds before it adds the entry. So while we keep the GIL, a thread is clear of the table
once it has gone to sleep, or has run for far longer than that.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import gc
import os
import sys
import time
from types import FrameType

_libc = ctypes.PyDLL(None)  # unlike os and time, it keeps the GIL during a call
_CLEAR_AFTER = 0.0005  # seconds of a thread's CPU time
_GIL_KEPT = 0.0025  # Half of the interval after which Python hands the GIL to a waiting thread.


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if the garbage collector runs inside this call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def wait_until_clear() -> bool:
    """Whether every other thread is clear of the table. That holds until the GIL is released."""
    deadline, pause = time.monotonic() + _GIL_KEPT, 20
    with contextlib.suppress(OSError):  # a thread has ended
        others = current_frames().keys() - {_thread.get_ident()}
        # Taken at once, before any of the threads can end.
        clocks = list(map(time.pthread_getcpuclockid, others))
        busy = {clock: time.clock_gettime(clock) for clock in clocks if _is_running(clock)}
        while busy and time.monotonic() + pause / 1e6 < deadline:
            _libc.usleep(pause)
            pause *= 5
            busy = {
                clock: began
                for clock, began in busy.items()
                if time.clock_gettime(clock) - began < _CLEAR_AFTER and _is_running(clock)
            }
        return not busy and time.monotonic() < deadline
    return False


def _is_running(clock: int) -> bool:
    """Or waiting for a core. Linux makes the id of a thread's clock from that of the thread."""
    fd = _libc.open(b"/proc/self/task/%d/stat" % ~(clock >> 3), os.O_RDONLY | os.O_CLOEXEC)
    if fd < 0:
        return False
    stat = ctypes.create_string_buffer(64)
    _libc.read(fd, stat, len(stat))
    _libc.close(fd)
    return stat.raw.rpartition(b") ")[2].startswith(b"R")
