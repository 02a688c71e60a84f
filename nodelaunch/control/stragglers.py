"""Finds the ranks that the others keep waiting for."""

from collections.abc import Iterable
from typing import NamedTuple

from nodelaunch.protocol.events import Examined
from nodelaunch.protocol.evidence import Progress

_RATIO = 1.5
_MARGIN = 0.2  # of the time. A share is sampled, and good to about 0.04
_HOLD = 10.0  # by when most of the samples are new ones
_LAG = 8.0  # of a share behind a change
_CLUES_WAIT = 5.0
_PROBATION = 15.0  # by when none of the samples that named it is left


class Straggler(NamedTuple):
    ranks: tuple[int, ...]  # the slowest first
    work: float  # its share of the time outside collectives
    usual: float  # the same for the median rank
    since: float
    found_at: float
    clues: tuple[str, ...] | None = None  # None until its node has looked

    def is_ripe(self, now: float) -> bool:
        return self.clues is not None or now >= self.found_at + _CLUES_WAIT


class StragglerPolicy:
    """Of one attempt. Each rank is measured on its own clock: the one that spends the least time
    in collectives is the one that arrives last.
    """

    def __init__(self) -> None:
        self.found: Straggler | None = None  # and not yet told
        self._slow_since: dict[int, float] = {}
        self._told: set[int] = set()
        self._probation: tuple[int, float] | None = None  # a rank, and until when

    def put_on_probation(self, rank: int, now: float) -> None:
        self._probation = rank, now + _PROBATION

    def has_stayed_slow(self, now: float) -> bool:
        """True once, at the end of a probation. A rank that recovers can be found again."""
        if not self._probation:
            return False
        rank, until = self._probation
        if rank not in self._slow_since:
            self._probation = None
            self._told.discard(rank)
        elif now >= until:
            self._probation = None
            return True
        return False

    def observe(self, reports: Iterable[Progress], now: float) -> None:
        work = {rank: share for report in reports for rank, share in report.work}
        usual = sorted(work.values())[(len(work) - 1) // 2] if work else 0
        slow = [
            rank for rank, share in work.items() if share >= max(usual * _RATIO, usual + _MARGIN)
        ]
        self._slow_since = {rank: self._slow_since.get(rank, now) for rank in slow}
        held = {rank for rank, since in self._slow_since.items() if now - since >= _HOLD}
        if held - self._told and not self.found:
            ranks = tuple(sorted(slow, key=lambda rank: (rank not in held, -work[rank])))
            since = self._slow_since[ranks[0]] - _LAG
            self.found = Straggler(ranks, work[ranks[0]], usual, since, now)
            self._told.update(ranks)

    def note_examined(self, event: Examined) -> None:
        """A rank that shares no group with a faster one holds up nobody."""
        if not (found := self.found) or found.ranks[0] != event.rank:
            return
        partners = {rank for group in event.groups or () for rank in group.ranks}
        ranks = tuple(rank for rank in found.ranks if rank in partners or not partners)
        self._told -= set(found.ranks) - set(ranks)  # each is examined in its turn
        is_awaited = len(partners) != len(ranks)
        self.found = found._replace(ranks=ranks, clues=event.clues) if is_awaited else None
