"""One attempt as the coordinator sees it: who still runs, and which cause came first."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Mapping

from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.events import Stopped
from nodelaunch.report.hang import in_light_of_records
from nodelaunch.report.hosts import describe_symptoms

_STATUSES_OF_A_STOP = {128 + n for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)}


class Attempt:
    def __init__(self, members: Iterable[str], began: float) -> None:
        self.members, self.began = tuple(members), began
        self.running = set(self.members)  # until each has stopped or is lost
        self.stopping: set[str] = set()
        self.has_failed = False  # on any node. If none, a cause came too late to matter
        self.cause: Cause | None = None
        self.is_orderly = False  # the cause leaves the ranks able to save
        self.is_out_of_time = False
        self.lost_a_node = False  # before it knew of any cause, so its loss may be behind them all
        self.dropped: dict[str, bool] = {}  # who has dropped out, and whether in silence
        self.reports: dict[str, Stopped] = {}
        self._key = (3, 0.0)

    def consider(self, cause: Cause, began: float, is_orderly: bool = False) -> None:
        """A cause of its own comes before a lost coordinator, and that before a lost peer. Among
        equals the one that began first: the time of its arrival, less the age that its agent gave.
        """
        key = (cause.secondhand * (1 + cause.is_failure), began)
        if key < self._key:
            self.cause, self.is_orderly, self._key = cause, is_orderly, key

    @property
    def failed_at(self) -> float:
        return self._key[1]

    def stopped(self, agent: str, succeeded: bool) -> None:
        self.running.discard(agent)
        self.has_failed |= not succeeded

    def lose(self, agent: str, cause: Cause, now: float, is_silent: bool) -> None:
        self.lost_a_node |= agent not in self.stopping
        self.dropped.setdefault(agent, is_silent)
        self.consider(cause, now)
        self.stopped(agent, False)

    def settled_cause(self, hosts: Mapping[str, str]) -> Cause | None:
        """With what the nodes have found while they stopped. `hosts` are by agent."""
        if not (self.cause and self.cause.is_failure):
            return self.cause
        if self.is_out_of_time and self.cause.status in _STATUSES_OF_A_STOP:
            return Cause("signal", self.cause.status, "stopped for the time limit", self.cause.time)
        stacks = [stack for report in self.reports.values() for stack in report.stacks]
        cause = in_light_of_records(self.cause, stacks)
        found = {hosts[a]: report.symptoms for a, report in self.reports.items() if report.symptoms}
        return cause._replace(notes=(*cause.notes, *describe_symptoms(found)))

    def has_failed_in_one_place(self) -> bool:
        causes = (report.cause for report in self.reports.values())
        return sum(bool(cause and not cause.secondhand) for cause in causes) <= 1

    def to_blame(self) -> list[str]:
        """When most fall silent at once, it is the coordinator that was cut off."""
        is_outage = 2 * sum(self.dropped.values()) > len(self.members)
        return [agent for agent, is_silent in self.dropped.items() if not (is_silent and is_outage)]
