"""Carries out the owner's requests, and answers each once its outcome is known."""

from collections.abc import Callable
from typing import NamedTuple

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.attempt import Attempt
from nodelaunch.control.badnodes import BadNodes
from nodelaunch.control.causes import Cause
from nodelaunch.control.membership import Membership
from nodelaunch.control.news import Answer, RankState, Request, Status
from nodelaunch.control.snapshots import SnapshotTracker
from nodelaunch.control.watch import Watchdog
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.wording import counted, name_hosts, quoted, signal_name

_REPLY_WAIT = 8.0
_KEPT_ANSWERS = 16  # A request is repeated until its answer arrives, and must not run twice.


class JobView(NamedTuple):
    """The job just now, as far as a request depends on it."""

    now: float
    wall_time: float
    attempt: Attempt | None
    number: int  # Of the attempt that runs, or is being formed.
    has_started: bool  # Whether the attempt has started on every member.
    end: str  # How the job has ended; empty while it has not.
    is_out_of_time: bool
    why_not_smaller: str  # Why the job cannot shrink although its flags allow that.
    why_same_nodes: str  # Why the attempt has the same nodes although one was drained.


class _PendingRanks:
    """A query about ranks that has gone to the members, with their replies so far."""

    def __init__(self, query: do.RanksQuery | do.SignalRanks, now: float) -> None:
        self.query, self.deadline = query, now + _REPLY_WAIT
        self.replies: dict[str, tuple[RankState, ...]] = {}  # By agent.


