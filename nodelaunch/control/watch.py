"""The coordinator's watch over running ranks: hangs, stragglers, and requests for stacks."""

from __future__ import annotations

import itertools

from nodelaunch.config.spec import Spec
from nodelaunch.control.attempt import Attempt
from nodelaunch.control.badnodes import BadNodes
from nodelaunch.control.hangs import HangPolicy, Inquiry
from nodelaunch.control.roster import Roster
from nodelaunch.control.stragglers import Straggler, StragglerPolicy
from nodelaunch.errors import HANG
from nodelaunch.protocol import commands as do
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.evidence import Progress
from nodelaunch.report.collectives import has_long_wait
from nodelaunch.report.hang import describe_ranks, with_culprit
from nodelaunch.report.hosts import name_hosts


class Watch:
    """It gives the attempt a cause, and leaves its commands in `outbox`, each with its agent."""

    def __init__(
        self,
        spec: Spec,
        roster: Roster,
        bad_nodes: BadNodes,
        term: int,
        epoch: float,
        patience: do.Patience,
    ) -> None:
        self._spec, self._roster, self._bad_nodes, self._epoch = spec, roster, bad_nodes, epoch
        self._requests = itertools.count(term << 32)
        self._inquiry: Inquiry | None = None
        self._answers: dict[str, str] = {}  # to requests for stacks, by id
        self._named: set[tuple[str, int]] = set()  # the stragglers of all attempts, by agent
        self.outbox: list[tuple[do.Command, str]] = []
        self.hangs = HangPolicy(spec, patience)
        self.begin(Attempt((), 0), -1)

    def begin(self, attempt: Attempt, number: int) -> None:
        self._attempt, self._number = attempt, number
        self._progress: dict[str, Progress] = {}
        self.hangs = HangPolicy(self._spec, self.hangs.patience)
        self._stragglers = StragglerPolicy()
        self._accusation: Cause | None = None  # should that straggler stay slow

    def on_report(self, agent: str, event: on.Watched, now: float) -> None:
        match event:
            case on.Beat(progress):
                self._note_progress(agent, progress)
            case on.Collected(request, stacks, progress):
                self._note_progress(agent, progress)
                if self._inquiry and self._inquiry.number == request:
                    self._inquiry.answer(agent, stacks)
            case on.Examined():
                self._stragglers.note_examined(event)
            case on.StacksAsked():
                self.inquire(now).askers.add(agent)

    def forget(self, agent: str) -> None:
        if self._inquiry:
            self._inquiry.answer(agent)

    def inquire(self, now: float) -> Inquiry:
        if not self._inquiry:
            self._inquiry = Inquiry(next(self._requests), self._attempt.running, now)
            self.outbox.append((do.Collect(self._inquiry.number), ""))
        return self._inquiry

    def stacks_for(self, request: str, now: float) -> str:
        """Empty until they have been taken."""
        if request not in self._answers:
            self.inquire(now).requests.add(request)
        return self._answers.pop(request, "")

    def tick(self, now: float) -> None:
        if self._inquiry:
            self.outbox.append((do.Collect(self._inquiry.number), ""))
        if reports := self._reports():
            self.hangs.learn(reports)
            overdue = self.hangs.overdue(reports)
            if overdue and (overdue.left <= 0 or not self.hangs.has_warned):
                self.inquire(now)
            self._stragglers.observe(reports, now)
            if self._stragglers.has_stayed_slow(now) and (cause := self._accusation):
                self._attempt.consider(cause._replace(time=self._epoch + now), now, is_orderly=True)
            if (found := self._stragglers.found) and found.clues is None:
                self.outbox.append((do.Examine(found.ranks[0]), ""))

    def advance(self, now: float) -> None:
        if self._inquiry and (self._inquiry.is_over(now) or not self._attempt.running):
            self._close(self._inquiry, now)
        if (found := self._stragglers.found) and found.is_ripe(now):
            self._stragglers.found = None
            if self._attempt.running and not self._attempt.cause:
                self._name_straggler(found, now)

    def _note_progress(self, agent: str, progress: Progress | None) -> None:
        if progress and progress.attempt == self._number:
            self._progress[agent] = progress

    def _reports(self) -> list[Progress]:
        """None unless the attempt runs, and every node has given one."""
        roster, attempt = self._roster, self._attempt
        living = [a for a in attempt.members if a not in roster.lost and a not in roster.gone]
        reports = [self._progress[agent] for agent in living if agent in self._progress]
        is_running = attempt.running and not attempt.cause
        return reports if is_running and len(reports) == len(living) else []

    def _close(self, inquiry: Inquiry, now: float) -> None:
        self._inquiry, stacks = None, inquiry.stacks
        self.outbox += [(do.Stacks(describe_ranks(stacks)), asker) for asker in inquiry.askers]
        self._answers |= {request: describe_ranks(stacks) for request in inquiry.requests}
        # Asked again, as the answers have brought fresh news of progress.
        reports = self._reports()
        if not (overdue := reports and self.hangs.overdue(reports)):
            return
        if overdue.is_wait and not has_long_wait(stacks):
            # Gloo's count can lag, when calls finish out of order.
            self.hangs.discount_wait(reports)
            return
        hosts = name_hosts([self._roster.agents[agent].host for agent in self._attempt.members])
        summary = f"hang, seen on {hosts}: {overdue.why}"
        hang = with_culprit(Cause("hang", HANG, summary, self._epoch + now), stacks)
        if overdue.left <= 0:
            if self.hangs.may_stop(stacks, overdue):
                self._attempt.consider(hang, now)
        elif not self.hangs.has_warned:
            self.hangs.has_warned = True
            lines = [f"this may be a {hang.summary}", *hang.error.splitlines()]
            lines.append(f"unless that changes, the ranks are stopped in {overdue.left:.0f} s")
            alert = do.Alert("hang_warning", "\n    ".join(lines), host=hang.host, rank=hang.rank)
            self.outbox.append((alert, ""))

    def _name_straggler(self, found: Straggler, now: float) -> None:
        roster, rank = self._roster, found.ranks[0]
        owners = roster.owners(self._attempt.members)
        agent, agents = owners[rank], dict.fromkeys(owners[r] for r in found.ranks)
        hosts = list(dict.fromkeys(roster.agents[each].host for each in agents))
        shares, since = (found.work, found.usual), self._epoch + found.since
        from nodelaunch.report.stragglers import describe_straggler

        text = describe_straggler(found.ranks, hosts, shares, since, found.clues)
        wants_drop = self._spec.on_straggler == "drop" and len(agents) == 1
        if wants_drop and not found.is_the_nodes:
            text += f"; {hosts[0]} stays, as the rank may have more work than the others"
        cause = Cause("straggler", HANG, text, self._epoch + now, rank, hosts[0])
        if (agent, rank) not in self._named:
            self._named.update((owners[r], r) for r in found.ranks)
            only = None if found.ranks[1:] else rank
            self.outbox.append((do.Alert("straggler", text, agent, hosts[0], only), ""))
        # Slowness on several nodes, or that follows a rank, is the work's and not a node's.
        if wants_drop and found.is_the_nodes and not self._bad_nodes.acquit(agent, cause):
            self._stragglers.put_on_probation(rank, now)
            self._accusation = cause
