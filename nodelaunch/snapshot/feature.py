"""Snapshots as the agent sees them. Until a rank calls save() or load(), this only listens."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.commands import Order, Start
from nodelaunch.spec.plan import Plan
from nodelaunch.system.channel import listen
from nodelaunch.system.feature import Feature, NodeJob, Note, Reporter
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime

if TYPE_CHECKING:
    from nodelaunch.snapshot.folder import SnapshotFolders
    from nodelaunch.snapshot.holder import SnapshotHolder


class MemoryRival(Protocol):
    """Something else that holds memory, and must yield it to snapshots: the standbys."""

    def leave_room_for(self, promised: Callable[[], float]) -> None: ...

    def make_room(self) -> int: ...


class Snapshots(Feature):
    def __init__(
        self,
        job: NodeJob,
        runtime: Runtime,
        folders: Callable[[], SnapshotFolders],
        note: Note,
        report: Reporter,
    ) -> None:
        self._job, self._runtime, self._folders = job, runtime, folders
        self._note, self._report = note, report
        self._holder: SnapshotHolder | None = None
        self._attempt = -1  # The latest that has started on this node.

    def share_memory_with(self, rival: MemoryRival) -> None:
        self._rival = rival

    def begin_attempt(self, plan: Plan, start: Start, ranks: Sequence[Rank]) -> None:
        job, self._attempt = self._job, plan.attempt.number
        self._baseline, self._world, self._ranks = start.baseline, plan.world, ranks
        # Agents that meet at a store learn only now which job they are of.
        if job.spec.snapshot_dir and not self._folders().job:
            self._folders().claim(f"{start.baseline.job:x}")
        if job.state_folder and not os.path.exists(f"{job.state_folder}/{m.SOCKET}"):
            listen(job.state_folder, m.SOCKET, self._runtime.loop, self._on_connection)
        if self._holder:
            self._holder.begin_attempt(self._attempt, self._baseline, self._world, ranks)

    def _on_connection(self, connection: socket.socket) -> None:
        from nodelaunch.snapshot.holder import SnapshotHolder

        if not self._holder:
            self._holder = SnapshotHolder(
                self._job, self._runtime, self._folders(), self._rival, self._note, self._report
            )
            self._holder.begin_attempt(self._attempt, self._baseline, self._world, self._ranks)
        self._holder.accept(connection)

    def on_order(self, order: Order) -> None:
        match command := order.command:
            case m.Commit() | m.Prune() if self._holder:
                self._holder.obey(command)
            case m.Resume() if self._holder and order.attempt == self._attempt:
                self._holder.obey(command)
            case m.Commit() if self._attempt >= 0:  # For a holder that is yet to be made.
                self._baseline = self._baseline._replace(commit=command)

    def hurry(self) -> None:
        if self._holder:
            self._holder.hurry()

    def before_stop(self, is_over: Callable[[], bool], patience: float) -> None:
        if self._holder:
            self._holder.before_stop(is_over, patience)

    def end_attempt(self, outcome: Outcome) -> None:
        if self._holder:
            self._holder.end_attempt()

    # For an agent that leaves

    @property
    def holds_state(self) -> bool:
        return bool(self._holder and self._holder.holds_state)

    @property
    def is_writing(self) -> bool:
        return bool(self._holder and self._holder.is_busy)

    def write_alone(self, with_unconfirmed: bool) -> None:
        if self._holder:
            self._holder.write_alone(with_unconfirmed)

    def own_status(self) -> m.SnapshotStatus:
        return self._holder.own_status() if self._holder else m.SnapshotStatus()