class RequestHandler:
    """It leaves its commands in `outbox`, each with the agent that it is for."""

    def __init__(
        self,
        membership: Membership,
        bad_nodes: BadNodes,
        watchdog: Watchdog,
        snapshots: SnapshotTracker,
    ) -> None:
        self._snapshots = snapshots
        self._membership, self._bad_nodes, self._watchdog = membership, bad_nodes, watchdog
        self.open: dict[Request, str] = {}  # Unanswered, each with the agent that passed it on.
        self.outbox: list[tuple[do.Command, str]] = []
        self._answers: dict[str, Answer] = {}
        self._pending: _PendingRanks | None = None  # One at a time.
        # For each request to restart or drain, the attempt whose start will answer it.
        self._awaited_attempts: dict[str, int] = {}

    def on_asked(self, agent: str, asked: on.Asked) -> None:
        for request in asked.requests:
            if answer := self._answers.get(request.id):
                self.outbox.append((answer, agent))
            else:
                self.open.setdefault(request, agent)

    def on_reply(self, agent: str, reply: on.RanksReply) -> None:
        if self._pending and self._pending.query.request == reply.request:
            self._pending.replies[agent] = reply.ranks

    def tick(self) -> None:
        if self._pending:
            self.outbox.append((self._pending.query, ""))

    def advance(self, job: JobView, status: Callable[..., Status]) -> None:
        """`status` gives the job's status, and can be given each agent's ranks to put in it."""
        for request in list(self.open):
            if request.action in ("restart", "drain"):
                answer = self._restart(request, job)
            elif request.action == "signal":
                answer = self._signal(request, job)
            elif request.action == "ranks":
                replies = self._ask_members(do.RanksQuery(request.id), job)
                answer = None if replies is None else Answer(request.id, status=status(replies))
            elif request.action == "stacks":
                text = job.end or self._watchdog.stacks_for(request.id, job.now)
                answer = Answer(request.id, text, is_done=not job.end) if text else None
            elif request.action == "snapshots":
                answer = Answer(request.id, snapshots=self._snapshots.held_steps(job.now))
            else:
                answer = Answer(request.id, status=status())
            if answer:
                self._answers = dict([*self._answers.items()][-_KEPT_ANSWERS:])
                self._answers[request.id] = answer
                self._awaited_attempts.pop(request.id, None)
                self.outbox.append((answer, self.open.pop(request)))

    def _ask_members(
        self, query: do.RanksQuery | do.SignalRanks, job: JobView
    ) -> dict[str, tuple[RankState, ...]] | None:
        """The replies, by agent. None until all have come, or the wait for them is over."""
        running = job.attempt.running if job.attempt else set()
        if running and not self._pending:
            self._pending = _PendingRanks(query, job.now)
            self.tick()
        if not (self._pending and self._pending.query.request == query.request):
            return None if running else {}  # While ranks run, it waits for the other query.
        replies = self._pending.replies
        is_complete = len(replies) >= len(running) and running <= replies.keys()
        if not is_complete and job.now < self._pending.deadline:
            return None
        self._pending = None
        return replies

    def _signal(self, request: Request, job: JobView) -> Answer | None:
        signum = int(request.argument)
        if (replies := self._ask_members(do.SignalRanks(request.id, signum), job)) is None:
            return None
        ranks, name = sum(map(len, replies.values())), signal_name(signum)
        text = f"{name} has reached {counted(ranks, 'rank')} on {counted(len(replies), 'node')}"
        running = job.attempt.running if job.attempt else set()
        if silent := sorted(map(self._membership.host, running - replies.keys())):
            return Answer(request.id, f"{text}, but {name_hosts(silent)} did not answer", False)
        if not ranks:
            why = job.end or "no rank runs just now; try again"
            return Answer(request.id, f"{name} was not sent: {why}", False)
        return Answer(request.id, text)

    def _restart(self, request: Request, job: JobView) -> Answer | None:
        attempt, is_drain = job.attempt, request.action == "drain"
        if job.end:
            return Answer(request.id, job.end, False)
        if request.id not in self._awaited_attempts:
            if job.is_out_of_time:
                why = "it is about to return to the queue; try again then"
                return Answer(request.id, why, False)
            if is_drain and (answer := self._drain(request, job)):
                return answer
            if request.argument and not is_drain:
                self._snapshots.go_back_to(int(request.argument))
            self._awaited_attempts[request.id] = job.number + 1 if attempt else job.number
            if attempt and not attempt.cause:
                why = f"{request.argument} is drained" if is_drain else "a restart"
                cause = Cause("request", LAUNCH_FAILED, f"on request: {why}", job.wall_time)
                attempt.consider(cause, job.now, is_orderly=True)
        if not (attempt and job.has_started and job.number >= self._awaited_attempts[request.id]):
            return None
        hosts = list(map(self._membership.host, attempt.members))
        text = f"the ranks have started again, on {name_hosts(hosts)}"
        if not is_drain:
            return self._with_step(request, text) if request.argument else Answer(request.id, text)
        if set(self._agents_on(request.argument)) & set(attempt.members):
            why = job.why_same_nodes or "no other node was ready"
            return Answer(request.id, f"{text}: {why}", False)
        return Answer(request.id, f"{request.argument} is drained, and {text}")

    def _with_step(self, request: Request, text: str) -> Answer | None:
        """The answer to `restart --step`, once the ranks have loaded."""
        if (step := self._snapshots.loaded_step) is None:
            return None
        if step == int(request.argument):
            return Answer(request.id, f"{text}, from step {step}")
        if step < 0:
            return Answer(request.id, f"{text}, but the script has loaded no snapshot", False)
        why = self._snapshots.status.problem or f"step {request.argument} could not be loaded"
        return Answer(request.id, f"{text}, but from step {step}: {why}", False)

    def _drain(self, request: Request, job: JobView) -> Answer | None:
        """Marks the node as drained. Returns None if the ranks must now restart without it."""
        membership, host = self._membership, request.argument
        if not (agents := self._agents_on(host)):
            hosts = name_hosts(list(map(membership.host, membership.present())))
            return Answer(request.id, f"the job has no node {quoted(host)}; it has {hosts}", False)
        if not membership.size_without(*agents):
            why = "it has no spare, and may not shrink; see --spare_nodes and --nnodes MIN:MAX"
            if job.why_not_smaller:
                why = f"it has no spare, and {job.why_not_smaller}; see --spare_nodes"
            return Answer(request.id, f"the job cannot do without {host}: {why}", False)
        for agent in agents:
            self._bad_nodes.drain(agent, membership.host(agent))
        if job.attempt and not set(agents) & set(job.attempt.members):
            return Answer(request.id, f"{host} is drained; it ran no ranks, so the job goes on")
        return None

    def _agents_on(self, name: str) -> list[str]:
        """`name` is a host's full name, or the part before its first dot."""
        hosts = {agent: self._membership.host(agent) for agent in self._membership.present()}
        exact = [agent for agent, host in hosts.items() if host == name]
        return exact or [agent for agent, host in hosts.items() if host.partition(".")[0] == name]
