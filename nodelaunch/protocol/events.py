"""What the coordinator is told."""

from typing import NamedTuple

from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.evidence import Group, Progress, Stack, Symptom
from nodelaunch.protocol.operating import Asked, Surveyed, Work
from nodelaunch.protocol.snapshots import Offered, Saved, WantsToLeave, Written


class Joined(NamedTuple):
    host: str
    node_rank: int | None = None  # if it was given one
    ranks: int = 0
    limits: tuple[int, ...] = ()  # all agents must agree on these
    address: str = ""  # its own
    endpoint_address: str = ""  # the rendezvous endpoint's, as this host resolves it
    first_rank: int = 0  # unless the coordinator assigns it
    versions: str = ""  # of Python and torch


class Ready(NamedTuple):
    attempt: int
    port: int = 0  # free on this node, should it become the master
    fault: str = ""  # of its hardware, for which the job is better without it


class Unfit(NamedTuple):
    attempt: int
    problem: str


class Started(NamedTuple):
    attempt: int


class Stopping(NamedTuple):
    attempt: int
    cause: Cause | None = None  # if this node has one of its own
    age: float = 0.0  # how many seconds ago that began
    is_out_of_time: bool = False  # the job has been warned, and is to be requeued


class Timing(NamedTuple):
    """Of one attempt, on one node's clock."""

    started: float
    first_output: float  # 0 if there was none
    last_progress: float
    failed: float
    ended: float


class Stopped(NamedTuple):
    """Nothing of the attempt runs here any more."""

    attempt: int
    succeeded: bool = False
    cause: Cause | None = None  # these two as in Stopping
    age: float = 0.0
    fates: tuple[tuple[str, tuple[int, ...]], ...] = ()  # each with the ranks that met it
    timing: Timing | None = None
    stacks: tuple[Stack, ...] = ()  # if the failure may be another rank's doing
    symptoms: tuple[Symptom, ...] = ()
    work: Work = Work()
    is_out_of_time: bool = False


class Beat(NamedTuple):
    progress: Progress | None = None
    attempt: int = -1
    work: Work | None = None  # of that attempt


class Collected(NamedTuple):
    request: int
    stacks: tuple[Stack, ...]
    progress: Progress | None


class Examined(NamedTuple):
    rank: int
    clues: tuple[str, ...] = ()  # to why it is slow
    groups: tuple[Group, ...] | None = None  # in which it has lately called a collective
    is_hardware: bool = False  # a clue shows a fault of the node, whatever the rank's work


class StacksAsked(NamedTuple):
    """By the user, of the driver or of any agent."""


class Leaving(NamedTuple):
    """The agent will stop its ranks and exit."""

    cause: Cause


class Exited(NamedTuple):
    cause: Cause | None = None
    is_agreed: bool = True  # whether that is the job's cause, or only this agent's


State = Ready | Unfit | Started | Stopping | Stopped  # each supersedes those before it
Watched = Beat | Collected | Examined | StacksAsked
OfSnapshots = Offered | Saved | Written | WantsToLeave
AgentEvent = Joined | State | Watched | Leaving | Exited | OfSnapshots | Asked | Surveyed


class Report(NamedTuple):
    agent: str
    serial: int  # rises with each, so that a duplicate can be told
    event: AgentEvent


class Tick(NamedTuple):
    """A beat has passed, and every report that had arrived has been handed over."""


class Heard(NamedTuple):
    """The agent's output arrives, so it lives, even if its beat is behind that output."""

    agent: str


class LinkLost(NamedTuple):
    agent: str
    host: str
    why: str
    may_live: bool = False  # only the connection is known to have ended


class StopAsked(NamedTuple):
    cause: Cause
    signal: int


class SignalAsked(NamedTuple):
    signal: int


Event = Report | Tick | Heard | LinkLost | StopAsked | SignalAsked | StacksAsked | Asked
