"""One node's slots for shards that are not its own ranks': replicas from other nodes, and shards
that were read from disk for a world of another size.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from nodelaunch.control.snapshotmessages import NO_COPY, Copy, Replicate, Replicated, Snapshot


class Slot:
    """One buffer of shared memory, which holds one rank's state."""

    def __init__(self) -> None:
        self.rank = 0  # The rank whose state it holds.
        self.snapshot = Snapshot()  # Its copy is NO_COPY while it is being filled.
        self.is_used = False  # Until it is first filled, it takes no memory.

    @property
    def copy(self) -> Copy:
        return self.snapshot.copy


class StartReplicator(NamedTuple):
    """Stop the node's replicator, if it has one, and start another for this round."""

    partners: int


class SendReplicas(NamedTuple):
    port: int
    copy: Copy
    slots: tuple[Slot, ...]


class Release(NamedTuple):
    """Give this slot's memory back."""

    slot: Slot


ToHolder = StartReplicator | SendReplicas | Release | Replicated


class Guests:
    def __init__(self, send: Callable[[ToHolder], object]) -> None:
        self.replicas: list[Slot] = []
        self.from_disk: list[Slot] = []
        self._send = send
        self._order: Replicate | None = None  # Of this attempt.
        self._report = Replicated(0, "")
        # These outlast an attempt, since the next one may need them.
        self._protected, self._sending = NO_COPY, Snapshot()
        self._filling: set[Slot] = set()
        self._arrivals = 0  # The number of nodes whose replicas of `_sending` are here.

    @property
    def slots(self) -> list[Slot]:
        return [*self.replicas, *self.from_disk]

    @property
    def protected(self) -> Copy:
        return self._protected

    @property
    def has_failed(self) -> bool:
        """In this round."""
        return bool(self._report.problem)

    @property
    def kept(self) -> set[Copy]:
        """The copies that must not be overwritten, here or in the node's own slots."""
        return {self._protected, self._sending.copy} - {NO_COPY}

    # Replicas

    def on_order(self, attempt: int, order: Replicate, own: Sequence[Slot | None]) -> None:
        """`own` has each rank's slot with `order.sending`."""
        before, self._order = self._order, order
        if not before or before.round != order.round:
            before, self._report = None, Replicated(attempt, order.round, protected=self._protected)
            self._send(StartReplicator(order.partners))
        if not order.port or self.has_failed:
            return
        self._protected = order.protected
        if before and before.sending == order.sending:
            return
        if len(slots := tuple(filter(None, own))) < len(own):
            self.on_problem(f"step {order.sending.step} was no longer in memory")
            return
        self._sending, self._arrivals = slots[0].snapshot, 0
        self._send(SendReplicas(order.port, order.sending, slots))

    def end_attempt(self) -> None:
        self._order = None

    def on_ready(self, port: int) -> None:
        self._tell(self._report._replace(port=port))

    def on_problem(self, problem: str, lacks_memory: bool = False) -> None:
        if not self._report.problem:
            self._tell(self._report._replace(problem=problem, lacks_memory=lacks_memory))

    def accept(self, copy: Copy, ranks: Sequence[int], complete: Copy) -> list[Slot] | None:
        """Slots for another node's shards. None until this node too has heard of that transfer,
        since only then does it know which slots it may overwrite.
        """
        if not (self._order and self._order.sending == copy == self._sending.copy):
            return None
        kept = self.kept | {complete} - {NO_COPY}
        free = [s for s in self.replicas if s.copy not in kept and s not in self._filling]
        free.sort(key=lambda slot: not slot.is_used)
        while len(free) < len(ranks):
            self.replicas.append(slot := Slot())
            free.append(slot)
        for slot, rank in zip(free, ranks, strict=False):
            slot.snapshot, slot.rank, slot.is_used = Snapshot(), rank, True
            self._filling.add(slot)
        return free[: len(ranks)]

    def on_arrived(self, slots: Collection[Slot]) -> None:
        if not self._order:
            return
        ranks = {slot.rank for slot in slots}
        for slot in self.replicas:
            if slot in slots:
                slot.snapshot = self._sending
            elif slot.copy == self._sending.copy and slot.rank in ranks:  # From an earlier round.
                slot.snapshot = Snapshot()
        self._filling.difference_update(slots)
        self._arrivals += 1
        if self._arrivals == self._order.partners:
            self._tell(self._report._replace(received=self._sending.copy))

    def drop_replicas(self) -> list[Slot]:
        dropped, self.replicas = self.replicas, []
        self._protected, self._sending = NO_COPY, Snapshot()
        return dropped

    def on_replicator_gone(self, slots: Collection[Slot]) -> None:
        """Nothing writes to these half-filled slots any more."""
        self._filling.difference_update(slots)

    def _tell(self, report: Replicated) -> None:
        if self._order:
            self._report = report
            self._send(report)

    # Shards from disk

    def add_from_disk(self, rank: int) -> Slot:
        self.from_disk.append(slot := Slot())
        slot.rank = rank
        return slot

    def release_from_disk(self, unless: Collection[Copy]) -> None:
        for slot in [slot for slot in self.from_disk if not slot.copy or slot.copy not in unless]:
            self.from_disk.remove(slot)
            self._send(Release(slot))
