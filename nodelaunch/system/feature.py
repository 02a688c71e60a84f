"""The face between an agent and its features: warm starts, snapshots, diagnosis and records.

A feature knows the job through `NodeJob`, and so never imports the agent. `Feature` has the calls
that the agent makes to all of them alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from nodelaunch.control.commands import Order, Start
from nodelaunch.control.events import AgentEvent, RanksReply
from nodelaunch.control.lifecycle import Exit
from nodelaunch.control.news import RankState
from nodelaunch.control.restarts import NO_REQUEUES, Requeues
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import Plan
from nodelaunch.spec.rendezvous import Rendezvous
from nodelaunch.spec.world import World
from nodelaunch.system.rank import Outcome, Rank


class Starter(NamedTuple):
    """What was settled by whoever started an agent. The defaults hold for the user, and for a
    scheduler that knows nothing of nodelaunch. remote/agent.py and slurm/agent.py give others.
    """

    job_id: str = ""
    agent_name: str = ""  # By which the coordinator knows the agent. By default it is random.
    nodes: int = 1  # How many agents the starter has started.
    array_task: str = ""
    # If the starter itself hosts the coordinator: the silence after which it takes a node for lost.
    lost_timeout: float | None = None
    elections_folder: str = ""  # A shared folder in which the agents elect their coordinator.
    cache_folder: str = ""  # A shared folder in which compile caches outlive a requeue.
    snapshot_lock: str = ""  # The name under which all of the job's nodes lock --snapshot_dir.
    owns_job_folder: bool = True  # False if the job folder's record and requests are another's.
    # Which agents tell the user how the job goes. Where all write to one log, only one should.
    narrators: Literal["all", "speaker", "none"] = "all"
    logs_variables: bool = True  # Whether the values of NCCL's variables are shown at the start.
    typed: Spec | None = None  # The user's own command line, if this agent is all that it started.
    result_folder: str = ""  # Overrides the one that the environment names.
    requeues: Requeues = NO_REQUEUES
    earlier_attempts: int = 0  # Before the last requeue.

    @property
    def hosts_coordinator(self) -> bool:
        return self.lost_timeout is not None


class NodeJob(Protocol):
    """This node's part of a job, as agent/setup.py has settled it. A folder may be empty text."""

    id: str  # This agent's own.
    name: str  # By which the coordinator knows this agent.
    run_id: str  # The same on all nodes.
    spec: Spec
    starter: Starter
    machine: Machine
    world: World  # Provisional where a rendezvous assigns the ranks.
    rendezvous: Rendezvous
    has_peers: bool  # Whether other agents share this one's coordinator.
    is_partial: bool  # Whether the job has other agents, and no coordinator sees them all.
    state_folder: str
    log_folder: str | None
    owned_folder: str  # The job folder, if its record and requests are this agent's to look after.
    record_folder: str  # Where the job record goes, should the coordinator run on this node.
    result_folder: str
    warnings: list[str]  # To be shown once the job starts.

    @property
    def provisional_plan(self) -> Plan: ...


Reporter = Callable[[AgentEvent], object]  # Sends an event to the coordinator.


class Note(Protocol):
    """Adds an event to this node's run record."""

    def __call__(self, event: str, **fields: object) -> None: ...


class Feature:
    """The agent calls each method on all of its features, at the point that its name says."""

    # If no feature does, an agent on its own never wakes while ranks are quiet.
    needs_beats = False

    def start(self) -> None:
        """The agent has joined, so the feature may report."""

    def on_order(self, order: Order) -> None:
        """Every order but duplicates. A feature picks those that concern it."""

    def begin_attempt(self, plan: Plan, start: Start, ranks: Sequence[Rank]) -> None:
        """The ranks are about to start, and `ranks` fills as they do."""

    def hurry(self) -> None:
        """The job has been warned or stopped, and has little time left."""

    def end_attempt(self, outcome: Outcome) -> None:
        """Nothing of the attempt runs any more."""

    def finish(self, exit: Exit) -> None:
        """The agent is about to send its last report."""

    def close(self) -> None:
        """The link to the coordinator is closed."""


class RanksReplier:
    """A query about ranks is repeated until the coordinator has the reply, or a new coordinator
    asks again. The reply is then repeated, but the work is done only once.
    """

    def __init__(self, report: Reporter) -> None:
        self._report, self._request = report, ""
        self._reply: RanksReply | None = None

    def is_new(self, request: str) -> bool:
        if request != self._request:
            self._request, self._reply = request, None
            return True
        if self._reply:
            self._report(self._reply)
        return False

    def reply(self, request: str, ranks: Iterable[RankState]) -> None:
        if request == self._request:
            self._reply = RanksReply(request, tuple(ranks))
            self._report(self._reply)
