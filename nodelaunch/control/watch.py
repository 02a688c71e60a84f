"""The coordinator's watchdog over running ranks. It gathers every node's evidence for hangs.py
and stragglers.py, acts on what they find, and fetches stacks for them and for the owner.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.attempt import Attempt
from nodelaunch.control.badnodes import BadNodes
from nodelaunch.control.causes import Cause
from nodelaunch.control.collectives import has_long_wait
from nodelaunch.control.evidence import Progress, Stack
from nodelaunch.control.hangs import HangPolicy
from nodelaunch.control.membership import Membership
from nodelaunch.control.phases import LearnedPauses
from nodelaunch.control.stacks import describe_ranks, with_culprit
from nodelaunch.control.stragglers import Straggler, StragglerPolicy
from nodelaunch.errors import HANG
from nodelaunch.spec.flags import Spec
from nodelaunch.wording import name_hosts

_STACKS_WAIT = 25.0


class _PendingStacks:
    """A StacksQuery that has gone to the running nodes, with their replies so far."""

    def __init__(self, number: int, agents: Iterable[str], now: float) -> None:
        self.query, self.awaited = do.StacksQuery(number), set(agents)
        self.deadline = now + _STACKS_WAIT
        self.stacks: list[Stack] = []
        self.requests: set[str] = set()  # The ids of the owner's requests that want these stacks.

    def on_reply(self, agent: str, stacks: Iterable[Stack] = ()) -> None:
        if agent in self.awaited:
            self.awaited.remove(agent)
            self.stacks += stacks


class Watchdog:
    """It ends an attempt by giving it a cause. Its commands, for all agents, go to `outbox`."""

    def __init__(
        self,
        spec: Spec,
        membership: Membership,
        bad_nodes: BadNodes,
        term: int,
        epoch: float,
        learned: LearnedPauses,
    ) -> None:
        self._spec, self._membership, self._bad_nodes = spec, membership, bad_nodes
        self._epoch = epoch
        self._query_numbers = itertools.count(term << 32)  # Never those of an earlier coordinator.
        self._pending: _PendingStacks | None = None
        self._answers: dict[str, str] = {}  # Stacks in words, by the id of the owner's request.
        # Each agent and rank that the user has been told is a straggler, in any attempt.
        self._known_stragglers: set[tuple[str, int]] = set()
        self.outbox: list[do.Command] = []
        self.hangs = HangPolicy(spec, learned)
        self.begin(Attempt((), 0), -1)

    def begin(self, attempt: Attempt, number: int) -> None:
        self._attempt, self._number = attempt, number
        self._progress: dict[str, Progress] = {}
        self.hangs = HangPolicy(self._spec, self.hangs.learned)
        self._stragglers = StragglerPolicy()
        self._cause_if_still_slow: Cause | None = None

    def on_report(self, agent: str, event: on.ForWatchdog) -> None:
        match event:
            case on.Beat(progress):
                self._note_progress(agent, progress)
            case on.StacksReply(number, stacks, progress):
                self._note_progress(agent, progress)
                if self._pending and self._pending.query.number == number:
                    self._pending.on_reply(agent, stacks)
            case on.SlownessReply():
                self._stragglers.on_reply(event)

    def forget(self, agent: str) -> None:
        if self._pending:
            self._pending.on_reply(agent)

    def stacks_for(self, request: str, now: float) -> str:
        """The ranks' stacks in words. Empty until they have come, so call it again."""
        if request not in self._answers:
            self._ask_for_stacks(now).requests.add(request)
        return self._answers.pop(request, "")

    def tick(self, now: float) -> None:
        if self._pending:
            self.outbox.append(self._pending.query)
        if not (reports := self._reports()):
            return
        self.hangs.learn(reports)
        overdue = self.hangs.overdue(reports)
        if overdue and (overdue.left <= 0 or not self.hangs.has_warned):
            self._ask_for_stacks(now)
        self._stragglers.observe(reports, now)
        if self._stragglers.has_stayed_slow(now) and (cause := self._cause_if_still_slow):
            self._attempt.consider(cause._replace(time=self._epoch + now), now, is_orderly=True)
        if (found := self._stragglers.found) and found.clues is None:
            self.outbox.append(do.SlownessQuery(found.ranks[0]))

    def advance(self, now: float) -> None:
        pending, running = self._pending, self._attempt.running
        if pending and not (pending.awaited and running and now < pending.deadline):
            self._pending = None
            self._answers |= {
                request: describe_ranks(pending.stacks) for request in pending.requests
            }
            self._judge_pause(pending.stacks, now)
        if (found := self._stragglers.found) and found.can_be_reported(now):
            self._stragglers.found = None
            if running and not self._attempt.cause:
                self._report_straggler(found, now)

    def _ask_for_stacks(self, now: float) -> _PendingStacks:
        if not self._pending:
            self._pending = _PendingStacks(next(self._query_numbers), self._attempt.running, now)
            self.outbox.append(self._pending.query)
        return self._pending

    def _note_progress(self, agent: str, progress: Progress | None) -> None:
        if progress and progress.attempt == self._number:
            self._progress[agent] = progress

    def _reports(self) -> list[Progress]:
        """Each member's latest measurement. Empty unless the attempt runs and all have sent one."""
        membership, attempt = self._membership, self._attempt
        absent = membership.lost | membership.gone
        living = [agent for agent in attempt.members if agent not in absent]
        reports = [self._progress[agent] for agent in living if agent in self._progress]
        is_running = attempt.running and not attempt.cause
        return reports if is_running and len(reports) == len(living) else []

    def _judge_pause(self, stacks: Sequence[Stack], now: float) -> None:
        """The replies with the stacks have brought fresh measurements, so look at those again."""
        reports = self._reports()
        if not (overdue := reports and self.hangs.overdue(reports)):
            return
        if overdue.is_wait and not has_long_wait(stacks):
            # The samples said that a rank waits, but its records do not. Gloo's count of finished
            # collectives can lag when they finish out of order.
            self.hangs.discount_wait(reports)
            return
        hosts = name_hosts(list(map(self._membership.host, self._attempt.members)))
        summary = f"hang, seen on {hosts}: {overdue.why}"
        hang = with_culprit(Cause("hang", HANG, summary, self._epoch + now), stacks)
        if overdue.left <= 0:
            if self.hangs.may_stop(stacks, overdue):
                self._attempt.consider(hang, now)
        elif not self.hangs.has_warned:
            self.hangs.has_warned = True
            lines = [f"this may be a {hang.summary}", *hang.error.splitlines()]
            lines.append(f"unless that changes, the ranks are stopped in {overdue.left:.0f} s")
            text = "\n    ".join(lines)
            self.outbox.append(do.Alert("hang_warning", text, host=hang.host, rank=hang.rank))

    def _report_straggler(self, found: Straggler, now: float) -> None:
        owners, rank = self._membership.owners(self._attempt.members), found.ranks[0]
        agent, agents = owners[rank], dict.fromkeys(owners[r] for r in found.ranks)
        hosts = list(dict.fromkeys(map(self._membership.host, agents)))
        text = found.describe(hosts, self._epoch)
        # If ranks on several nodes are slow, it is their work and not one node that slows them.
        wants_drop = self._spec.on_straggler == "drop" and len(agents) == 1
        if wants_drop and not found.is_due_to_node:
            text += f"; {hosts[0]} stays, as the rank may have more work than the others"
        if (agent, rank) not in self._known_stragglers:
            self._known_stragglers.update((owners[r], r) for r in found.ranks)
            only = rank if len(found.ranks) == 1 else None
            self.outbox.append(do.Alert("straggler", text, agent, hosts[0], only))
        if wants_drop and found.is_due_to_node:
            cause = Cause("straggler", HANG, text, self._epoch + now, rank, hosts[0])
            self._bad_nodes.note_failure(agent, cause)
            if not self._bad_nodes.moves_with_its_rank(cause):
                self._stragglers.recheck(rank, now)
                self._cause_if_still_slow = cause
