"""One node's side of snapshots: which buffer holds which copy, and which rank may fill which.

It has no I/O. snapshot/holder.py gives it the memory, the sockets and the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.snapshotmessages import NO_COPY, Copy, Snapshot
from nodelaunch.control.snapshottexts import STEPS_DIFFER


class Slot:
    """One buffer of shared memory, which holds one rank's state."""

    def __init__(self) -> None:
        self.rank = 0  # The rank whose state it holds.
        self.snapshot = Snapshot()  # Its copy is NO_COPY while it is being filled.

    @property
    def copy(self) -> Copy:
        return self.snapshot.copy


class Reply(NamedTuple):
    local_rank: int
    grant: m.Grant
    slot: Slot | None = None  # The buffer that the rank may now fill or read.


class Task(NamedTuple):
    """This node's part of a write. Its slots stay untouched until `on_written`."""

    write: m.Write
    slots: dict[int, Slot | None]  # By rank. None if not in memory, so the file must be on disk.


class _Saver:
    """One rank, as far as its saves in this attempt go."""

    def __init__(self) -> None:
        self.last = self.before_last = NO_COPY  # The two latest copies that it has asked to save.
        self.waiting = NO_COPY  # The save for which the rank waits for a reply.
        self.finished = NO_COPY  # Its last save, until that is known complete or abandoned.
        self.filling: tuple[Slot | None, Snapshot] | None = None
        self.skipped = 0


