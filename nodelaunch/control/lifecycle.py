"""An agent's lifecycle: what it has been told, and what it must therefore do next.

This is the agent's loop without its I/O. agent/agent.py carries out each `Step` on real processes,
and tests/simulation.py on imaginary ones.

    IDLE ─ GetReady ─▶ CHECKING ─ on_checked ─▶ IDLE
    IDLE ─ RunRanks ─▶ RUNNING ─ on_stopped ─▶ IDLE
    IDLE ─ Leave ─▶ LEAVING ─ Exit ─▶ EXITED
"""

from __future__ import annotations

import enum
import math
import signal
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple, Protocol

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.causes import Cause, best_claim, claim_about_job
from nodelaunch.control.silence import Silence
from nodelaunch.control.snapshotmessages import MayLeave, SnapshotStatus, WantsToLeave
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import Rendezvous

# A scheduler gives a stopped job only seconds, so an agent cannot wait long for a silent
# coordinator to say which snapshot to write.
_WRITE_ALONE_AFTER = 3.0


class AgentPhase(Enum):
    IDLE = enum.auto()
    CHECKING = enum.auto()
    RUNNING = enum.auto()  # Until nothing of the attempt is left, so also while the ranks stop.
    LEAVING = enum.auto()  # No more ranks will run, but the job may still need this node's memory.
    EXITED = enum.auto()


class GetReady(NamedTuple):
    """Check the node, and then call `on_checked`."""

    prepare: do.Prepare | None  # How the last attempt has ended, if that is news.


class RunRanks(NamedTuple):
    """Run the ranks until they end or `interruption` gives a cause. Then call `on_stopped`."""

    attempt: int
    start: do.Start


class Leave(NamedTuple):
    """No attempt will follow, so let go of what was kept for one."""


class WriteAlone(NamedTuple):
    """Write this node's snapshots to disk, with no order from the coordinator."""

    with_unconfirmed: bool  # Also a step that this node has finished, and others may have too.


class Exit(NamedTuple):
    finish: do.Finish
    is_decided: bool  # False if the cause is this agent's own, and not the coordinator's.
    has_snapshot_status: bool  # False if the coordinator has not filled in `finish.snapshots`.


Step = GetReady | RunRanks | Leave | WriteAlone | Exit


class HeldSnapshots(Protocol):
    """What the lifecycle must know of the snapshots in this node's memory."""

    @property
    def holds_state(self) -> bool: ...

    @property
    def is_writing(self) -> bool: ...


