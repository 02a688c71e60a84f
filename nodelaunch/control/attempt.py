"""One attempt as the coordinator sees it: which nodes still run it, and which cause came first."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Mapping

from nodelaunch.control.causes import Cause, Claim, best_claim, claim_about_attempt
from nodelaunch.control.events import Stopped
from nodelaunch.control.evidence import describe_symptoms
from nodelaunch.control.restarts import OUT_OF_TIME
from nodelaunch.control.stacks import in_light_of_records

_STATUSES_OF_A_STOP = {128 + n for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)}


class Attempt:
    def __init__(self, members: Iterable[str], began: float) -> None:
        self.members, self.began = tuple(members), began
        self.running = set(self.members)  # The agents that have neither stopped nor been lost.
        self.stopping: set[str] = set()  # The agents that have said that they are stopping.
        self.reports: dict[str, Stopped] = {}
        # If every node reports success, a cause has come too late to matter.
        self.has_failed = False
        self.cause: Cause | None = None
        self.failed_at = 0.0  # When the cause began, on the job's clock.
        # True for a planned stop, such as a drain. The ranks are healthy, and can still save.
        self.is_orderly = False
        # True if a node was lost before it had begun to stop. Its loss may then be what made the
        # ranks on other nodes fail.
        self.lost_a_node = False
        # The members that have left or were lost, each with whether it fell silent.
        self.dropped_out: dict[str, bool] = {}
        self._claim: Claim | None = None

    def consider(self, cause: Cause, began: float, is_orderly: bool = False) -> None:
        """Make this the attempt's cause, if it comes before the present one in the ordering."""
        claim = claim_about_attempt(cause, began)
        if not self._claim or best_claim([self._claim, claim]) is claim:
            self._claim, self.cause, self.failed_at = claim, cause, began
            self.is_orderly = is_orderly

    def stopped(self, agent: str, succeeded: bool) -> None:
        self.running.discard(agent)
        self.has_failed |= not succeeded

    def lose(self, agent: str, cause: Cause, now: float, is_silent: bool) -> None:
        self.lost_a_node |= agent not in self.stopping
        self.dropped_out.setdefault(agent, is_silent)
        self.consider(cause, now)
        self.stopped(agent, False)

    def final_cause(self, hosts: Mapping[str, str], is_out_of_time: bool) -> Cause | None:
        """The cause, with the stacks and hardware symptoms that the nodes found as they stopped.
        `hosts` has each agent's host.
        """
        if not (self.cause and self.cause.is_failure):
            return self.cause
        if is_out_of_time and self.cause.status in _STATUSES_OF_A_STOP:
            # The rank has exited on the warning signal, as it was asked to.
            return Cause("signal", self.cause.status, OUT_OF_TIME, self.cause.time)
        stacks = [stack for report in self.reports.values() for stack in report.stacks]
        cause = in_light_of_records(self.cause, stacks)
        found = {hosts[a]: report.symptoms for a, report in self.reports.items() if report.symptoms}
        return cause._replace(notes=(*cause.notes, *describe_symptoms(found)))

    def has_failed_on_one_node(self) -> bool:
        """Whether at most one node has reported a failure of its own."""
        causes = (report.cause for report in self.reports.values())
        return sum(bool(cause and not cause.secondhand) for cause in causes) <= 1

    def drops_to_count(self) -> list[str]:
        """The members whose dropping out counts towards --max_node_drops. If most fell silent at
        once, it was the coordinator that was cut off, and their silence does not count.
        """
        is_outage = 2 * sum(self.dropped_out.values()) > len(self.members)
        dropped = self.dropped_out.items()
        return [agent for agent, is_silent in dropped if not (is_silent and is_outage)]
