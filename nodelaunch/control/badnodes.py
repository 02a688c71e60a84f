"""Which nodes the job does better without. A dropped node's agent waits as a spare does, and
runs again only if the job cannot go on without it.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from nodelaunch.control.attempt import Attempt
from nodelaunch.control.restarts import likeness
from nodelaunch.control.roster import Roster
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.commands import Alert, Blame, Dropped
from nodelaunch.report.hosts import describe_fault, name_hosts

_STRIKES_TO_SWAP, _STRIKES_TO_SHRINK = 2, 3
_STRIKES_LAST = 24 * 3600.0
_MOST_EXCUSES = 32


class BadNodes:
    def __init__(self, blame: Blame) -> None:
        self.dropped = {node.agent: node for node in blame.dropped}
        self._agent, self._strikes, self._excuses = blame.agent, blame.strikes, blame.excuses
        self._reinstated: list[Dropped] = []  # and not yet told

    @property
    def saved(self) -> Blame:
        return Blame(tuple(self.dropped.values()), self._agent, self._strikes, self._excuses)

    def note_health(self, agent: str, host: str, fault: str) -> None:
        """An empty `fault` ends a drop for one."""
        known = self.dropped.get(agent)
        if known and known.is_drained:
            return
        if fault and not (known and known.is_sick):
            self.dropped[agent] = Dropped(agent, host, fault, is_sick=True)
        elif known and known.is_sick and not fault:
            self._reinstate(known, "its fault has cleared")

    def acquit(self, agent: str | None, cause: Cause) -> bool:
        """Call it for each failure. Whether this one has followed its rank to another node."""
        rank, likeness = cause.rank, _likeness(cause)
        for node in list(self.dropped.values()):
            if node.likeness == likeness and node.agent != agent:
                self._excuses = (*self._excuses[-_MOST_EXCUSES:], (rank, likeness))
                self._reinstate(node, "the same has happened without it, so it is not to blame")
            elif node.likeness and node.agent != agent:  # the job now fails otherwise
                self.dropped[node.agent] = node._replace(likeness="")
        return (rank, likeness) in self._excuses

    def strike(self, agent: str | None, has_spare: bool, lasted: float) -> int:
        """The failures in a row for which it is to blame, if they are enough to drop it."""
        is_again = agent == self._agent and lasted < _STRIKES_LAST
        self._strikes = self._strikes + 1 if is_again else int(bool(agent))
        self._agent = agent or ""
        needed = _STRIKES_TO_SWAP if has_spare else _STRIKES_TO_SHRINK
        return self._strikes if self._strikes >= needed else 0

    def suspect(self, agent: str, host: str, why: str, likeness: str) -> None:
        """Dropped until the next failure shows whether it was the node."""
        self.dropped.setdefault(agent, Dropped(agent, host, why, likeness))

    def drain(self, agent: str, host: str) -> None:
        if not (agent in self.dropped and self.dropped[agent].is_drained):
            self.dropped[agent] = Dropped(agent, host, "it was drained on request", is_drained=True)

    def news(self, members: Collection[str]) -> Iterator[Alert]:
        """What the user has not been told, now that the next attempt has these members."""
        for node in self._reinstated:
            yield Alert("node_reinstated", f"{node.host} is taken back: {node.why}", *node[:2])
        self._reinstated = []
        for node in self.dropped.values():
            if (is_used := node.agent in members) != node.is_used:
                self.dropped[node.agent] = node._replace(is_used=is_used)
                what = "stays in, as the job cannot do without it" if is_used else "is dropped"
                event = "node_kept" if is_used else "node_dropped"
                yield Alert(event, f"{node.host} {what}: {node.why}", *node[:2])

    def _reinstate(self, node: Dropped, why: str) -> None:
        del self.dropped[node.agent]
        if node.is_used is not None:
            self._reinstated.append(node._replace(why=why))


class Verdict(NamedTuple):
    is_replaced: bool = False  # a node was at fault, and the job goes on without it
    hopeless: str = ""  # why a restart is of no use


def judge_nodes(attempt: Attempt, cause: Cause, roster: Roster, bad: BadNodes) -> Verdict:
    """By the evidence of an attempt that has ended."""
    if not cause.is_failure:
        return Verdict()
    before, damaged, unusable = set(bad.dropped), set(), []
    for agent, report in attempt.reports.items():
        levels, host = {symptom.level for symptom in report.symptoms}, roster.agents[agent].host
        if fault := describe_fault(report.symptoms):
            bad.note_health(agent, host, fault)
        damaged |= {agent} if levels & {"damage", "fatal"} else set()
        unusable += [host] if "fatal" in levels else []
    culprit = _culprit(attempt, cause, roster)
    if not damaged:
        bad.acquit(culprit, cause)
    if culprit and cause.kind == "straggler":
        bad.suspect(culprit, roster.agents[culprit].host, cause.summary, _likeness(cause))
        damaged.add(culprit)
    if roster.size_without():
        return Verdict(is_replaced=bool(damaged - before))
    why = f"the hardware of {name_hosts(unusable)} is faulty, and no spare is left"
    return Verdict(hopeless=why if unusable else "")


def count_against_node(
    attempt: Attempt, cause: Cause, roster: Roster, bad: BadNodes, now: float
) -> None:
    """For a failure that no hardware explains, and that leads to a restart."""
    agent = _culprit(attempt, cause, roster) if attempt.has_failed_in_one_place() else None
    if bad.acquit(agent, cause):
        agent = None
    size = roster.size_without(agent or "")
    strikes = bad.strike(agent, size >= len(attempt.members), lasted=now - attempt.began)
    # Rank 0 has chores of its own, such as logging, so its errors are no reason to shrink the job.
    is_a_chore = cause.rank == 0 and _has_own_words(cause) and size < len(attempt.members)
    if strikes and agent and size and not is_a_chore:
        why = f"{strikes} failures in a row began there, the last: {cause.summary}"
        bad.suspect(agent, roster.agents[agent].host, why, _likeness(cause))


def _likeness(cause: Cause) -> str:
    """All hangs, stragglers and deaths by a signal look alike, so there the rank must match too."""
    if _has_own_words(cause):
        return likeness(cause)
    return f"{cause.kind} {cause.status} of rank {cause.rank}"


def _has_own_words(cause: Cause) -> bool:
    return cause.kind == "rank" and bool(cause.error) and cause.status < 128


def _culprit(attempt: Attempt, cause: Cause, roster: Roster) -> str | None:
    if cause.secondhand or cause.rank is None:
        return None
    return roster.owners(attempt.members).get(cause.rank)


def sick_members(dropped: tuple[Dropped, ...]) -> tuple[str, ...]:
    return tuple(node.agent for node in dropped if node.is_sick and node.is_used is not False)
