"""The coordinator's side of replicas: which copy the nodes send to their partners, and when a copy
is *protected*, so that it outlives the loss of any one node.

One copy travels at a time. When it has arrived everywhere, the newest complete one follows, so a
slow link passes over steps and never builds a queue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nodelaunch.control.commands import Alert, Command
from nodelaunch.control.lineage import is_ancestor
from nodelaunch.control.snapshotmessages import NO_COPY, Copy, Replicate, Replicated, Snapshot

# A transfer also breaks when its partner's attempt ends. That is no news, so a problem is told only
# if this attempt is still running so many seconds later.
_TELL_AFTER = 15.0
_LONGEST_PAUSE = 1800.0


class Replication:
    def __init__(self, replicas: int, term: int, send: Callable[[Command], object]) -> None:
        self._replicas, self._term, self._send = replicas, term, send
        self._rounds, self._told = 0, set[str]()
        self.begin_attempt(())

    def begin_attempt(self, members: Sequence[str]) -> None:
        self._members, self._pause = members, _TELL_AFTER
        self._received: dict[str, Copy] = {}  # By agent, also from the rounds of a predecessor.
        self._reset()

    def end_attempt(self, is_live: Callable[[str], bool]) -> Copy:
        """Returns the newest copy whose replicas have reached every node that is left."""
        received = [self._received.get(agent, NO_COPY) for agent in self._members if is_live(agent)]
        self.begin_attempt(())
        return min(received, default=NO_COPY)

    def _reset(self) -> None:
        self.order: Replicate | None = None
        self._reports: dict[str, Replicated] = {}
        self._arrived: set[str] = set()  # The agents that have all replicas of `order.sending`.
        self._problem, self._retry_at = "", math.inf

    @property
    def protected(self) -> Copy:
        return self.order.protected if self.order else NO_COPY

    def is_behind(self, copy: Copy) -> bool:
        """Whether the copy is not protected yet, and waiting would change that."""
        return bool(self.order and copy.world and not self._problem and self.protected < copy)

    def on_replicated(self, agent: str, host: str, report: Replicated, now: float) -> None:
        self._received[agent] = report.received
        if not self.order or report.round != self.order.round:
            return
        self._reports[agent] = report
        if report.received and report.received == self.order.sending:
            self._arrived.add(agent)
        if report.problem and not self._problem:
            self._problem, self._retry_at = f"on {host}, {report.problem}", now + self._pause
            if report.lacks_memory:
                self._tell_problem()

    def advance(self, newest: Snapshot, is_needed: bool, is_healthy: bool, now: float) -> None:
        """`newest` is empty unless it is sharded over the present ranks. `is_healthy` is false once
        the attempt has begun to stop.
        """
        if now >= self._retry_at and is_healthy:
            self._tell_problem()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._reset()
        order, count = self.order, min(self._replicas, len(self._members) - 1)
        if not order:
            if count > 0 and is_needed and is_healthy:
                self._rounds += 1
                self.order = Replicate(f"{self._term}.{self._rounds}", count)
        elif self._problem or len(self._reports) < len(self._members):
            return
        elif not order.port:
            if newest.copy:
                port, protected = self._reports[self._members[0]].port, self._inherited(newest)
                self.order = order._replace(port=port, protected=protected, sending=newest.copy)
        elif len(self._arrived) == len(self._members):
            self.order, self._pause = order._replace(protected=order.sending), _TELL_AFTER
            if newest.copy and newest.copy != order.sending:
                self.order, self._arrived = self.order._replace(sending=newest.copy), set()

    def _inherited(self, newest: Snapshot) -> Copy:
        """What was protected before this round must be kept until something newer is."""
        known = {report.protected for report in self._reports.values()}
        usable = (c for c in known if c == newest.copy or is_ancestor(c, *newest[:2]))
        return max(usable, default=NO_COPY)

    def _tell_problem(self) -> None:
        kind = self._problem.translate(dict.fromkeys(map(ord, "0123456789")))
        if kind not in self._told:
            self._told.add(kind)
            text = (
                f"snapshots get no replicas for now, so a lost node would send the job further "
                f"back: {self._problem}"
            )
            self._send(Alert("replicas_failed", text))
