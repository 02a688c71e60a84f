"""Finds the ranks that the others keep waiting for."""

from collections.abc import Collection
from typing import NamedTuple

from nodelaunch.protocol.events import Examined
from nodelaunch.protocol.evidence import Call, Progress

_RATIO = 1.5
_MARGIN = 0.2  # of the time. A share is sampled, and good to about 0.04
_HOLD = 10.0  # by when most of the samples are new ones
_LAG = 8.0  # of a share behind a change
_CLUES_WAIT = 5.0
_EVEN = 0.08  # above the median share, for a rank that keeps pace
_BULK = 1000  # elements: gradients or weights, and not a loss
_PROBATION = 15.0  # by when none of the samples that named it is left


class Straggler(NamedTuple):
    ranks: tuple[int, ...]  # the slowest first
    work: float  # its share of the time outside collectives
    usual: float  # the same for the median rank
    since: float
    found_at: float
    clues: tuple[str, ...] | None = None  # None until its node has looked
    is_the_nodes: bool = False  # the evidence points at its node, and not at its work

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
        self._even_since: dict[int, float] = {}
        self._even_lines: dict[int, tuple[int, ...]] = {}  # of each rank that has once kept pace
        self._lines: dict[int, tuple[int, ...]] = {}  # where each works now
        self._has_transfers = False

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

    def observe(self, reports: Collection[Progress], now: float) -> None:
        work = {rank: share for report in reports for rank, share in report.work}
        usual = sorted(work.values())[(len(work) - 1) // 2] if work else 0
        slow = [
            rank for rank, share in work.items() if share >= max(usual * _RATIO, usual + _MARGIN)
        ]
        self._slow_since = {rank: self._slow_since.get(rank, now) for rank in slow}
        self._lines = {rank: lines for report in reports for rank, lines in report.lines}
        self._has_transfers = any(report.has_transfers for report in reports)
        even = (rank for rank, share in work.items() if share <= usual + _EVEN)
        self._even_since = {rank: self._even_since.get(rank, now) for rank in even}
        for rank, since in self._even_since.items():
            if now - since >= _HOLD and not slow:
                self._even_lines.setdefault(rank, self._lines.get(rank, ()))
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
        # Its share also rises when the others run out of work, as they do under DDP's join().
        faster = self._lines.keys() - self._slow_since.keys()
        has_slowed = self._works_as_before(event.rank) and any(map(self._works_as_before, faster))
        is_the_nodes = event.is_hardware or has_slowed or self._has_faster_replica(event)
        found = found._replace(ranks=ranks, clues=event.clues, is_the_nodes=is_the_nodes)
        self.found = found if is_awaited else None

    def _works_as_before(self, rank: int) -> bool:
        return self._works_at(rank, self._even_lines.get(rank, ()))

    def _works_at(self, rank: int, lines: Collection[int]) -> bool:
        """Whether the line where it spends most of its time is among these."""
        return any(line and line in lines for line in self._lines.get(rank, ())[:1])

    def _has_faster_replica(self, event: Examined) -> bool:
        """Whether a rank with the same work keeps pace. The stages of a pipeline run the same
        lines on other layers, so there only a group that exchanges weights or gradients counts.
        The first and the last stage may be such a group too, but only of two.
        """
        groups = event.groups or ()
        if self._has_transfers or any(group.has_transfers for group in groups):
            groups = tuple(
                group
                for group in groups
                if 2 < len(group.ranks) < len(self._lines)
                and not group.has_transfers
                and any(map(_is_of_replicas, group.calls))
            )
        faster = {rank for group in groups for rank in group.ranks} - self._slow_since.keys()
        return any(self._works_at(event.rank, self._lines.get(rank, ())) for rank in faster)


def _is_of_replicas(call: Call) -> bool:
    kinds = ("allreduce", "reducescatter", "allgather")
    return call.elements >= _BULK and call.name.replace("_", "").startswith(kinds)
