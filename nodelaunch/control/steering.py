"""Carries out the owner's requests, and answers each once its outcome is known."""

from collections.abc import Callable
from typing import NamedTuple

from nodelaunch.control.attempt import Attempt
from nodelaunch.control.badnodes import BadNodes
from nodelaunch.control.roster import Roster
from nodelaunch.control.watch import Watch
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.commands import Command
from nodelaunch.protocol.operating import (
    Answer,
    Asked,
    RankState,
    Request,
    Status,
    Survey,
    Surveyed,
)
from nodelaunch.report.hosts import name_hosts
from nodelaunch.report.outcome import signal_name
from nodelaunch.wording import counted, quoted

_SURVEY_WAIT = 8.0
_KEPT_ANSWERS = 16


class Moment(NamedTuple):
    """The job, as far as a request depends on it."""

    now: float
    wall_time: float
    attempt: Attempt | None
    number: int
    has_started: bool  # on every member
    end: str  # how the job has ended, if it has
    why_not_smaller: str = ""  # though its flags allow that
    why_same_nodes: str = ""  # though one of them is drained


class _Round:
    """One survey of the members."""

    def __init__(self, survey: Survey, moment: Moment) -> None:
        self.survey, self.deadline = survey, moment.now + _SURVEY_WAIT
        self.ranks: dict[str, tuple[RankState, ...]] = {}  # by agent


class Steering:
    """It leaves its commands in `outbox`, each with its agent."""

    def __init__(self, roster: Roster, bad_nodes: BadNodes, watch: Watch) -> None:
        self._roster, self._bad_nodes, self._watch = roster, bad_nodes, watch
        self.open: dict[Request, str] = {}  # each with the agent that has passed it on
        self.outbox: list[tuple[Command, str]] = []
        self._answers: dict[str, Answer] = {}
        self._round: _Round | None = None
        self._awaited: dict[str, int] = {}  # by request: the attempt that must start

    def on_report(self, agent: str, event: Asked | Surveyed) -> None:
        if isinstance(event, Surveyed):
            if self._round and self._round.survey.request == event.request:
                self._round.ranks[agent] = event.ranks
            return
        for request in event.requests:
            if answer := self._answers.get(request.id):
                self.outbox.append((answer, agent))
            else:
                self.open.setdefault(request, agent)

    def tick(self) -> None:
        if self._round:
            self.outbox.append((self._round.survey, ""))

    def advance(self, moment: Moment, status: Callable[..., Status]) -> None:
        """`status` takes the ranks' states by agent, if there are any."""
        for request in list(self.open):
            if request.action in ("restart", "drain"):
                answer = self._restart(request, moment)
            elif request.action in ("signal", "ranks"):
                answer = self._survey(request, moment, status)
            elif request.action == "stacks":
                text = moment.end or self._watch.stacks_for(request.id, moment.now)
                answer = Answer(request.id, text, not moment.end) if text else None
            else:
                answer = Answer(request.id, status=status())
            if answer:
                self._answers = dict([*self._answers.items()][-_KEPT_ANSWERS:])
                self._answers[request.id] = answer
                self._awaited.pop(request.id, None)
                self.outbox.append((answer, self.open.pop(request)))

    def _survey(
        self, request: Request, moment: Moment, status: Callable[..., Status]
    ) -> Answer | None:
        running = moment.attempt.running if moment.attempt else set()
        signal = int(request.argument or 0)
        if running and not self._round:
            self._round = _Round(Survey(request.id, signal), moment)
            self.tick()
        found: dict[str, tuple[RankState, ...]] = {}
        if self._round and self._round.survey.request == request.id:
            found = self._round.ranks
            is_complete = len(found) >= len(running) and running <= found.keys()
            if not is_complete and moment.now < self._round.deadline:
                return None
            self._round = None
        elif running:  # it waits for its turn
            return None
        if not signal:
            return Answer(request.id, status=status(found))
        ranks, name = sum(map(len, found.values())), signal_name(signal)
        text = f"{name} has reached {counted(ranks, 'rank')} on {counted(len(found), 'node')}"
        if silent := sorted(self._host(agent) for agent in running - found.keys()):
            return Answer(request.id, f"{text}, but {name_hosts(silent)} did not answer", False)
        why = moment.end or "no rank runs just now; try again"
        return Answer(request.id, text if ranks else f"{name} was not sent: {why}", bool(ranks))

    def _restart(self, request: Request, moment: Moment) -> Answer | None:
        attempt, is_drain = moment.attempt, request.action == "drain"
        if moment.end:
            return Answer(request.id, moment.end, False)
        if request.id not in self._awaited:
            if is_drain and (answer := self._drain(request, moment)):
                return answer
            self._awaited[request.id] = moment.number + bool(attempt)
            if attempt and not attempt.cause:
                why = f"{request.argument} is drained" if is_drain else "a restart"
                cause = Cause("request", LAUNCH_FAILED, f"on request: {why}", moment.wall_time)
                attempt.consider(cause, moment.now, is_orderly=True)
        if not (attempt and moment.has_started and moment.number >= self._awaited[request.id]):
            return None
        hosts = [self._host(agent) for agent in attempt.members]
        text = f"the ranks have started again, on {name_hosts(hosts)}"
        if is_drain and set(self._agents_on(request.argument)) & set(attempt.members):
            return Answer(
                request.id, f"{text}: {moment.why_same_nodes or 'no other node was ready'}", False
            )
        return Answer(request.id, f"{request.argument} is drained, and " * is_drain + text)

    def _drain(self, request: Request, moment: Moment) -> Answer | None:
        """With no answer, the ranks must start again."""
        roster, host, attempt = self._roster, request.argument, moment.attempt
        if not (agents := self._agents_on(host)):
            hosts = name_hosts([self._host(a) for a in roster.agents if a not in roster.gone])
            return Answer(request.id, f"the job has no node {quoted(host)}; it has {hosts}", False)
        if not roster.size_without(*agents):
            why = "it has no spare, and may not shrink; see --spare_nodes and --nnodes MIN:MAX"
            if moment.why_not_smaller:
                why = f"it has no spare, and {moment.why_not_smaller}; see --spare_nodes"
            return Answer(request.id, f"the job cannot do without {host}: {why}", False)
        for agent in agents:
            self._bad_nodes.drain(agent, self._host(agent))
        if attempt and not set(agents) & set(attempt.members):
            return Answer(request.id, f"{host} is drained; it ran no ranks, so the job goes on")
        return None

    def _agents_on(self, host: str) -> list[str]:
        present = [agent for agent in self._roster.agents if agent not in self._roster.gone]
        exact = [agent for agent in present if self._host(agent) == host]
        return exact or [a for a in present if self._host(a).partition(".")[0] == host]

    def _host(self, agent: str) -> str:
        return self._roster.agents[agent].host
