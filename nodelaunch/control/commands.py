"""What the coordinator tells agents. A command travels inside an `Order`."""

from typing import NamedTuple

from nodelaunch.control.cachemessages import CacheOffers
from nodelaunch.control.causes import Cause
from nodelaunch.control.news import Answer, JobEvent
from nodelaunch.control.snapshotmessages import (
    Baseline,
    Commit,
    MayLeave,
    Prune,
    Resume,
    SnapshotStatus,
)

# The course of an attempt


class Heartbeat(NamedTuple):
    """The coordinator lives. Sent once a beat."""

    is_running: bool  # False while the next attempt is being formed.
    lease: float  # An agent that hears nothing for so many seconds must stop its ranks.
    waiting_for: str = ""  # What the attempt lacks before it can start, in words.
    lost: tuple[int, ...] = ()  # The lowest few node ranks among the nodes that are lost.
    is_replaceable: bool = False  # True if other nodes may start an agent's ranks after its lease.
    is_in_doubt: bool = False  # True while a member is silent, and may soon have to be replaced.


class Prepare(NamedTuple):
    """The last attempt is over on every node. Get ready for the next."""

    last: Cause  # Why the last attempt ended.
    restarts: int = 0  # How many have been used, with this one.
    is_counted: bool = False  # Whether this attempt uses up one of --max_restarts.
    pause: float = 0.0  # Seconds to back off first.
    speaker: str = ""  # Where all agents write to one log, the only one that tells the user.
    lost: tuple[int, ...] = ()  # As in Heartbeat.
    events: tuple[JobEvent, ...] = ()  # The last attempt's, for the summary at the job's end.


class Place(NamedTuple):
    """A node's place in the world of one attempt."""

    node_rank: int
    nodes: int
    first_rank: int
    size: int
    master_addr: str
    master_port: int


class Start(NamedTuple):
    restarts: int
    place: Place | None  # None if the agent's own flags give its place.
    baseline: Baseline = Baseline()
    heartbeat: Heartbeat | None = None  # Included so that no rank runs under an outdated lease.


class Stop(NamedTuple):
    cause: Cause
    has_full_grace: bool  # True for --grace, and False for the shorter --restart_grace.
    signal: int = 0  # If the user has stopped the whole job, the signal with which they did.
    awaits_snapshot: bool = False  # True while the ranks should run on, for a last save.


class Refuse(NamedTuple):
    """The agent may not take part in the job, and must exit."""

    cause: Cause


class Dropped(NamedTuple):
    """A node that runs ranks only if the job cannot do without it."""

    agent: str
    host: str
    why: str
    # If a failure with this signature happens on another node, this node was not to blame.
    signature: str = ""
    is_sick: bool = False  # True if the node's own checkup has found a fault.
    is_used: bool | None = None  # Whether the latest attempt had it; None until one has started.
    is_drained: bool = False  # True if the owner has asked for the drop.


class Finish(NamedTuple):
    """The job is over."""

    cause: Cause | None  # None for success.
    last: Cause | None = None  # Why the last attempt ended, unless a Prepare has already said so.
    why_no_restart: str = ""
    speaker: str = ""  # As in Prepare, as are the next two.
    lost: tuple[int, ...] = ()
    events: tuple[JobEvent, ...] = ()
    dropped: tuple[Dropped, ...] = ()
    requeue: str = ""  # Why a submitted job returns to Slurm's queue; empty if it does not.
    # True if the job has gone on without a lost node, for which srun would wait for ever.
    releases_nodes: bool = False
    snapshots: SnapshotStatus = SnapshotStatus()


# Queries. Each is repeated until its replies have come.


class StacksQuery(NamedTuple):
    """Reply with each rank's stack, and its record of collectives."""

    number: int


class SlownessQuery(NamedTuple):
    """If this rank is yours, reply with clues to why it is slow."""

    rank: int


class RanksQuery(NamedTuple):
    """Reply with each rank's state and usage."""

    request: str


class SignalRanks(NamedTuple):
    """Send each rank this signal, once, and reply with those that have got it."""

    request: str
    signal: int


# Sent only once


class Signal(NamedTuple):
    """Act as if the user had sent this signal to the agent."""

    signal: int


class Alert(NamedTuple):
    """A warning, for the console and the records."""

    event: str  # The name that it has in the records.
    text: str
    agent: str = ""  # The agent that it is about, if any.
    host: str | None = None
    rank: int | None = None
    speaker: str = ""
    from_step: int | None = None  # The two steps are given for a rollback, and for lost state.
    to_step: int | None = None


Query = StacksQuery | SlownessQuery | RanksQuery | SignalRanks
AboutSnapshots = Resume | Commit | Prune | MayLeave
AboutAttempts = Heartbeat | Prepare | Start | Stop | Refuse | Finish
Command = AboutAttempts | Query | AboutSnapshots | CacheOffers | Signal | Alert | Answer


class Order(NamedTuple):
    agent: str  # The addressee; empty for all agents.
    term: int  # Rises with each new coordinator.
    serial: int  # Rises within a term.
    attempt: int
    command: Command


class Notice(NamedTuple):
    """A line for the user's console."""

    level: str
    text: str
