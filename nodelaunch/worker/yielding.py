"""How a standby gives way to the ranks, in ways that an ordinary user can take back.

Niceness and SCHED_IDLE cannot be taken back. SCHED_BATCH can, but it only keeps a process from
preempting others. It does not pause on busy cores: its imports would take the same CPU time from
the ranks in the end, and a failure meanwhile would find it cold.
"""

from __future__ import annotations

import os

from .process import read, threads

_OOM_SCORE = "/proc/self/oom_score_adj"


class Yielding:
    def __init__(self) -> None:
        self._score = read(_OOM_SCORE)
        self._is_batch = os.sched_getscheduler(0) == os.SCHED_OTHER
        _set_score("1000")
        if self._is_batch:
            _switch_threads(os.SCHED_OTHER, os.SCHED_BATCH)

    def end(self) -> None:
        _set_score(self._score)
        while self._is_batch and _switch_threads(os.SCHED_BATCH, os.SCHED_OTHER):
            pass  # a thread may have started another meanwhile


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
