"""An agent's side of the protocol: what it has been told, and what it must therefore do."""

from __future__ import annotations

from nodelaunch.plan.rendezvous import Rendezvous
from nodelaunch.protocol import commands as do
from nodelaunch.protocol.events import AgentEvent, Report
from nodelaunch.protocol.snapshots import MayLeave


class AgentState:
    def __init__(self, agent: str, rendezvous: Rendezvous) -> None:
        self.agent, self._rendezvous = agent, rendezvous
        self.attempt = 0  # the job's; the three commands below are about it
        self.prepare: do.Prepare | None = None
        self.start: do.Start | None = None
        self.stop: do.Stop | None = None
        self.finish: do.Finish | None = None
        self.may_leave: MayLeave | None = None
        self.heartbeat = do.Heartbeat(False, rendezvous.lost_after)
        self.silence = 0.0  # the coordinator's, counted in beats so that our own pause is none
        self.has_heard = False
        self._latest, self._serial = (0, 0), 0

    def report(self, event: AgentEvent) -> Report:
        self._serial += 1
        return Report(self.agent, self._serial, event)

    def accept(self, order: do.Order) -> bool:
        """False for a duplicate, and for an order of a coordinator that has been succeeded."""
        if order.agent not in ("", self.agent) or (order.term, order.serial) <= self._latest:
            return False
        self._latest, self.silence, self.has_heard = (order.term, order.serial), 0.0, True
        if order.attempt > self.attempt:
            self.attempt, self.prepare, self.start, self.stop = order.attempt, None, None, None
            self.heartbeat = self.heartbeat._replace(is_running=False, waiting_for="")
        match order.command:
            case do.Heartbeat():
                self.heartbeat = order.command
            case do.Prepare():
                self.prepare = order.command
            case do.Start():
                self.start = order.command
                self.heartbeat = order.command.heartbeat or self.heartbeat
            case do.Stop():
                self.stop = order.command
            case MayLeave():
                self.may_leave = order.command
            case do.Finish():
                self.finish = self.finish or order.command
        return True

    def count_beat(self) -> None:
        self.silence += self._rendezvous.beat

    @property
    def is_cut_off(self) -> bool:
        """The job will go on without this node, whose ranks must not outlive that."""
        return self.silence > self.heartbeat.lease

    def grace_when_left_behind(self, usual: float) -> float:
        """Zero if other nodes may be starting these ranks: two copies would write one file."""
        return 0 if self.heartbeat.is_replaceable else usual

    def must_stop(self, attempt: int) -> bool:
        return bool(self.stop or self.finish or self.attempt > attempt or self.is_cut_off)
