"""Which nodes the job does better without.

The agent of a dropped node waits as a spare does. It runs ranks again only if the job cannot go on
without it, or if the node turns out not to have been at fault.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from nodelaunch.control.attempt import Attempt
from nodelaunch.control.causes import Cause
from nodelaunch.control.commands import Alert, Dropped
from nodelaunch.control.evidence import describe_fault
from nodelaunch.control.membership import Membership
from nodelaunch.control.phases import NodeHistory
from nodelaunch.control.restarts import signature
from nodelaunch.wording import name_hosts

# The failures in a row on one node after which it is dropped. More are needed if the job must
# then shrink, as that costs more than a swap for a spare.
_STREAK_TO_SWAP, _STREAK_TO_SHRINK = 2, 3
_STREAK_ENDS_AFTER = 24 * 3600.0  # An attempt that has run for so long starts a new streak.
_MOST_MOVING_FAILURES = 32


class BadNodes:
    def __init__(self, history: NodeHistory) -> None:
        self.dropped = {node.agent: node for node in history.dropped}
        self._streak_agent, self._streak = history.streak_agent, history.streak
        self._moving_failures = history.moving_failures
        self._reinstated: list[Dropped] = []  # Until the user has been told.

    @property
    def history(self) -> NodeHistory:
        dropped = tuple(self.dropped.values())
        return NodeHistory(dropped, self._streak_agent, self._streak, self._moving_failures)

    @property
    def has_sick_member(self) -> bool:
        """Whether a node with a hardware fault was in the latest attempt."""
        return any(node.is_sick and node.is_used is not False for node in self.dropped.values())

    def note_health(self, agent: str, host: str, fault: str) -> None:
        """Drop a node whose checkup has found a `fault`, and take it back once one finds none."""
        known = self.dropped.get(agent)
        if known and known.is_drained:
            return
        if fault and not (known and known.is_sick):
            self.dropped[agent] = Dropped(agent, host, fault, is_sick=True)
        elif known and known.is_sick and not fault:
            self._reinstate(known, "its fault has cleared")

    def note_failure(self, agent: str | None, cause: Cause) -> None:
        """`agent` is where the failure began. If another node was dropped for the same failure,
        the failure has moved with the work, and that node is taken back.
        """
        signature = _signature(cause)
        for node in list(self.dropped.values()):
            if node.agent == agent or not node.signature:
                continue
            if node.signature == signature:
                known = self._moving_failures[-_MOST_MOVING_FAILURES:]
                self._moving_failures = (*known, (cause.rank, signature))
                self._reinstate(node, "the same has happened without it, so it is not to blame")
            else:  # The failure has not come back without the node, so the node stays dropped.
                self.dropped[node.agent] = node._replace(signature="")

    def moves_with_its_rank(self, cause: Cause) -> bool:
        """Whether this failure has been seen to follow its rank from one node to another."""
        return (cause.rank, _signature(cause)) in self._moving_failures

    def extend_streak(self, agent: str | None, lasted: float) -> int:
        """Count a failure that began on that agent's node, in an attempt that `lasted` so long.
        Returns how many in a row have begun there. A failure of no one node ends the streak.
        """
        if not agent:
            self._streak = 0
        elif agent == self._streak_agent and lasted < _STREAK_ENDS_AFTER:
            self._streak += 1
        else:
            self._streak = 1
        self._streak_agent = agent or ""
        return self._streak

    def drop_for(self, cause: Cause, agent: str, host: str, why: str) -> None:
        """The next failure shows whether the node was at fault; see `note_failure`."""
        self.dropped.setdefault(agent, Dropped(agent, host, why, _signature(cause)))

    def drain(self, agent: str, host: str) -> None:
        if not (agent in self.dropped and self.dropped[agent].is_drained):
            self.dropped[agent] = Dropped(agent, host, "it was drained on request", is_drained=True)

    def alerts(self, members: Collection[str]) -> Iterator[Alert]:
        """What has changed since the user was last told, now that an attempt has these members."""
        for node in self._reinstated:
            text = f"{node.host} is taken back: {node.why}"
            yield Alert("node_reinstated", text, node.agent, node.host)
        self._reinstated = []
        for node in self.dropped.values():
            if (is_used := node.agent in members) != node.is_used:
                self.dropped[node.agent] = node._replace(is_used=is_used)
                what = "stays in, as the job cannot do without it" if is_used else "is dropped"
                event = "node_kept" if is_used else "node_dropped"
                yield Alert(event, f"{node.host} {what}: {node.why}", node.agent, node.host)

    def _reinstate(self, node: Dropped, why: str) -> None:
        del self.dropped[node.agent]
        if node.is_used is not None:  # Otherwise the user has never heard of the drop.
            self._reinstated.append(node._replace(why=why))


class Judgement(NamedTuple):
    is_replaced: bool = False  # A node was at fault, and the job can go on without it.
    why_hopeless: str = ""  # Why a restart on these nodes would fail again; empty if it need not.


def judge_nodes(attempt: Attempt, cause: Cause, membership: Membership, bad: BadNodes) -> Judgement:
    """Drop the nodes that an ended attempt has shown to be faulty or slow."""
    if not cause.is_failure:
        return Judgement()
    dropped_before, at_fault, unusable = set(bad.dropped), set(), []
    for agent, report in attempt.reports.items():
        levels, host = {symptom.level for symptom in report.symptoms}, membership.host(agent)
        if fault := describe_fault(report.symptoms):
            bad.note_health(agent, host, fault)
        if levels & {"damage", "fatal"}:
            at_fault.add(agent)
        if "fatal" in levels:
            unusable.append(host)
    culprit = _agent_of(cause, attempt, membership)
    if not at_fault:
        bad.note_failure(culprit, cause)
    if culprit and cause.kind == "straggler":
        bad.drop_for(cause, culprit, membership.host(culprit), cause.summary)
        at_fault.add(culprit)
    if membership.size_without():
        return Judgement(is_replaced=bool(at_fault - dropped_before))
    why = f"the hardware of {name_hosts(unusable)} is faulty, and no spare is left"
    return Judgement(why_hopeless=why if unusable else "")


def count_against_node(
    attempt: Attempt, cause: Cause, membership: Membership, bad: BadNodes, now: float
) -> None:
    """Drop a node on which failures keep beginning, although its hardware shows no fault. Call it
    for each failure that uses up a restart.
    """
    agent = _agent_of(cause, attempt, membership) if attempt.has_failed_on_one_node() else None
    bad.note_failure(agent, cause)
    if bad.moves_with_its_rank(cause):
        agent = None
    streak = bad.extend_streak(agent, lasted=now - attempt.began)
    if not (agent and (size := membership.size_without(agent))):
        return
    would_shrink = size < len(attempt.members)
    # Rank 0 has work that the others lack, such as logging and checkpoints. So its exceptions say
    # little about its node, and are no reason to shrink the job.
    if would_shrink and cause.rank == 0 and _has_error_text(cause):
        return
    if streak >= (_STREAK_TO_SHRINK if would_shrink else _STREAK_TO_SWAP):
        why = f"{streak} failures in a row began there, the last: {cause.summary}"
        bad.drop_for(cause, agent, membership.host(agent), why)


def _signature(cause: Cause) -> str:
    """Hangs, stragglers and deaths by a signal have no error text to tell them apart, so two of
    them count as the same failure only if they are of the same rank.
    """
    if _has_error_text(cause):
        return signature(cause)
    return f"{cause.kind} {cause.status} of rank {cause.rank}"


def _has_error_text(cause: Cause) -> bool:
    return cause.kind == "rank" and bool(cause.error) and cause.status < 128


def _agent_of(cause: Cause, attempt: Attempt, membership: Membership) -> str | None:
    """The agent on whose node the failure began, if that is known."""
    if cause.secondhand or cause.rank is None:
        return None
    return membership.owners(attempt.members).get(cause.rank)
