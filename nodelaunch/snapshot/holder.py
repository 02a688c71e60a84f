"""Holds the ranks' snapshots in memory files, and lends those out. It sees bytes, never tensors.

control/slots.py decides which file is lent, and this gives it memory, sockets and time.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.codec import Decoder, encode
from nodelaunch.control.guests import Release, SendReplicas, StartReplicator
from nodelaunch.control.slots import Reply, Slots, Task
from nodelaunch.snapshot.feature import MemoryRival
from nodelaunch.snapshot.folder import SnapshotFolders
from nodelaunch.snapshot.memory import SlotMemory, with_margin
from nodelaunch.snapshot.pacedranks import PacedRanks
from nodelaunch.snapshot.replicamessages import Setup
from nodelaunch.snapshot.replicas import Replicas
from nodelaunch.snapshot.unchecked import looks_finite
from nodelaunch.snapshot.writer import Result, SnapshotWriter
from nodelaunch.spec.variables import WARNING_TIME
from nodelaunch.spec.world import World
from nodelaunch.system.feature import NodeJob, Note, Reporter
from nodelaunch.system.loop import Timer
from nodelaunch.system.rank import Rank
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background
from nodelaunch.wording import amount

_PATIENCE = 10.0  # Seconds that a save waits for the other ranks to finish the one before.
_EXPLAIN_AFTER = 2.0  # Seconds after which the user is told that the job waits for a write.


class SnapshotHolder:
    """Lasts for the job."""

    def __init__(
        self,
        job: NodeJob,
        runtime: Runtime,
        folders: SnapshotFolders,
        standbys: MemoryRival,
        note: Note,
        send: Reporter,
    ) -> None:
        self._job, self._runtime, self._note, self._send = job, runtime, note, send
        self._folders, self._decoder = folders, Decoder()
        local_size = job.world.local_size
        self._memory = SlotMemory(job.machine.environ.get("NODELAUNCH_SYSROOT", ""), standbys)
        self._slots = Slots(job.name, local_size, folders.is_lasting, self._memory.has_room)
        self._paced = PacedRanks(runtime, local_size, self._note_progress, self._report_reached)
        self._replicas: Replicas | None = None
        self._python = sys.executable
        self._writer = SnapshotWriter(runtime, job.machine.environ)
        self._unchecked: dict[int, m.Unchecked] = {}  # By local rank, as are the next two.
        self._askers: dict[int, socket.socket] = {}
        self._timers: dict[int, Timer] = {}
        self._lines: set[socket.socket] = set()
        # The newest complete copy when a save last stopped waiting for other ranks.
        self._impatient_at: m.Copy | None = None
        self._pruned, self._said = 0, set[str]()
        # Writes made with no coordinator, each with its problem.
        self._own_writes: dict[m.Copy, str] = {}

    def begin_attempt(
        self, number: int, baseline: m.Baseline, world: World, ranks: Sequence[Rank]
    ) -> None:
        self._world, self._ranks, self._requested = world, ranks, baseline.requested
        self._folders.settle(baseline.job)
        self._slots.begin_attempt(number, world.first_rank, world.size, baseline)
        self._act()

    def before_stop(self, is_over: Callable[[], bool], patience: float) -> None:
        """Lets the ranks run until their last save is complete, and has reached the partners."""
        if self._paced.is_any or self._replicas:
            self._runtime.loop.run_until(is_over, patience)
        self._paced.on_stop()

    def end_attempt(self) -> None:
        for line in list(self._lines):
            self._on_readable(line)
            self._close(line)
        self._finish_checks()
        self._paced.end_attempt()
        self._stop_replicator()
        self._slots.end_attempt()
        self._act()

    def _finish_checks(self) -> None:
        """For the ranks that have died between their last save and the check of its weights."""

        def on_checked(end: m.End, is_finite: bool | None) -> None:
            del self._unchecked[end.local_rank]
            if is_finite:
                self._slots.on_end(end)

        for end, weights in list(self._unchecked.values()):
            fd = self._memory.fd(self._slots.being_filled(end.local_rank))
            check = partial(looks_finite, fd, int(weights, 16))
            in_background(self._runtime.tree, check, partial(on_checked, end))
        self._runtime.loop.run_until(lambda: not self._unchecked)

    def accept(self, line: socket.socket) -> None:
        folders, problem = self._folders, ""
        if self._job.is_partial:
            problem = "the agents have no common coordinator; add --max_restarts or --snapshot_dir"
        line.setblocking(False)
        self._lines.add(line)
        self._runtime.loop.watch(line.fileno(), lambda: self._on_readable(line))
        local_size = self._world.local_size
        welcome = m.Welcome(folders.path, folders.source, local_size, problem, self._requested)
        self._answer(line, welcome, [self._paced.fd])

    def obey(self, command: m.Resume | m.Commit | m.Prune) -> None:
        if isinstance(command, m.Commit):
            if self._replicas and command.replicate and command.replicate.port:
                self._replicas.reserve()  # Before the order, which makes the slots keep more.
            self._slots.on_commit(command)
            self._paced.on_extra_save(self._slots.commit.extra_save)
        elif isinstance(command, m.Resume):
            self._slots.on_resume(command)
        elif command.serial > self._pruned:
            self._pruned = command.serial
            keep = self._job.spec.snapshot_keep if command.may_delete else None
            order = m.PruneOrder(self._folders.path, command.copy, command.used_by, keep)
            # If this fails, the next pruning tries again.
            self._writer.submit(order, lambda _: None)
        self._act()

    def hurry(self) -> None:
        """The job is warned or stopped, so the newest snapshot should go to disk."""
        self._slots.hurry()
        self._act()

    # What ranks ask

    def _on_readable(self, line: socket.socket) -> None:
        while line in self._lines:
            try:
                request = self._decoder.decode(line.recv(1 << 20))
            except BlockingIOError:
                return
            except (OSError, ValueError):  # ValueError also stands for the end of the stream.
                self._close(line)
                return
            match request:
                case m.Hello(python):
                    # A rank in a container of its own may name one that does not exist here.
                    self._python = python if os.access(python, os.X_OK) else sys.executable
                case m.Offer(local_rank):
                    self._askers[local_rank], folders = line, self._folders
                    if request.is_paced:
                        self._paced.add(local_rank, line)
                    own = folders.path if folders.is_lasting else ""
                    self._slots.on_offer(request, own, folders.source)
                case m.Begin(local_rank, step):
                    self._askers[local_rank] = line
                    if request.is_paced:
                        self._paced.add(local_rank, line)
                    self._note_progress(local_rank, step)
                    self._slots.on_begin(request)
                    self._watch_wait(local_rank, waited=0)
                case m.Reserve():
                    self._answer(line, m.Grant(problem=self._reserve(request)))
                case m.Borrow():
                    self._lend_shard(line, request)
                case m.Collected():
                    self._slots.on_collected(request)
                case m.Unchecked(end):
                    self._unchecked[end.local_rank] = request
                case m.End(local_rank):
                    self._unchecked.pop(local_rank, None)
                    self._note_progress(local_rank)
                    self._slots.on_end(request)
                case m.Restored(local_rank):
                    for rank in self._ranks:
                        if rank.plan.local_rank == local_rank:
                            rank.note_restored()
                case m.FirstStep(local_rank, step):
                    self._note_progress(local_rank, step)
                case m.Skipped(local_rank, why):
                    self._slots.skip(local_rank, why)
                case m.Caution(text):
                    self._warn_once(text)
            self._act()

    def _watch_wait(self, local_rank: int, waited: float) -> None:
        """Each second while a save has had no reply."""
        slots = self._slots
        awaited = slots.waits_for(local_rank)
        if awaited == "disk":
            self._warn_once(
                f"saves wait while a snapshot is written to disk, as {self._world.host} has too "
                "little memory for another copy"
            )
            for rank in self._ranks:
                rank.note_wait_for_disk()
        elif awaited and waited >= 2 * _PATIENCE:
            slots.refuse(local_rank, "the coordinator does not answer")
        elif awaited == "peers" and (
            waited >= _PATIENCE or self._impatient_at == slots.commit.complete
        ):
            self._impatient_at = slots.commit.complete
            slots.give_up_on_peers(local_rank)
        if awaited:
            again = partial(self._watch_wait, local_rank, waited + 1)
            self._timers[local_rank] = self._runtime.loop.after(1, again)
        self._act()

    def _act(self) -> None:
        """One at a time, as a report can bring the coordinator's answer before it returns."""
        while self._slots.outbox:
            match item := self._slots.outbox.pop(0):
                case Reply(local_rank, grant, slot):
                    if timer := self._timers.pop(local_rank, None):
                        timer.cancel()
                    fds = [self._memory.fd(slot)] if slot else []
                    grant = grant._replace(buffer=fds[0]) if slot else grant
                    self._answer(self._askers[local_rank], grant, fds)
                case Task():
                    self._write(item)
                case StartReplicator(count):
                    self._start_replicator(count)
                case SendReplicas():
                    if self._replicas:
                        self._replicas.send(item)
                case Release(slot):
                    self._memory.release(slot)
                case _:
                    self._send(item)

    def _answer(self, line: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # The rank has died.
            socket.send_fds(line, [encode(message)], fds)

    def _close(self, line: socket.socket) -> None:
        if line in self._lines:
            self._lines.remove(line)
            self._runtime.loop.forget(line.fileno())
            line.close()

    def _note_progress(self, local_rank: int, step: int | None = None) -> None:
        for rank in self._ranks:
            if rank.plan.local_rank == local_rank:
                rank.note_save(step)

    def _report_reached(self, step: int) -> None:
        self._slots.note_reached(step)
        self._act()

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._runtime.console.warning(text)

    # Memory

    def _reserve(self, request: m.Reserve) -> str:
        """For all of the rank's slots and for a load, so that what will not fit fails at once."""
        local_rank, size, loaded_size = request
        memory, size = self._memory, with_margin(size)
        sizes = dict.fromkeys(self._slots.slots[local_rank], size)
        memory.loaded_sizes.pop(local_rank, None)
        if (free := memory.reserve(sizes, loaded_size)) is not None:
            if self._slots.has_slots_for_replicas:
                self._give_up_replicas()
                return self._reserve(request)
            load = f" and the {amount(loaded_size)} that load() makes of it" if loaded_size else ""
            return (
                f"this rank's snapshots need {amount(memory.growth(sizes) + loaded_size)} more "
                f"memory, for {'two' if len(sizes) == 2 else len(sizes)} copies of "
                f"{amount(size)}{load}, and {self._world.host} has {amount(free)} free beyond its "
                "reserve; save less, give the job more memory, or if every rank has the same "
                "state, pass replicated=True"
            )
        memory.loaded_sizes[local_rank] = loaded_size
        return ""

    def _lend_shard(self, line: socket.socket, borrow: m.Borrow) -> None:
        _, copy, shard, size = borrow
        slots = self._slots
        slot = slots.guests.add_from_disk(shard) if size else slots.shards_of(copy)[shard]
        if (free := self._memory.reserve({slot: size})) is None:
            self._answer(line, m.Grant(), [self._memory.fd(slot)])
            return
        problem = (
            f"to fit step {copy.step} to this world, the state of rank {shard} must be read into "
            f"memory; it takes {amount(size)}, and {self._world.host} has {amount(free)} free "
            "beyond its reserve; give the job more memory or more nodes"
        )
        self._answer(line, m.Grant(problem=problem))

    # Replicas

    def _start_replicator(self, count: int) -> None:
        self._stop_replicator()
        world, environ = self._world, self._job.machine.environ
        setup = Setup(world.node_rank, world.nodes, count, world.master_addr)
        try:
            self._replicas = Replicas(
                self._runtime, environ, self._python, setup, self._slots, self._memory, self._act
            )
        except OSError as error:
            self._slots.guests.on_problem(f"the helper cannot start: {error.strerror}")

    def _give_up_replicas(self) -> None:
        """The state has grown, and the ranks' own saves come first."""
        self._stop_replicator()
        for slot in self._slots.drop_slots_for_replicas():
            self._memory.empty(slot)
        problem = "the state has grown, and they no longer fit; give the job more memory"
        self._slots.guests.on_problem(problem, lacks_memory=True)

    def _stop_replicator(self) -> None:
        if self._replicas:
            self._replicas.stop()
            self._replicas = None

    # Disk

    def _write(self, task: Task) -> None:
        folders, write = self._folders, task.write
        held = [slot for slot in task.slots.values() if slot]
        if not (
            held or write.is_urgent or write.with_guests
        ):  # A dropped node may have reused the slot.
            self._on_written(task, Result("it is no longer in memory"))
            return
        order = m.WriteOrder(
            folders.path,
            folders.run,
            folders.job,
            write.copy,
            lineage=held[0].snapshot.lineage if held else m.Lineage(),
            buffers=tuple(
                (r, self._memory.fd(slot) if slot else None) for r, slot in task.slots.items()
            ),
            is_urgent=write.is_urgent,
            with_guests=write.with_guests,
        )
        self._writer.submit(order, partial(self._on_written, task))
        if write.is_urgent:
            self._runtime.loop.after(_EXPLAIN_AFTER, partial(self._explain_wait, task))

    def _explain_wait(self, task: Task) -> None:
        if task in self._slots.tasks and self._world.node_rank == 0:
            what = f"the snapshot of step {task.write.copy.step} to {self._folders.path}"
            self._runtime.console.info(f"writing {what}")

    def _on_written(self, task: Task, result: Result) -> None:
        folders, (serial, copy, *_) = self._folders, task.write
        if not result.problem:
            path = f"{folders.path}/{copy.folder}"
            self._note("snapshot", step=copy.step, folder=path, seconds=result.seconds)
        self._slots.on_written(task)
        if serial:
            folder_id, _, shards = result.output.partition(" ")
            written = m.Written(
                serial,
                folders.path,
                result.problem,
                folder_id=folder_id,
                shards="" if result.problem else shards,
                is_own_folder=folders.is_own,
                seconds=result.seconds,
                warning_time=float(self._job.machine.environ.get(WARNING_TIME) or 0),
            )
            self._send(written)
        else:
            self._own_writes[copy] = result.problem
        self._act()

    # The end

    @property
    def holds_state(self) -> bool:
        return bool(self._slots.copies)

    @property
    def is_busy(self) -> bool:
        return self._writer.is_busy

    def write_alone(self, with_unconfirmed: bool) -> None:
        """With no word from the coordinator. If it has gone, a step that every node has finished
        since its last word is whole only if each of them writes it: `with_unconfirmed`.
        """
        world = self._world
        # Three nodes write replicated state, in case some of them are lost.
        is_writer = world.node_rank in (0, 1, world.nodes - 1)
        for write in self._slots.unwritten(with_unconfirmed):
            if (write.copy.world or is_writer) and write.copy not in self._own_writes:
                self._own_writes[write.copy] = "its write was not waited for"
                self._slots.write(write)
        self._act()

    def own_status(self) -> m.SnapshotStatus:
        """As far as this node can tell."""
        folders, commit = self._folders, self._slots.commit
        status = m.SnapshotStatus(
            commit.complete.step, commit.on_disk.step, folders.path, folders.is_own
        )
        if commit.complete == commit.on_disk:
            return status
        if commit.complete not in self._own_writes:
            return m.SnapshotStatus()
        if problem := self._own_writes[commit.complete]:
            return status._replace(problem=problem)
        return status._replace(step_on_disk=status.step, is_partial=bool(commit.complete.world))
