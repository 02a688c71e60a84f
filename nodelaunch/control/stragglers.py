"""Finds the ranks that the others keep waiting for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from nodelaunch.control.events import SlownessReply
from nodelaunch.control.evidence import Call, Progress
from nodelaunch.wording import clock, name_hosts, name_ranks

# A rank's *share* is the part of its time that it spends outside collectives. It is sampled, and
# good to about 0.04. A rank is slow if its share exceeds the median by both of the next two.
_RATIO, _MARGIN = 1.5, 0.2
_EVEN = 0.08  # A rank keeps pace if its share is at most so much above the median.
_LAG = 8.0  # Seconds by which the measured share trails a change.
_HOLD = 10.0  # A rank must be slow for so long, by when most of its samples are new.
_RECHECK_AFTER = 15.0  # By then, none is left of the samples by which a rank was found slow.
_CLUES_WAIT = 5.0
_BULK = 1000  # A collective of so many elements carries gradients or weights, and not just a loss.


class Straggler(NamedTuple):
    ranks: tuple[int, ...]  # The slowest first.
    work: float  # The share of the slowest rank.
    usual: float  # The median share.
    since: float
    found_at: float
    clues: tuple[str, ...] | None = None  # None until the rank's node has sent its SlownessReply.
    is_due_to_node: bool = False  # True if the evidence points at the node, and not at the work.

    def can_be_reported(self, now: float) -> bool:
        return self.clues is not None or now >= self.found_at + _CLUES_WAIT

    def describe(self, hosts: Sequence[str], epoch: float) -> str:
        """Who is slow, by how much, since when, and what is known of why."""
        ranks, work, usual = self.ranks, self.work, self.usual
        who = f"{name_ranks(ranks)} on {name_hosts(hosts)}"
        finding, subject = f"{who} is a straggler", "it"
        if len(ranks) > 1:
            finding, subject = f"{who} are stragglers", f"rank {ranks[0]}"
        ratio = f"{work / usual:.1f} times" if usual >= work / 10 else "more than 10 times"
        known = "its node has not said why" if self.clues is None else " and ".join(self.clues)
        time_of_day = clock(epoch + self.since).split()[1]
        return (
            f"{finding}: since about {time_of_day} {subject} takes {ratio} as long as the others "
            f"between collectives, and they wait for it {work - usual:.0%} of the time; "
            + (known or "no throttling, CPU contention or I/O wait was seen")
        )


class StragglerPolicy:
    """Of one attempt. The rank that spends the least time in collectives is the one that arrives
    at them last. Each rank measures that on its own clock, so no two clocks are compared.
    """

    def __init__(self) -> None:
        self.found: Straggler | None = None  # Until the watchdog has reported it.
        self._reported: set[int] = set()
        self._recheck: tuple[int, float] | None = None  # A rank, and when to look at it again.
        self._slow_since: dict[int, float] = {}  # By rank, as are the next three.
        self._even_since: dict[int, float] = {}
        self._lines: dict[int, tuple[int, ...]] = {}  # The lines where each now spends most time.
        self._even_lines: dict[int, tuple[int, ...]] = {}  # The same, from when it kept pace.
        self._has_transfers = False

    def recheck(self, rank: int, now: float) -> None:
        """A node is dropped only if its rank is still slow when measured afresh."""
        self._recheck = rank, now + _RECHECK_AFTER

    def has_stayed_slow(self, now: float) -> bool:
        """True once, when the recheck is due. A rank that recovers before may be found again."""
        if not self._recheck:
            return False
        rank, due = self._recheck
        if rank not in self._slow_since:
            self._recheck = None
            self._reported.discard(rank)
        elif now >= due:
            self._recheck = None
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
        if held - self._reported and not self.found:
            ranks = tuple(sorted(slow, key=lambda rank: (rank not in held, -work[rank])))
            since = self._slow_since[ranks[0]] - _LAG
            self.found = Straggler(ranks, work[ranks[0]], usual, since, now)
            self._reported.update(ranks)

    def on_reply(self, event: SlownessReply) -> None:
        """Keep only the slow ranks that share a process group with the slowest. If no faster rank
        is in its groups, it holds up nobody, and is not reported.
        """
        if not (found := self.found) or found.ranks[0] != event.rank:
            return
        partners = {rank for group in event.groups or () for rank in group.ranks}
        ranks = tuple(rank for rank in found.ranks if rank in partners or not partners)
        self._reported -= set(found.ranks) - set(ranks)  # These may be found again later.
        is_awaited = len(partners) != len(ranks)
        # A rank's share also rises when the others run out of work, as under DDP's join(). So the
        # rank has slowed only if it and a faster rank both still run the lines that they used to.
        faster = self._lines.keys() - self._slow_since.keys()
        has_slowed = self._works_as_before(event.rank) and any(map(self._works_as_before, faster))
        is_due_to_node = event.is_hardware or has_slowed or self._has_faster_replica(event)
        found = found._replace(ranks=ranks, clues=event.clues, is_due_to_node=is_due_to_node)
        self.found = found if is_awaited else None

    def _works_as_before(self, rank: int) -> bool:
        return self._works_at(rank, self._even_lines.get(rank, ()))

    def _works_at(self, rank: int, lines: Collection[int]) -> bool:
        """Whether the line where the rank spends most of its time is among these."""
        return any(line and line in lines for line in self._lines.get(rank, ())[:1])

    def _has_faster_replica(self, event: SlownessReply) -> bool:
        """Whether another rank does the same work as the slow one, and keeps pace.

        The stages of a pipeline run the same lines on different layers. There, ranks have the same
        work only if they share a group that exchanges weights or gradients. That group must have
        more than two ranks, since the first and the last stage also form one, for tied weights.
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
