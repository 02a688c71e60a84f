"""A page of memory that an agent shares with its ranks. Through it, a call of `State.save` that
saves nothing costs no system call.
"""

from __future__ import annotations

import enum
import mmap
import os


class Sigterm(enum.IntEnum):
    """What a rank does with SIGTERM. See signals.py."""

    NOT_OURS = 0
    DEFERRED = 1
    RECEIVED = 2


_OF_THE_NODE, _OF_A_RANK = 2, 3  # How many numbers each has.
_STEP, _SIGTERM, _BUSY_UNTIL = range(_OF_A_RANK)


class SharedFlags:
    def __init__(self, fd: int) -> None:
        self._numbers = memoryview(mmap.mmap(fd, os.fstat(fd).st_size)).cast("q")

    @staticmethod
    def size_for(ranks: int) -> int:
        return 8 * _index(ranks, 0)

    def clear(self) -> None:
        for index in range(len(self._numbers)):
            self._numbers[index] = 0

    @property
    def wants_extra_save(self) -> bool:
        return bool(self._numbers[0])

    @wants_extra_save.setter
    def wants_extra_save(self, value: bool) -> None:
        self._numbers[0] = value

    def end_saving(self) -> None:
        """The ranks are about to be stopped, and any last save is over."""
        self._numbers[1] = True

    def step(self, local_rank: int) -> int:
        """Of the rank's last call of `State.save`; -1 before the first."""
        return self._numbers[_index(local_rank, _STEP)] - 1

    def set_step(self, local_rank: int, step: int) -> None:
        self._numbers[_index(local_rank, _STEP)] = step + 1

    def sigterm(self, local_rank: int) -> int:
        return self._numbers[_index(local_rank, _SIGTERM)]

    def set_sigterm(self, local_rank: int, value: Sigterm) -> None:
        self._numbers[_index(local_rank, _SIGTERM)] = value

    def defer_sigterm(self, local_rank: int) -> bool:
        """For a handler that stays. Returns True if the agent will send another after a save."""
        is_first = not self._numbers[1] and self.sigterm(local_rank) != Sigterm.RECEIVED
        if is_first:
            self.set_sigterm(local_rank, Sigterm.RECEIVED)
        return is_first

    def busy_until(self, local_rank: int) -> float:
        """On the monotonic clock: the rank's last progress between steps, as in an evaluation."""
        return self._numbers[_index(local_rank, _BUSY_UNTIL)] / 1e9

    def set_busy_until(self, local_rank: int, when: float) -> None:
        self._numbers[_index(local_rank, _BUSY_UNTIL)] = int(when * 1e9)


def _index(local_rank: int, field: int) -> int:
    return _OF_THE_NODE + _OF_A_RANK * local_rank + field