class Lifecycle:
    """`now` is on any steady clock. `send` may call `on_order` before it returns."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        rendezvous: Rendezvous,
        link: LinkState,
        send: Callable[[on.Report], object],
        clocks: tuple[float, float],
    ) -> None:
        """`clocks` are `now`, and the seconds since the epoch at the same moment."""
        self.name, self._spec, self._rendezvous = name, spec, rendezvous
        self._link, self._send, self._serial = link, send, 0
        self._now, self._epoch = clocks[0], clocks[1] - clocks[0]
        self.phase = AgentPhase.IDLE

        # What the coordinator has said. Prepare, Start and Stop are about `attempt`.
        self.attempt = 0
        self._prepare: do.Prepare | None = None
        self._start: do.Start | None = None
        self._stop: do.Stop | None = None
        self.finish: do.Finish | None = None
        self._may_leave: MayLeave | None = None
        self.heartbeat = do.Heartbeat(False, rendezvous.lost_after)
        self._latest_order = (0, 0)  # Its term and serial.
        self._silence = Silence(rendezvous.beat, self._now)

        # What this agent has done. Each number is that of the latest such attempt.
        self._checked_for = self._taken_part_in = -1
        self._recheck_at = math.inf  # When an unfit node runs its health check again.
        self._unconfirmed_cause: Cause | None = None  # Of its last attempt, as this node saw it.

        # Why this agent exits before the coordinator has finished the job, if it does.
        self.exit_cause: Cause | None = None
        self.exit_signal: int = signal.SIGTERM  # What the ranks are then stopped with.
        self._is_link_lost = self._has_crashed = False
        self._write_alone_at: float | None = None  # None until the agent has asked to leave.
        self._has_written_alone = False

    def report(self, event: on.AgentEvent) -> None:
        self._send(self.number(event))

    def number(self, event: on.AgentEvent) -> on.Report:
        self._serial += 1
        return on.Report(self.name, self._serial, event)

    # What the coordinator says, or fails to say

    def on_order(self, order: do.Order, now: float) -> bool:
        """Returns False for a duplicate, and for an order from a coordinator that was replaced."""
        if order.agent not in ("", self.name) or (order.term, order.serial) <= self._latest_order:
            return False
        self._now, self._latest_order = now, (order.term, order.serial)
        self._silence.reset(now)
        if order.attempt > self.attempt:
            self.attempt = order.attempt
            self._prepare = self._start = self._stop = None
            self.heartbeat = self.heartbeat._replace(is_running=False, waiting_for="")
        match command := order.command:
            case do.Heartbeat():
                self.heartbeat = command
            case do.Prepare():
                self._prepare = command
            case do.Start():
                self._start, self.heartbeat = command, command.heartbeat or self.heartbeat
            case do.Stop():
                self._stop = command
                if command.signal:
                    self.leave(command.cause, command.signal)
            case do.Refuse():
                self.leave(command.cause)
            case MayLeave():
                self._may_leave = command
            case do.Finish():
                self.finish = self.finish or command
        return True

    def count_silence(self, now: float) -> None:
        """Call it once a beat, and also when `lease_left` has passed."""
        self._now, rendezvous, link = now, self._rendezvous, self._link
        silence = self._silence.count(now)
        if not self._has_heard and silence > (limit := rendezvous.join_timeout):
            awaited = f"{link.name} ({link.trouble or 'no answer'})"
            self.leave(self._cause(f"gave up after {limit:g} s of waiting for {awaited}"))
        elif self._has_heard and silence > (limit := rendezvous.coordinator_timeout):
            why = "its host is lost, or we are cut off"
            self.leave(self._cause(f"{link.name} has not answered for {limit:g} s: {why}"))

    def on_link_lost(self, cause: Cause) -> None:
        """The transport has found that it will never reach the coordinator again."""
        self._is_link_lost = True
        self.leave(cause)

    @property
    def lease_left(self) -> float:
        return self.heartbeat.lease - self._silence.seconds

    @property
    def is_cut_off(self) -> bool:
        """Whether the lease has run out. The job may now go on without this node."""
        return self.lease_left < 0

    @property
    def _has_heard(self) -> bool:
        return self._latest_order != (0, 0)

    # Reasons of the agent's own to exit

    def leave(self, cause: Cause, signum: int = signal.SIGTERM) -> None:
        """The first cause stays."""
        if not self.exit_cause:
            self.exit_cause, self.exit_signal = cause, signum
            self.report(on.Leaving(cause))

    def on_crash(self, cause: Cause) -> None:
        """A step has failed midway, so the coordinator may wait for a report that never comes."""
        self._has_crashed = True
        self.leave(cause)
        if self.phase is not AgentPhase.LEAVING:
            self.phase = AgentPhase.IDLE

    @property
    def must_exit(self) -> bool:
        return bool(self.finish or self.exit_cause)

    # Steps

    def next_step(self, now: float, held: HeldSnapshots, is_hurried: bool = False) -> Step | None:
        """None if there is nothing to do for now. `is_hurried` is true after a second Ctrl-C."""
        self._now = now
        if self.phase is AgentPhase.LEAVING:
            return self._next_step_of_leaving(held, is_hurried)
        if self.phase is not AgentPhase.IDLE:
            return None
        if self.must_exit:
            self.phase = AgentPhase.LEAVING
            return Leave()
        if self._is_in_new_attempt():
            self._taken_part_in = self._checked_for = self.attempt
            if self._start and not self._must_stop():
                self.phase = AgentPhase.RUNNING
                return RunRanks(self.attempt, self._start)
            self.report(on.Stopped(self.attempt))  # The attempt ended before it began here.
            return self.next_step(now, held, is_hurried)
        if self.attempt > self._checked_for or now >= self._recheck_at:
            prepare = self._take_prepare() if self.attempt > self._checked_for else None
            self.phase, self._checked_for = AgentPhase.CHECKING, self.attempt
            return GetReady(prepare)
        return None

    def _is_in_new_attempt(self) -> bool:
        return self.attempt > self._taken_part_in and bool(self._start or self._stop)

    def _take_prepare(self) -> do.Prepare | None:
        """A node that was cut off has missed the Prepare, and makes do with its own view."""
        own, self._unconfirmed_cause = self._unconfirmed_cause, None
        return self._prepare or (do.Prepare(own) if own else None)

    def on_checked(self, result: on.Ready | on.Unfit, now: float) -> None:
        self.phase = AgentPhase.IDLE
        if self.must_exit:  # The check may have been cut short, and then means nothing.
            return
        self._recheck_at = math.inf
        if isinstance(result, on.Unfit):
            self._recheck_at = now + max(self._spec.grow_cooldown, self._rendezvous.beat)
        self.report(result._replace(attempt=self._checked_for))

    @property
    def is_unfit(self) -> bool:
        return self._recheck_at < math.inf

    @property
    def is_spare(self) -> bool:
        """Whether an attempt runs without this node, which could replace one of its members."""
        is_in_touch = self._has_heard and not self.is_cut_off
        is_left_out = self.heartbeat.is_running and not self._start
        return is_in_touch and is_left_out and not (self.is_unfit or self.must_exit)

    def describe_wait(self) -> str:
        """What an idle agent waits for; empty if that is not worth a message."""
        link = self._link
        if self.is_cut_off or not self._has_heard:
            trouble = link.trouble or ("no answer" if self._has_heard else "")
            return f"{link.name} ({trouble})" if trouble else ""
        return "a place in the job, as a spare" if self.is_spare else self.heartbeat.waiting_for

    # While ranks run

    def _must_stop(self) -> bool:
        is_superseded = self.attempt > self._taken_part_in
        return bool(self._stop or self.finish or is_superseded or self.is_cut_off)

    def interruption(self, host: str) -> Cause | None:
        """Why the job needs this node's ranks stopped; None while they may run."""
        if not self._must_stop():
            return None
        if self._stop and self.attempt == self._taken_part_in:
            return self._stop.cause
        why = f"the other nodes took {host} for lost"
        if self.is_cut_off:
            why = f"on {host}, {self._link.name} has not answered for {self.heartbeat.lease:g} s"
        return self._cause(why, "membership")._replace(secondhand=True)

    @property
    def awaits_snapshot(self) -> bool:
        """Whether ranks that are about to be stopped should run on, for a last save. An agent with
        a reason of its own to stop assumes so, until the coordinator has answered.
        """
        if (
            self.is_cut_off
            or self._is_link_lost
            or self.finish
            or self.attempt > self._taken_part_in
        ):
            return False
        return self._stop.awaits_snapshot if self._stop else bool(self.exit_cause)

    def grace(self) -> float:
        """The seconds that ranks get to stop. It can shrink while they do."""
        spec, is_replaceable = self._spec, self.heartbeat.is_replaceable
        may_be_replaced = is_replaceable and (self._is_link_lost or self.is_cut_off)
        if self.exit_cause and not may_be_replaced:
            return spec.grace
        # Other nodes may be starting these ranks, and two copies would write the same files.
        if self.attempt > self._taken_part_in or (self.is_cut_off and is_replaceable):
            return 0
        # Before a restart the surviving ranks are mostly stuck in a collective, and cannot save.
        if self.is_cut_off or self.exit_cause or (self._stop and not self._stop.has_full_grace):
            return spec.restart_grace
        return spec.grace

    def on_stopped(self, stopped: on.Stopped, cause: Cause | None) -> None:
        """`cause` is why the ranks have ended as this node saw it, whoever first found it."""
        self.phase, self._unconfirmed_cause = AgentPhase.IDLE, cause
        self.report(stopped)

    # Leaving

    def _next_step_of_leaving(self, held: HeldSnapshots, is_hurried: bool) -> Step | None:
        """The agent stays until the job's newest state is on disk. The coordinator sees to that if
        it can be reached. Otherwise the agent writes what it holds.
        """
        is_alone = self.is_cut_off or self._is_link_lost or self._has_crashed
        if held.holds_state and not (self.finish or self._may_leave or self._has_written_alone):
            if is_alone or is_hurried:
                self._has_written_alone = True
                return WriteAlone(with_unconfirmed=True)
            if self._write_alone_at is None:
                self._write_alone_at = self._now + _WRITE_ALONE_AFTER
                self.report(WantsToLeave())
                return self._next_step_of_leaving(held, is_hurried)
            if self._is_in_new_attempt():
                self._taken_part_in = self.attempt
                self.report(on.Stopped(self.attempt))
                return self._next_step_of_leaving(held, is_hurried)
            is_silent = self._silence.seconds >= _WRITE_ALONE_AFTER
            if is_silent and self._now >= self._write_alone_at and not held.is_writing:
                self._write_alone_at = self._now + _WRITE_ALONE_AFTER
                return WriteAlone(with_unconfirmed=False)
            return None
        if held.is_writing and not is_hurried:
            return None
        self.phase = AgentPhase.EXITED
        return self._exit()

    def _exit(self) -> Exit:
        finish, own = self.finish, self.exit_cause
        told = finish or self._may_leave
        if finish and not (own and _is_better(own, than=finish.cause)):
            return Exit(finish, is_decided=True, has_snapshot_status=True)
        own_finish = do.Finish(
            own,
            last=self._unconfirmed_cause,
            events=finish.events if finish else (),
            snapshots=told.snapshots if told else SnapshotStatus(),
        )
        return Exit(own_finish, is_decided=False, has_snapshot_status=bool(told))

    def _cause(self, summary: str, kind: str = "launch") -> Cause:
        return Cause(kind, LAUNCH_FAILED, summary, self._epoch + self._now)


class LinkState(Protocol):
    """How messages speak of the way to the coordinator."""

    @property
    def name(self) -> str:
        """What the agent waits for, such as "the driver"."""

    @property
    def trouble(self) -> str:
        """Why messages do not get through for now; empty if nothing is known."""


def _is_better(own: Cause, than: Cause | None) -> bool:
    """Whether an agent's own reason to exit explains its end better than the job's cause does."""
    if than and than.kind == "membership":  # "A node has left" only echoes this agent's reason.
        return True
    mine = claim_about_job(own, is_decided=False)._replace(began=-math.inf)
    return best_claim([mine, claim_about_job(than, is_decided=True)]) is mine
