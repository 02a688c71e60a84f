"""How a standby gives way to the ranks, in ways that an ordinary user can take back.

Niceness and SCHED_IDLE cannot be taken back. SCHED_BATCH can, but it only keeps a process from
preempting others. So a standby that finds the CPU contended also pauses.
"""

from __future__ import annotations

import os
import time

from .process import read, threads

_OOM_SCORE = "/proc/self/oom_score_adj"
_SLICE = 0.05  # Seconds of CPU time between two checks for contention.
_CONTENDED = 1.3  # Cores count as contended if a slice takes this many times as long.
_PERIOD = 0.3


class Yielding:
    def __init__(self) -> None:
        self._score = read(_OOM_SCORE)
        self._is_batch = os.sched_getscheduler(0) == os.SCHED_OTHER
        _set_score("1000")
        if self._is_batch:
            _switch_threads(os.SCHED_OTHER, os.SCHED_BATCH)
        self.begin_slice()

    def begin_slice(self) -> None:
        self._wall, self._cpu, self._preempted = time.monotonic(), time.thread_time(), _preempted()

    def pause_due(self) -> float | None:
        """None until the slice is over."""
        used = time.thread_time() - self._cpu
        if used < _SLICE:
            return None
        # A slow file system also stretches a slice, but preempts nobody.
        is_slow = time.monotonic() - self._wall > _CONTENDED * used
        if not is_slow or _preempted() == self._preempted:
            return 0
        # Until a moment that all standbys agree on. Ranks wait for each other at every step, so
        # disturbing them all at once costs no more than disturbing one.
        return used + -(time.monotonic() + used) % _PERIOD

    def end(self) -> None:
        _set_score(self._score)
        while self._is_batch and _switch_threads(os.SCHED_BATCH, os.SCHED_OTHER):
            pass  # a thread may have started another meanwhile


def _preempted() -> str:
    return read("/proc/thread-self/status").partition("nonvoluntary_ctxt_switches:")[2]


def _set_score(score: str) -> None:
    try:
        with open(_OOM_SCORE, "w") as file:
            file.write(score)
    except OSError:  # a sandbox may forbid it
        pass


def _switch_threads(old: int, new: int) -> bool:
    switched = False
    for thread in threads():
        try:
            if os.sched_getscheduler(thread) == old:
                os.sched_setscheduler(thread, new, os.sched_param(0))
                switched = os.sched_getscheduler(thread) == new
        except OSError:  # it has ended, or a sandbox forbids it
            pass
    return switched