class Slots:
    """Each rank has two slots: one for the newest complete snapshot, and one for the next. While an
    older one is on its way to disk, a rank gets a third if `has_room` for it, and else waits.
    What follows from each call is left in `outbox`.
    """

    def __init__(
        self, agent: str, local_size: int, has_folder: bool, has_room: Callable[[Slot, Slot], bool]
    ) -> None:
        self.outbox: list[Reply | Task | m.Saved | m.Offered] = []
        self.slots = [[Slot(), Slot()] for _ in range(local_size)]
        self.commit = m.Commit()
        self._agent, self._has_folder, self._has_room = agent, has_folder, has_room
        self.tasks: list[Task] = []
        self._write_serial = 0
        self._unreadable: dict[
            Copy, str
        ] = {}  # Steps on disk that a rank has failed to read, and why.

    def begin_attempt(self, number: int, first_rank: int, size: int, baseline: m.Baseline) -> None:
        self._first_rank, self._size, self._turn = first_rank, size, 0
        self._saved = m.Saved(number, has_folder=self._has_folder)
        self._savers = [_Saver() for _ in self.slots]
        self._offers: dict[int, m.Offer] = {}
        self._to_fill: dict[int, m.Resume] = {}  # By local rank: loads that wait for a free slot.
        self._lineage, self._unreadable = baseline.lineage, {}
        self.on_commit(baseline.commit)

    def end_attempt(self) -> None:
        self._offers, self._to_fill = {}, {}
        for saver in self._savers:
            saver.waiting = NO_COPY
        if self._saved.begun:
            self._report(complete=self.commit.complete)

    @property
    def copies(self) -> set[Copy]:
        return {slot.copy for slots in self.slots for slot in slots if slot.copy}

    # Saving

    def on_begin(self, begin: m.Begin) -> None:
        saver, origin = self._savers[begin.local_rank], self.commit.origin
        if begin.step < saver.last.step:
            problem = (
                f"snapshot.save got step {begin.step} after step {saver.last.step}; its steps "
                "must rise"
            )
            self.outbox.append(Reply(begin.local_rank, m.Grant(problem=problem, is_final=True)))
            return
        is_repeat = (origin, begin.step) == saver.last[:2]
        world = 0 if begin.is_replicated else self._size
        copy = Copy(origin, begin.step, saver.last.repeat + 1 if is_repeat else 0, world)
        saver.before_last, saver.last, saver.waiting = saver.last, copy, copy
        self._grant()

    def on_end(self, end: m.End) -> None:
        saver = self._savers[end.local_rank]
        if not saver.filling:
            return
        (slot, snapshot), saver.filling = saver.filling, None
        if slot and not end.problem:
            slot.snapshot, slot.rank = snapshot, self._first_rank + end.local_rank
        if snapshot.copy.origin != self.commit.origin:  # The slot was filled by a load.
            if end.problem:
                self._unreadable[snapshot.copy] = end.problem
        elif end.problem:
            saver.last = saver.before_last
            self.skip(end.local_rank, end.problem)
        else:
            saver.finished = snapshot.copy
            if all(each.finished == snapshot.copy for each in self._savers):
                self._report(held=snapshot.copy, complete=self.commit.complete)
            self._settle()

    def waits_for(self, local_rank: int) -> str:
        """Why a rank's save has had no reply: "peers" or "disk". Empty if it has had one."""
        saver = self._savers[local_rank]
        if not saver.waiting:
            return ""
        return "peers" if saver.finished else "disk"

    def give_up_on_peers(self, local_rank: int) -> None:
        """Ask the coordinator to abandon the rank's previous save, in favour of its new one. So
        the last save of all is held by every rank in the end, however far apart they were.
        """
        self._report(begun=max(self._saved.begun, self._savers[local_rank].waiting))

    def refuse(self, local_rank: int, why: str) -> None:
        """Let the rank go on without the save that it waits for."""
        self._savers[local_rank].waiting = NO_COPY
        self.outbox.append(Reply(local_rank, m.Grant()))
        self.skip(local_rank, why)

    def skip(self, local_rank: int, why: str) -> None:
        saver = self._savers[local_rank]
        saver.skipped += 1
        skipped = max(self._saved.skipped, saver.skipped)
        self._report(skipped=skipped, why_skipped=self._saved.why_skipped or why)

    def hurry(self) -> None:
        self._report(urgency=self._saved.urgency + 1)

    def on_commit(self, commit: m.Commit) -> None:
        known = self.commit
        if commit.origin < known.origin:
            return
        if commit.origin == known.origin and known.complete.origin == known.origin:
            # A new coordinator may not have heard yet what the last one had decided.
            commit = commit._replace(complete=max(commit.complete, known.complete))
        self.commit = commit
        if commit.write and commit.write.serial > self._write_serial:
            self._write_serial = commit.write.serial
            if commit.write.writer in ("", self._agent):
                self.write(commit.write)
        self._settle()

    def _settle(self) -> None:
        for local_rank, saver in enumerate(self._savers):
            copy = saver.finished
            if copy == self.commit.complete:
                saver.finished = NO_COPY
            elif copy and copy < self.commit.floor:
                saver.finished = NO_COPY
                for slot in self.slots[local_rank]:
                    if slot.copy == copy:
                        slot.snapshot = Snapshot()
                if self._saved.held == copy:
                    self._report(held=NO_COPY)
                if copy.origin == self.commit.origin:
                    self.skip(local_rank, STEPS_DIFFER)
        self._grant()

    def _grant(self) -> None:
        for local_rank, saver in enumerate(self._savers):
            copy = saver.waiting
            # The rank's previous save may become the newest complete one, and take a slot.
            if not copy or saver.finished:
                continue
            if copy < max(self.commit.floor, self._saved.begun):
                self.refuse(local_rank, STEPS_DIFFER)
                continue
            # Replicated state is copied by one rank. The others only say that they have got here.
            needs_slot = bool(copy.world) or local_rank == 0
            slot = self._free_slot(local_rank) if needs_slot else None
            if slot or not needs_slot:
                saver.waiting = NO_COPY
                self._lend(local_rank, slot, Snapshot(copy, self._lineage), m.Grant(must_fill=True))
                self._report(begun=copy)
        for local_rank, resume in list(self._to_fill.items()):
            if slot := self._free_slot(local_rank):
                del self._to_fill[local_rank]
                self._lend(
                    local_rank, slot, resume.snapshot, m.Grant(resume=resume, must_fill=True)
                )

    def _free_slot(self, local_rank: int) -> Slot | None:
        own, complete = self.slots[local_rank], self.commit.complete
        kept = self._slot_of(local_rank, complete) if complete else None
        busy = {kept, *(slot for task in self.tasks for slot in task.slots.values())}
        if not (free := [slot for slot in own if slot not in busy]):
            third = Slot()
            if len(own) > 2 or not self._has_room(own[0], third):
                return None
            own.append(third)
            return third
        # Reuse an empty or abandoned slot first. A copy older than the complete one is kept if
        # possible, as a rollback may need it.
        return min(free, key=lambda slot: (NO_COPY < slot.copy < complete, slot.copy))

    def _lend(self, local_rank: int, slot: Slot | None, snapshot: Snapshot, grant: m.Grant) -> None:
        if slot:
            slot.snapshot = Snapshot()
        self._savers[local_rank].filling = slot, snapshot
        self.outbox.append(Reply(local_rank, grant, slot))

    def _report(self, **fields: object) -> None:
        before, self._saved = self._saved, self._saved._replace(**fields)  # type: ignore[arg-type]
        if self._saved != before:
            self.outbox.append(self._saved)

    # Writing

    def write(self, write: m.Write) -> None:
        slots: dict[int, Slot | None] = {}
        for local_rank in range(len(self.slots) if write.copy.world else 1):
            slot = self._slot_of(local_rank, write.copy)
            slots[slot.rank if slot else self._first_rank + local_rank] = slot
        self.tasks.append(Task(write, slots))
        self.outbox.append(self.tasks[-1])

    def unwritten(self, with_unconfirmed: bool) -> list[Copy]:
        """The copies to write without a coordinator: the newest complete one, unless it is on
        disk, and `with_unconfirmed` also a newer one that every rank on this node has finished.
        """
        commit, held = self.commit, self._saved.held
        slot = self._slot_of(0, commit.complete) if commit.complete else None
        is_unwritten = slot and not slot.snapshot.is_in_source and commit.on_disk != slot.copy
        copies = [commit.complete] if is_unwritten else []
        # Only sharded state is written unconfirmed. Replicated state is a single file, which would
        # look complete even if the ranks on other nodes had never reached that step.
        if with_unconfirmed and held.world and held > commit.complete:
            copies.append(held)
        return copies

    def on_written(self, task: Task) -> None:
        self.tasks.remove(task)
        self._grant()

    # Loading

    def on_offer(self, offer: m.Offer, folder: str, source: str) -> None:
        self._offers[offer.local_rank] = offer
        if len(self._offers) < len(self.slots):
            return
        listed = self._offers[0]
        on_disk = (
            step._replace(problem=step.problem or self._unreadable.get(step.copy, ""))
            for step in listed.on_disk
        )
        offered = m.Offered(
            self._saved.attempt,
            self._turn,
            self._first_rank,
            self._size,
            in_memory=tuple(sorted(filter(self._is_here, self.copies))),
            on_disk=tuple(on_disk),
            has_group=all(each.has_group for each in self._offers.values()),
            origins=listed.origins,
            problem=listed.problem,
            folder=folder,
            source=source,
        )
        self.outbox.append(offered)

    def on_resume(self, resume: m.Resume) -> None:
        if resume.turn != self._turn or len(self._offers) < len(self.slots):
            return
        self._offers, self._turn = {}, self._turn + 1
        copy, grant = resume.snapshot.copy, m.Grant(resume=resume)
        if resume.baseline:
            self._lineage = resume.baseline.lineage
            for saver in self._savers:
                saver.last, saver.finished = copy, NO_COPY
            self.on_commit(resume.baseline.commit)
        is_here = self._is_here(copy)
        for local_rank in range(len(self.slots)):
            owner = local_rank if copy.world else 0
            if not copy or resume.action == "refuse":
                self.outbox.append(Reply(local_rank, grant))
            elif is_here:
                self.outbox.append(Reply(local_rank, grant, self._slot_of(owner, copy)))
            elif owner == local_rank and not (copy.world and self._has_shard(local_rank, copy)):
                self._to_fill[local_rank] = resume
            else:
                self.outbox.append(Reply(local_rank, grant))
        self._grant()

    def _is_here(self, copy: Copy) -> bool:
        """Whether this node's memory has the copy for each rank that now runs here."""
        if not copy.world:
            return bool(self._slot_of(0, copy))
        shards = (self._has_shard(local_rank, copy) for local_rank in range(len(self.slots)))
        return copy.world == self._size and all(shards)

    def _has_shard(self, local_rank: int, copy: Copy) -> bool:
        slot = self._slot_of(local_rank, copy)
        return bool(slot and slot.rank == self._first_rank + local_rank)

    def _slot_of(self, local_rank: int, copy: Copy) -> Slot | None:
        """A node that has changed its place may hold another rank's shard of the copy as well."""
        rank = self._first_rank + local_rank
        found = (slot for slot in self.slots[local_rank] if slot.copy == copy)
        return max(found, key=lambda slot: slot.rank == rank, default=None)
