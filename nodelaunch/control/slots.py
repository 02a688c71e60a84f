"""One node's side of snapshots: which buffer holds which copy, and which rank may fill which.

It has no I/O. snapshot/holder.py gives it the memory, the sockets and the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.guests import Guests, Slot, ToHolder
from nodelaunch.control.snapshotmessages import NO_COPY, Copy, Snapshot
from nodelaunch.control.snapshottexts import STEPS_DIFFER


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
        self.is_extra = False  # As in Begin, for `waiting`.
        self.served = ""  # The id of the last ExtraSave that it has done its part for.
        self.cost = m.Cost()


class Slots:
    """Each rank has two slots: one for the newest complete snapshot, and one for the next. While an
    older one is on its way to disk, a rank gets one more if `has_room` for it, and else waits. With
    replicas it has two more, for the protected copy and the one that is being sent, so that it
    never waits for the network. What follows from each call is left in `outbox`.
    """

    def __init__(
        self, agent: str, local_size: int, has_folder: bool, has_room: Callable[[Slot, Slot], bool]
    ) -> None:
        self.outbox: list[Reply | Task | m.Saved | m.Offered | ToHolder] = []
        self.guests = Guests(self.outbox.append)
        self._usual_count = 2  # Of each rank's slots.
        self.slots = [[Slot(), Slot()] for _ in range(local_size)]
        self.commit = m.Commit()
        self._agent, self._has_folder, self._has_room = agent, has_folder, has_room
        self.tasks: list[Task] = []
        self._write_serial = 0

    def begin_attempt(self, number: int, first_rank: int, size: int, baseline: m.Baseline) -> None:
        self._first_rank, self._size, self._turn = first_rank, size, 0
        self._saved = m.Saved(number, has_folder=self._has_folder)
        self._savers = [_Saver() for _ in self.slots]
        self._offers: dict[int, m.Offer] = {}
        self._to_fill: dict[int, m.Resume] = {}  # By local rank: loads that wait for a free slot.
        self._lineage, self._is_running = baseline.lineage, True
        # Each with why: steps that a rank has failed to read its own file of, and copies for which
        # it has failed to get another rank's shard.
        self._unreadable: dict[Copy, str] = {}
        self._failures: dict[Copy, str] = {}
        self.on_commit(baseline.commit)

    def end_attempt(self) -> None:
        self._offers, self._to_fill, self._is_running = {}, {}, False
        self.guests.end_attempt()
        for saver in self._savers:
            saver.waiting = NO_COPY
        if self._saved.begun:
            self._report(complete=self.commit.complete)

    @property
    def copies(self) -> set[Copy]:
        return {slot.copy for slot in self._all_slots() if slot.copy}

    def _all_slots(self) -> list[Slot]:
        return [*(slot for own in self.slots for slot in own), *self.guests.slots]

    def shards_of(self, copy: Copy) -> dict[int, Slot]:
        """By rank, whoever's they are."""
        return {slot.rank: slot for slot in self._all_slots() if slot.copy == copy}

    @property
    def has_slots_for_replicas(self) -> bool:
        return self._usual_count > 2

    def make_slots_for_replicas(self, own: list[list[Slot]], guests: list[Slot]) -> None:
        """The holder has found room for these."""
        self._usual_count = 4
        for slots, more in zip(self.slots, own, strict=True):
            slots += more
        self.guests.replicas += guests

    def drop_slots_for_replicas(self) -> list[Slot]:
        """Returns those that the node no longer has."""
        self._usual_count, dropped = 2, self.guests.drop_replicas()
        busy = {slot for task in self.tasks for slot in task.slots.values()}
        busy |= {saver.filling[0] for saver in self._savers if saver.filling}
        for own in self.slots:
            newest = {self.commit.complete, *(saver.finished for saver in self._savers)} - {NO_COPY}
            own.sort(key=lambda slot: not (slot in busy or slot.copy in newest))
            while len(own) > 2 and not (own[-1] in busy or own[-1].copy in newest):
                dropped.append(own.pop())
        return [slot for slot in dropped if slot not in busy]

    def being_filled(self, local_rank: int) -> Slot:
        filling = self._savers[local_rank].filling
        assert filling and filling[0]
        return filling[0]

    # Saving

    def on_begin(self, begin: m.Begin) -> None:
        saver, origin = self._savers[begin.local_rank], self.commit.origin
        self._report(is_paced=begin.is_paced)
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
        saver.is_extra = begin.is_extra
        self._grant()

    def on_end(self, end: m.End) -> None:
        saver = self._savers[end.local_rank]
        if not saver.filling:
            return
        (slot, snapshot), saver.filling = saver.filling, None
        if slot and not end.problem:
            slot.snapshot, slot.rank = snapshot, self._first_rank + end.local_rank
        if snapshot.copy.origin != self.commit.origin:  # The slot was filled by a load.
            if end.problem and snapshot.copy not in self._failures:
                self._unreadable[snapshot.copy] = end.problem
        elif end.problem:
            saver.last = saver.before_last
            if end.is_nonfinite:
                self._report(nonfinite=max(self._saved.nonfinite, snapshot.copy.step))
            if not end.has_raised:
                self.skip(end.local_rank, end.problem)
        else:
            saver.finished, saver.cost = snapshot.copy, end.cost
            if all(each.finished == snapshot.copy for each in self._savers):
                self._report(held=snapshot.copy, complete=self.commit.complete, cost=self._cost())
            self._settle()

    def _cost(self) -> m.Cost:
        costs = [saver.cost for saver in self._savers]
        return max(costs)._replace(size=sum(cost.size for cost in costs))

    def note_reached(self, step: int) -> None:
        """How far ranks that use `snapshot.State` have got. Their next call waits for an ExtraSave
        that has been heard of, so this also answers that.
        """
        extra = self.commit.extra_save
        self._report(reached=step, extra_save=extra.id if extra else "")

    def waits_for(self, local_rank: int) -> str:
        """Why a rank's save has had no reply: "peers", "coordinator" or "disk". Empty if it
        has had one.
        """
        saver = self._savers[local_rank]
        if not saver.waiting:
            return ""
        if saver.finished:
            return "peers"
        return "coordinator" if self._is_undecided(saver) else "disk"

    def _is_undecided(self, saver: _Saver) -> bool:
        extra = self.commit.extra_save
        return bool(saver.is_extra and extra and extra.after is None and extra.id != saver.served)

    def give_up_on_peers(self, local_rank: int) -> None:
        """Ask the coordinator to abandon the rank's previous save, in favour of its new one. So
        the last save of all is held by every rank in the end, however far apart they were.
        """
        self._report(begun=max(self._saved.begun, self._savers[local_rank].waiting))

    def refuse(self, local_rank: int, why: str) -> None:
        """Let the rank go on without the save that it waits for."""
        self._serve(self._savers[local_rank])
        self.outbox.append(Reply(local_rank, m.Grant(pace=self.commit.pace)))
        self.skip(local_rank, why)

    def _serve(self, saver: _Saver) -> None:
        """The rank has had its reply. For the present ExtraSave it is not held up again."""
        if (extra := self.commit.extra_save) and (saver.is_extra or self._is_for(saver, extra)):
            saver.served = extra.id
        saver.waiting = NO_COPY

    def _is_for(self, saver: _Saver, extra: m.ExtraSave) -> bool:
        is_new = extra.id != saver.served
        return is_new and extra.after is not None and saver.waiting.step > extra.after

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
        if commit.origin == known.origin:
            # A new coordinator has no pace until it has measured a save. The old pace is not kept
            # past a restart or a load, since a node that comes in then does not know it.
            commit = commit._replace(pace=commit.pace or known.pace)
            if known.complete.origin == known.origin:
                # A new coordinator may not have heard yet what the last one had decided.
                commit = commit._replace(complete=max(commit.complete, known.complete))
        self.commit = commit
        if commit.complete != known.complete and commit.complete.origin == commit.origin:
            self._release_from_disk(unless=commit.complete)
        if (order := commit.replicate) and self._is_running:
            own = [self._own_shard(rank, order.sending) for rank in range(len(self.slots))]
            self.guests.on_order(self._saved.attempt, order, own)
        if commit.write and commit.write.serial > self._write_serial:
            self._write_serial = commit.write.serial
            if commit.write.writer in ("", self._agent):
                self.write(commit.write)
        self._settle()

    def _release_from_disk(self, unless: Copy) -> None:
        self.guests.release_from_disk({unless, *(task.write.copy for task in self.tasks)})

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
            if not copy or saver.finished or self._is_undecided(saver):
                continue
            extra = self.commit.extra_save
            if saver.is_extra and not (extra and self._is_for(saver, extra)):
                saver.last, saver.waiting = saver.before_last, NO_COPY
                self.outbox.append(Reply(local_rank, m.Grant(is_declined=True)))
                continue
            if copy < max(self.commit.floor, self._saved.begun):
                self.refuse(local_rank, STEPS_DIFFER)
                continue
            # Replicated state is copied by one rank. The others only say that they have got here.
            needs_slot = bool(copy.world) or local_rank == 0
            slot = self._free_slot(local_rank) if needs_slot else None
            if slot or not needs_slot:
                self._serve(saver)
                grant = m.Grant(must_fill=True, pace=self.commit.pace)
                self._lend(local_rank, slot, Snapshot(copy, self._lineage), grant)
                self._report(begun=copy)
        for local_rank, resume in list(self._to_fill.items()):
            if slot := self._free_slot(local_rank, loading=resume.snapshot.copy):
                del self._to_fill[local_rank]
                self._lend(
                    local_rank, slot, resume.snapshot, m.Grant(resume=resume, must_fill=True)
                )

    def _free_slot(self, local_rank: int, loading: Copy = NO_COPY) -> Slot | None:
        own, complete = self.slots[local_rank], self.commit.complete
        kept = {complete, loading, *self.guests.kept} - {NO_COPY}
        busy = {self._slot_of(local_rank, copy) for copy in kept}
        busy |= {slot for task in self.tasks for slot in task.slots.values()}
        if not (free := [slot for slot in own if slot not in busy]):
            more = Slot()
            has_room = len(own) <= self._usual_count and self._has_room(own[0], more)
            if not has_room and self.tasks:  # The end of a write will free a slot.
                return None
            own.append(more)
            return more
        # A slot that takes no memory yet comes last. Of the rest, an empty or abandoned one comes
        # first, since a rollback may need a copy that is older than the complete one.
        return min(free, key=lambda s: (not s.is_used, NO_COPY < s.copy < complete, s.copy))

    def _lend(self, local_rank: int, slot: Slot | None, snapshot: Snapshot, grant: m.Grant) -> None:
        if slot:
            slot.snapshot, slot.is_used = Snapshot(), True
        self._savers[local_rank].filling = slot, snapshot
        self.outbox.append(Reply(local_rank, grant, slot))

    def _report(self, **fields: object) -> None:
        before, self._saved = self._saved, self._saved._replace(**fields)  # type: ignore[arg-type]
        if self._saved != before:
            self.outbox.append(self._saved)

    # Writing

    def write(self, write: m.Write) -> None:
        slots: dict[int, Slot | None] = {}
        if write.with_guests:
            slots.update(self.shards_of(write.copy))
        else:
            for local_rank in range(len(self.slots) if write.copy.world else 1):
                slot = self._slot_of(local_rank, write.copy)
                slots[slot.rank if slot else self._first_rank + local_rank] = slot
        self.tasks.append(Task(write, slots))
        self.outbox.append(self.tasks[-1])

    def unwritten(self, with_unconfirmed: bool) -> list[m.Write]:
        """What to write without a coordinator: the newest complete copy, unless it is on disk.
        `with_unconfirmed` adds a newer one that every rank on this node has finished, and the
        protected one, in case the coordinator has gone with a node and its shards.
        """
        commit, held = self.commit, self._saved.held
        slot = self._slot_of(0, commit.complete) if commit.complete else None
        is_unwritten = slot and not slot.snapshot.is_in_source and commit.on_disk != slot.copy
        copies = [commit.complete] if is_unwritten else []
        # Only sharded state is written unconfirmed. Replicated state is a single file, which would
        # look complete even if the ranks on other nodes had never reached that step.
        if with_unconfirmed and held.world and held > commit.complete:
            copies.append(held)
        protected = self.guests.protected if with_unconfirmed else NO_COPY
        if protected > commit.on_disk and protected not in copies:
            copies.append(protected)
        scattered = {protected, *(copy for copy in copies if copy.world not in (0, self._size))}
        return [m.Write(0, copy, "", True, with_guests=copy in scattered) for copy in copies]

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
            ranks=len(self.slots),
            in_memory=tuple(sorted(filter(self._is_here, self.copies))),
            shards=tuple(self._held(copy) for copy in sorted(self.copies) if copy.world),
            on_disk=tuple(on_disk),
            has_group=all(each.has_group for each in self._offers.values()),
            origins=listed.origins,
            problem=listed.problem,
            folder=folder,
            source=source,
            is_paced=all(each.is_paced for each in self._offers.values()),
            can_reshard=all(each.can_reshard for each in self._offers.values()),
            newer_than=max(each.newer_than for each in self._offers.values()),
            store_port=listed.store_port,
            failures=tuple(self._failures.items()),
        )
        self.outbox.append(offered)

    def _held(self, copy: Copy) -> m.Held:
        ranks = range(len(self.slots))
        own = {slot.rank for local_rank in ranks if (slot := self._own_shard(local_rank, copy))}
        return m.Held(copy, tuple(sorted(own)), tuple(sorted(self.shards_of(copy).keys() - own)))

    def on_collected(self, collected: m.Collected) -> None:
        snapshot, shard, problem = collected
        if problem:
            self._failures[snapshot.copy] = problem
            return
        slot = next(s for s in reversed(self.guests.from_disk) if s.rank == shard and not s.copy)
        slot.snapshot = snapshot

    def on_resume(self, resume: m.Resume) -> None:
        if resume.turn != self._turn or len(self._offers) < len(self.slots):
            return
        self._offers, self._turn = {}, self._turn + 1
        copy = resume.snapshot.copy
        if resume.baseline:
            self._lineage = resume.baseline.lineage
            for saver in self._savers:
                saver.last, saver.finished = copy, NO_COPY
            self._release_from_disk(unless=copy)
            self.on_commit(resume.baseline.commit)
        is_here = bool(copy) and self._is_here(copy)
        for local_rank in range(len(self.slots)):
            rank = self._first_rank + local_rank
            own_part = resume._replace(senders=tuple(p for p in resume.senders if rank in p))
            if self._must_fill(local_rank, own_part):
                self._to_fill[local_rank] = own_part
            else:
                slot = self._slot_of(local_rank if copy.world else 0, copy) if is_here else None
                self.outbox.append(Reply(local_rank, m.Grant(resume=own_part), slot))
        self._grant()

    def _must_fill(self, local_rank: int, resume: m.Resume) -> bool:
        copy, rank = resume.snapshot.copy, self._first_rank + local_rank
        if resume.action not in ("read", "fetch") or copy.world not in (0, self._size):
            return False
        if not copy.world:
            return local_rank == 0 and not self._is_here(copy)
        is_coming = resume.action == "read" or rank in dict(resume.senders)
        return is_coming and not self._own_shard(local_rank, copy)

    def _is_here(self, copy: Copy) -> bool:
        """Whether this node's memory has the copy for each rank that now runs here."""
        if not copy.world:
            return bool(self._slot_of(0, copy))
        shards = (self._own_shard(local_rank, copy) for local_rank in range(len(self.slots)))
        return copy.world == self._size and all(shards)

    def _own_shard(self, local_rank: int, copy: Copy) -> Slot | None:
        slot = self._slot_of(local_rank, copy) if copy else None
        return slot if slot and slot.rank == self._first_rank + local_rank else None

    def _slot_of(self, local_rank: int, copy: Copy) -> Slot | None:
        """A node that has changed its place may hold another rank's shard of the copy as well."""
        rank = self._first_rank + local_rank
        found = (slot for slot in self.slots[local_rank] if slot.copy == copy)
        return max(found, key=lambda slot: slot.rank == rank, default=None)
