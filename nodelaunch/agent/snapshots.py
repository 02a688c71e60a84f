"""Holds two memory files for each rank, and lends them out. It sees bytes, and never tensors."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.journal import Journal
from nodelaunch.agent.rank import Rank
from nodelaunch.agent.snapshotdrain import Drain, Slot
from nodelaunch.host.memory import read_headroom
from nodelaunch.plan.world import World
from nodelaunch.protocol import snapshots as m
from nodelaunch.protocol.codec import Decoder, encode
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.wording import amount

_PATIENCE = 10.0  # of a save, for the other ranks to finish the one before
_URGENT_FOR = 60.0
_PAGE = 1 << 16


class SnapshotHolder:
    """Lasts for the job. One of a rank's slots always has the newest complete snapshot."""

    def __init__(
        self,
        job: NodeJob,
        runtime: Runtime,
        journal: Journal,
        send: Callable[[m.Offered | m.Saved], object],
    ) -> None:
        self._job, self._runtime, self._send, self._decoder = job, runtime, send, Decoder(m)
        self._slots = [(Slot(), Slot()) for _ in range(job.world.local_size)]
        self._drain = Drain(job, runtime, journal, self._grant_saves)
        self._kept: m.Copy | None = None  # the newest that is known to be complete
        self._lines: set[socket.socket] = set()
        self._is_impatient, self._urgent_until = False, 0.0

    def begin_attempt(self, number: int, origin: int, world: World, ranks: Sequence[Rank]) -> None:
        self._origin, self._world, self._ranks = origin, world, ranks
        self._saved, self._commit, self._turn = m.Saved(number), m.Commit(), 0
        self._offers: dict[socket.socket, m.Offer] = {}
        self._waiting: dict[socket.socket, m.Begin] = {}
        self._filling: dict[int, tuple[Slot, m.Copy]] = {}  # by local rank, as are the next two
        self._begun: dict[int, int] = {}
        self._held: dict[int, m.Copy] = {}
        self._resumed = -1

    def end_attempt(self) -> None:
        for line in list(self._lines):
            self._on_readable(line)
            self._close(line)

    def accept(self, line: socket.socket) -> None:
        world, problem = self._job.world, ""
        if world.size > len(world.local_ranks) and not self._job.has_peers:
            problem = "its agents have no common coordinator; add --max_restarts or --snapshot_dir"
        line.setblocking(False)
        self._lines.add(line)
        self._runtime.loop.watch(line.fileno(), lambda: self._on_readable(line))
        self._answer(line, m.Welcome(self._drain.folder, problem))

    def obey(self, command: m.Resume | m.Commit) -> None:
        if isinstance(command, m.Commit):
            self._on_commit(command)
        elif command.turn == self._turn and self._offers:
            self._on_resume(command)

    def hurry(self) -> None:
        """The job is warned or stopped, so the newest snapshot should go to disk."""
        self._urgent_until = time.monotonic() + _URGENT_FOR
        if self._kept and self._kept.origin != self._origin:  # this attempt has completed none
            self._write(self._kept, writers=1)
        self._report(urgency=self._saved.urgency + 1)

    def flush(self, only_sharded: bool = False) -> None:
        """Another node may know of a newer complete one than we do, so any newer goes too."""
        for copy in sorted({slot.copy for slots in self._slots for slot in slots if slot.copy}):
            if (not self._kept or copy >= self._kept) and (copy.world or not only_sharded):
                self._write(copy, writers=2)  # the first node may be lost
                self._drain.wait()

    # What ranks ask

    def _on_readable(self, line: socket.socket) -> None:
        while line in self._lines:
            try:
                request = self._decoder.decode(line.recv(1 << 20))
            except BlockingIOError:
                return
            except (OSError, ValueError):  # its end, too
                self._close(line)
                return
            match request:
                case m.Offer():
                    self._on_offer(line, request)
                case m.Begin():
                    self._on_begin(line, request)
                case m.Reserve(local_rank, size):
                    self._answer(line, m.Grant(problem=self._reserve(local_rank, size)))
                case m.End(local_rank, is_whole):
                    self._on_end(local_rank, is_whole)

    def _on_begin(self, line: socket.socket, begin: m.Begin) -> None:
        local_rank, step, is_replicated = begin
        self._note_progress(local_rank, step)
        if step < (last := self._begun.get(local_rank, self._resumed)):
            problem = f"snapshot.save got step {step} after step {last}; its steps must rise"
            self._answer(line, m.Grant(problem=problem))
        elif step == last or (is_replicated and local_rank):
            self._answer(line, m.Grant())
        else:
            self._waiting[line] = begin
            self._grant_saves()
            if line in self._waiting:
                patience = 0 if self._is_impatient else _PATIENCE
                self._runtime.loop.after(patience, lambda: self._stop_waiting(line, begin))

    def _grant_saves(self) -> None:
        while line := next(filter(self._may_save, self._waiting), None):  # a report may change it
            local_rank, step, is_replicated = self._waiting.pop(line)
            slot = self._free_slot(local_rank) if step > self._commit.void else None
            self._begun[local_rank] = step
            self._held.pop(local_rank, None)
            if slot:
                world = 0 if is_replicated else self._world.size
                self._fill(line, local_rank, slot, m.Copy(self._origin, step, world), m.Grant())
            else:  # the other slot is on its way to disk
                self._answer(line, m.Grant())
            self._report(furthest=step, void=step - bool(slot))

    def _may_save(self, line: socket.socket) -> bool:
        """A rank's last snapshot may be the newest complete one, until the coordinator has said."""
        last = self._held.get(local_rank := self._waiting[line].local_rank)
        if time.monotonic() < self._urgent_until and not self._free_slot(local_rank):
            return False  # it may be the script's last, so it waits for the disk
        return not last or last.step <= max(self._commit.complete, self._commit.void)

    def _stop_waiting(self, line: socket.socket, begin: m.Begin) -> None:
        if self._waiting.get(line) is begin:
            del self._waiting[line]
            self._begun[begin.local_rank] = begin.step
            self._answer(line, m.Grant())
            self._report(furthest=begin.step, void=begin.step)
            if not self._is_impatient:
                self._runtime.console.warning(
                    f"the snapshot of step {begin.step} is skipped, as the one before is not "
                    f"done after {_PATIENCE:g} s; every rank must save the same steps"
                )
            self._is_impatient = True

    def _on_end(self, local_rank: int, is_whole: bool) -> None:
        self._note_progress(local_rank)
        if local_rank not in self._filling:
            return
        slot, copy = self._filling.pop(local_rank)
        slot.copy, slot.rank = copy if is_whole else None, self._world.first_rank + local_rank
        if self._begun.get(local_rank) != copy.step or copy.origin != self._origin:
            return  # it was loaded
        if is_whole:
            self._held[local_rank] = copy
        if copy in self._in_memory():
            self._report(held=copy.step)
        elif not is_whole:
            self._report(void=copy.step)

    def _reserve(self, local_rank: int, size: int) -> str:
        """For both slots, so that what will not fit fails at the first save."""
        size = (size + min(size // 64, 1 << 20)) // _PAGE * _PAGE + _PAGE  # the skeleton varies
        own = self._slots[local_rank]
        needed = sum(max(size - slot.size, 0) for slot in own)
        promised = sum(slot.untouched for slots in self._slots for slot in slots)
        free = read_headroom(self._job.machine.environ.get("NODELAUNCH_SYSROOT", "")) - promised
        if needed > free:
            return (
                f"this rank's snapshots need {amount(needed)} more memory, for two copies of "
                f"{amount(size)}, and {self._world.host} has {amount(max(free, 0))} free beyond "
                "its reserve; save less, give the job more memory, or if every rank has the same "
                "state, pass replicated=True"
            )
        for slot in own:
            os.ftruncate(slot.fd, max(size, slot.size))
        return ""

    def _on_offer(self, line: socket.socket, offer: m.Offer) -> None:
        self._offers[line] = offer
        if len(offers := self._offers.values()) < self._world.local_size:
            return
        on_disk = set.intersection(*(set(offer.on_disk) for offer in offers))
        held = {slot.copy for slots in self._slots for slot in slots if slot.copy}
        size, kept = self._world.size, self._kept
        misfits = {c for c in on_disk | (held & {kept}) if c and c.world not in (0, size)}
        copies = (tuple(sorted(each)) for each in (self._in_memory(), on_disk - misfits, misfits))
        about = (self._saved.attempt, self._turn, self._world.first_rank, size)
        self._send(
            m.Offered(
                *about, next(copies), next(copies), next(copies), all(o.has_group for o in offers)
            )
        )

    # What the coordinator says

    def _on_resume(self, resume: m.Resume) -> None:
        offers, self._offers, self._turn = self._offers, {}, self._turn + 1
        copy, is_here = resume.copy, resume.copy in self._in_memory()
        if resume.action == "use":
            self._kept, self._resumed = copy, copy.step if copy else -1
            self._origin = max(
                self._origin, copy.origin + 1 if copy else 0
            )  # whatever the clocks say
        for line, (local_rank, _, _) in offers.items():
            grant, owner = m.Grant(resume=resume), local_rank if copy and copy.world else 0
            if copy and is_here:
                self._lend(line, self._slot_of(owner, copy), grant)
            elif copy and owner == local_rank and resume.action != "refuse":
                idle = (slot for slot in self._slots[owner] if not self._drain.is_reading(slot))
                # The last complete one stays if it can, in case this one is damaged.
                slot = max(idle, key=lambda slot: (not slot.copy, slot.copy != self._kept))
                self._fill(line, local_rank, slot, copy, grant._replace(must_fill=True))
            else:
                self._answer(line, grant)

    def _on_commit(self, commit: m.Commit) -> None:
        before, self._commit = self._commit, m.Commit(*map(max, self._commit, commit))
        complete, _, write = self._commit
        ours = {copy.step: copy for copy in self._in_memory() if copy.origin == self._origin}
        if complete > before.complete:
            self._kept, self._is_impatient = ours.get(complete, self._kept), False
        if write > before.write and write in ours:
            self._write(ours[write], writers=1)
        self._grant_saves()

    # Slots

    def _in_memory(self) -> set[m.Copy]:
        """Those that every rank here has, in its present place."""
        first, size = self._world.first_rank, self._world.size
        sharded = (
            {s.copy for s in slots if s.copy and (s.rank, s.copy.world) == (first + number, size)}
            for number, slots in enumerate(self._slots)
        )
        replicated = {slot.copy for slot in self._slots[0] if slot.copy and not slot.copy.world}
        return replicated | set.intersection(*sharded)

    def _slot_of(self, local_rank: int, copy: m.Copy) -> Slot:
        rank = self._world.first_rank + local_rank
        return max(self._slots[local_rank], key=lambda slot: (slot.copy == copy, slot.rank == rank))

    def _free_slot(self, local_rank: int) -> Slot | None:
        slots = [s for s in self._slots[local_rank] if not (s.copy and s.copy == self._kept)]
        slots = [
            slot
            for slot in slots or self._slots[local_rank][:1]
            if not self._drain.is_reading(slot)
        ]
        return min(slots, key=lambda slot: slot.copy or (), default=None)

    def _write(self, copy: m.Copy, writers: int) -> None:
        """Replicated state is written by the first few nodes only."""
        owners = range(len(self._slots) if copy.world else self._world.node_rank < writers)
        if slots := [self._slot_of(owner, copy) for owner in owners]:
            self._drain.write(copy, slots)

    def _fill(
        self, line: socket.socket, local_rank: int, slot: Slot, copy: m.Copy, grant: m.Grant
    ) -> None:
        slot.copy, self._filling[local_rank] = None, (slot, copy)
        self._lend(line, slot, grant)

    def _lend(self, line: socket.socket, slot: Slot, grant: m.Grant) -> None:
        self._answer(line, grant._replace(buffer=slot.fd), [slot.fd])

    def _answer(self, line: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # it has died
            socket.send_fds(line, [encode(message)], fds)

    def _close(self, line: socket.socket) -> None:
        if line in self._lines:
            self._lines.remove(line)
            self._runtime.loop.forget(line.fileno())
            self._waiting.pop(line, None)
            self._offers.pop(line, None)
            line.close()

    def _note_progress(self, local_rank: int, step: int | None = None) -> None:
        for rank in self._ranks:
            if rank.plan.local_rank == local_rank:
                rank.note_save(step)

    def _report(self, **risen: int) -> None:
        before = self._saved
        self._saved = before._replace(**{k: max(v, getattr(before, k)) for k, v in risen.items()})
        if self._saved != before:
            self._send(self._saved._replace(complete=self._commit.complete))
