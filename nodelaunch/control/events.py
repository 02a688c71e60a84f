"""What the coordinator is told. Agents send `Report`s; its own host gives it the rest."""

from typing import NamedTuple

from nodelaunch.control.cachemessages import CacheOffer
from nodelaunch.control.causes import Cause
from nodelaunch.control.evidence import Group, Progress, Stack, Symptom
from nodelaunch.control.news import RankState, Request, Work
from nodelaunch.control.snapshotmessages import Offered, Replicated, Saved, WantsToLeave, Written

# An agent's progress through an attempt


class Joined(NamedTuple):
    """An agent's first report."""

    host: str
    node_rank: int | None = None  # None unless a flag or the scheduler has given the node one.
    ranks: int = 0
    limits: tuple[int, ...] = ()  # Flags that must be equal on all nodes; see Rendezvous.limits.
    address: str = ""  # At which other nodes can reach this one.
    endpoint_address: str = ""  # The rendezvous endpoint, as this host resolves it.
    first_rank: int = 0  # Used only in jobs where the coordinator does not assign the ranks.
    versions: str = ""  # Of Python and torch.


class Ready(NamedTuple):
    attempt: int
    port: int = 0  # A free port, for rank 0's store if this node becomes the first.
    fault: str = ""  # A hardware fault, for which the job should prefer other nodes.


class Unfit(NamedTuple):
    """The node has failed its --health_check."""

    attempt: int
    problem: str


class Started(NamedTuple):
    attempt: int


class Stopping(NamedTuple):
    attempt: int
    cause: Cause | None = None  # None if the node stops only because it was told to.
    age: float = 0.0  # Seconds since the cause began. Unlike a time, an age needs no common clock.


class Stopped(NamedTuple):
    """Nothing of the attempt runs on this node any more."""

    attempt: int
    succeeded: bool = False
    cause: Cause | None = None  # Repeated from Stopping, which this report may overtake.
    age: float = 0.0
    fates: tuple[tuple[str, tuple[int, ...]], ...] = ()  # Pairs: how ranks ended, and which did.
    stacks: tuple[Stack, ...] = ()  # Taken only if they could show that another rank is to blame.
    symptoms: tuple[Symptom, ...] = ()
    work: Work = Work()


class Leaving(NamedTuple):
    """The agent will stop its ranks and exit, for example because it has had a signal."""

    cause: Cause


class Exited(NamedTuple):
    """An agent's last report."""

    cause: Cause | None = None
    is_decided: bool = True  # False if the cause is the agent's own, and not the coordinator's.


# What an agent may report at any time


class Beat(NamedTuple):
    """The agent lives."""

    progress: Progress | None = None
    attempt: int = -1  # The attempt that `work` is about.
    work: Work | None = None


class Warned(NamedTuple):
    """Slurm's time limit is near, and the job may return to the queue."""


class Asked(NamedTuple):
    """The owner's requests that have no answer yet. They are repeated, as a report may be lost."""

    requests: tuple[Request, ...]


# Replies to the queries in commands.py


class StacksReply(NamedTuple):
    query: int
    stacks: tuple[Stack, ...]
    progress: Progress | None


class SlownessReply(NamedTuple):
    rank: int
    clues: tuple[str, ...] = ()  # Possible reasons why the rank is slow, in words.
    groups: tuple[Group, ...] | None = None  # In which the rank has recently called a collective.
    is_hardware: bool = False  # True if a clue shows a fault of the node, whatever the rank's work.


class RanksReply(NamedTuple):
    """To RanksQuery, or to SignalRanks with the ranks that have got the signal."""

    request: str
    ranks: tuple[RankState, ...]


State = Ready | Unfit | Started | Stopping | Stopped  # A newer one makes the older ones needless.
ForWatchdog = Beat | StacksReply | SlownessReply
OfSnapshots = Offered | Saved | Replicated | Written | WantsToLeave
AgentEvent = (
    Joined
    | State
    | Leaving
    | Exited
    | Warned
    | ForWatchdog
    | OfSnapshots
    | Asked
    | RanksReply
    | CacheOffer
)


class Report(NamedTuple):
    agent: str
    serial: int  # Rises with each report of this agent, so that a duplicate can be ignored.
    event: AgentEvent


# From the process that hosts the coordinator


class Tick(NamedTuple):
    """One beat has passed, and every report that had arrived has been handed over."""


class Heard(NamedTuple):
    """An agent's output has arrived. The agent lives, even if its Beat waits behind that output."""

    agent: str


class LinkLost(NamedTuple):
    agent: str
    host: str
    why: str
    may_live: bool = False  # True if only the connection is known to have ended, and not the agent.


class StopAsked(NamedTuple):
    """The user has sent the driver a signal that ends the job."""

    cause: Cause
    signal: int


class SignalAsked(NamedTuple):
    """The user has sent the driver a signal to be passed on, such as SIGUSR1 or Ctrl-Z."""

    signal: int


Event = Report | Tick | Heard | LinkLost | StopAsked | SignalAsked | Asked
