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


class SharedFlags:
    def __init__(self, fd: int) -> None:
        self._numbers = memoryview(mmap.mmap(fd, os.fstat(fd).st_size)).cast("q")

    @staticmethod
    def size_for(ranks: int) -> int:
        return 8 * (1 + 2 * ranks)

    def clear(self) -> None:
        for index in range(len(self._numbers)):
            self._numbers[index] = 0

    @property
    def wants_extra_save(self) -> bool:
        return bool(self._numbers[0])

    @wants_extra_save.setter
    def wants_extra_save(self, value: bool) -> None:
        self._numbers[0] = value

    def step(self, local_rank: int) -> int:
        """Of the rank's last call of `State.save`; -1 before the first."""
        return self._numbers[1 + 2 * local_rank] - 1

    def set_step(self, local_rank: int, step: int) -> None:
        self._numbers[1 + 2 * local_rank] = step + 1

    def sigterm(self, local_rank: int) -> int:
        return self._numbers[2 + 2 * local_rank]

    def set_sigterm(self, local_rank: int, value: Sigterm) -> None:
        self._numbers[2 + 2 * local_rank] = value
