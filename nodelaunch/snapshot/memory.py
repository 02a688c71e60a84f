"""The memory files behind a node's slots, and whether the node has room for them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from nodelaunch.control.guests import Slot
from nodelaunch.snapshot.feature import MemoryRival
from nodelaunch.system.memory import read_headroom
from nodelaunch.system.tree import nameless_file

_STANDBYS_GO_WITHIN = 2.0
_PAGE = 1 << 16


def with_margin(size: int) -> int:
    """The skeleton's size varies from step to step."""
    return (size + min(size // 64, 1 << 20)) // _PAGE * _PAGE + _PAGE


class SlotMemory:
    def __init__(self, sysroot: str, standbys: MemoryRival) -> None:
        self._sysroot, self._standbys = sysroot, standbys
        self._fds: dict[Slot, int] = {}
        self.loaded_sizes: dict[int, int] = {}  # By local rank: what its load() would take.
        # The bytes that will be free once the standbys have gone, and by when.
        self._soon_free = 0.0, 0.0
        standbys.leave_room_for(self._promised)

    def fd(self, slot: Slot) -> int:
        if slot not in self._fds:
            self._fds[slot] = nameless_file()
        return self._fds[slot]

    def size(self, slot: Slot) -> int:
        return os.fstat(self._fds[slot]).st_size if slot in self._fds else 0

    def release(self, slot: Slot) -> None:
        if slot in self._fds:
            os.close(self._fds.pop(slot))

    def empty(self, slot: Slot) -> None:
        """For good. Its descriptor stays open, as a rank may know the slot by that number."""
        os.ftruncate(self.fd(slot), 0)

    def growth(self, sizes: Mapping[Slot, int]) -> int:
        return sum(max(size - self.size(slot), 0) for slot, size in sizes.items())

    def reserve(self, sizes: Mapping[Slot, int], beside: int = 0) -> float | None:
        """Grows all of the slots to these sizes, if `beside` more bytes are then still free.
        Otherwise it grows none, and returns the free memory.
        """
        needed = self.growth(sizes) + beside
        if needed and needed > (free := self._make_room(needed)):
            return max(free, 0)
        for slot, size in sizes.items():
            os.ftruncate(self.fd(slot), max(-(-size // _PAGE) * _PAGE, self.size(slot)))
        return None

    def has_room(self, like: Slot, new: Slot) -> bool:
        """For a slot that saves a wait. That is a convenience, so it leaves as much again free."""
        if 2 * (size := self.size(like)) > self._free():
            return False
        os.ftruncate(self.fd(new), size)
        return True

    def _make_room(self, needed: int) -> float:
        """Returns the free memory, with that of the standbys if they have had to go."""
        (soon_free, until), now = self._soon_free, time.monotonic()
        free = max(self._free(), soon_free) if now < until else self._free()
        if needed > free and (freed := self._standbys.make_room()):
            free, until = free + freed, now + _STANDBYS_GO_WITHIN
        self._soon_free = free - needed, until
        return free

    def _free(self) -> float:
        return read_headroom(self._sysroot) - self._promised()

    def _promised(self) -> int:
        """What the slots have been promised and have not touched, and what a load takes."""
        stats = map(os.fstat, self._fds.values())
        untouched = sum(max(stat.st_size - stat.st_blocks * 512, 0) for stat in stats)
        return untouched + sum(self.loaded_sizes.values())
