"""The coordinator's phases, the transitions between them, and what it saves for a successor."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import NamedTuple

from nodelaunch.control.commands import Dropped, Finish, Notice, Order, Prepare, Stop
from nodelaunch.control.news import Answer, JobEvent, News, Setback
from nodelaunch.control.snapshotmessages import SnapshotHistory


class Phase(str, Enum):
    FORMING = "forming"  # Waiting until enough nodes are ready for the next attempt.
    RUNNING = "running"
    STOPPING = "stopping"  # The attempt has a cause, and some nodes still run its ranks.
    SAVING = "saving"  # The job's end is decided, and waits for the last snapshot to reach disk.
    FINISHED = "finished"


TRANSITIONS = {
    (Phase.FORMING, Phase.RUNNING): "enough nodes are ready",
    (Phase.FORMING, Phase.SAVING): "the job is stopped, or can never start",
    (Phase.FORMING, Phase.FINISHED): "too few nodes came in time",
    (Phase.RUNNING, Phase.STOPPING): "the attempt has a cause",
    (Phase.RUNNING, Phase.SAVING): "every rank has succeeded",
    (Phase.STOPPING, Phase.FORMING): "all nodes have stopped, and the job restarts",
    (Phase.STOPPING, Phase.SAVING): "all nodes have stopped, and the job does not restart",
    (Phase.SAVING, Phase.FINISHED): "the newest snapshot is on disk, or cannot be written",
}


class Failure(NamedTuple):
    """One that was followed by a restart."""

    time: float
    lasted: float  # How long its attempt had run.
    status: int
    signature: str  # Equal for failures that look the same; see restarts.signature.


class NodeHistory(NamedTuple):
    """The state of `BadNodes`."""

    dropped: tuple[Dropped, ...] = ()
    streak_agent: str = ""  # The agent on whose node the latest failures began.
    streak: int = 0  # How many in a row began there.
    # Failures that have followed a rank from one node to another, and so are no node's fault.
    # Each is a rank and a signature.
    moving_failures: tuple[tuple[int | None, str], ...] = ()


class LearnedPauses(NamedTuple):
    """What --hang_timeout auto has learnt from earlier attempts."""

    longest_pause: float = 0.0  # The longest that was followed by progress.
    # Where the ranks were when they were stopped as hung, and the timeout that had passed.
    stops: tuple[tuple[str, float], ...] = ()


class Summary(NamedTuple):
    """What a new coordinator needs beyond the agents' latest reports.

    It is stored before any order that follows from it is sent. Its times are on the job's own
    clock, which starts at 0.
    """

    clock: float = 0.0
    phase: str = Phase.FORMING
    attempt: int = 0
    began: float = 0.0  # When the running attempt started.
    members: tuple[str, ...] = ()  # Of the running attempt, or else of the last one.
    agents: tuple[tuple[str, str, int | None], ...] = ()  # Each one's name, host and node rank.
    gone: tuple[str, ...] = ()
    drops: tuple[tuple[str, float], ...] = ()  # Hosts that dropped out, each with the time.
    restarts: int = 0
    failures: tuple[Failure, ...] = ()
    repeated: Prepare | Stop | Finish | None = None  # The command that is resent with each tick.
    ending: Finish | None = None  # The end that waits while the phase is SAVING.
    warned_at: float | None = None
    snapshots: SnapshotHistory = SnapshotHistory()
    nodes: NodeHistory = NodeHistory()
    pauses: LearnedPauses = LearnedPauses()
    dead_by: tuple[tuple[str, float], ...] = ()  # See Leases.dead_by.
    last_cause: str = ""
    setback: Setback | None = None
    events: tuple[JobEvent, ...] = ()  # See JobRecord.recent.
    has_ended: bool = False  # Whether the job record has its "end" event.


# What the coordinator returns to its host: an Order goes to agents, and a Summary to the store.
Decision = Order | Summary | Notice | Answer | News


def may_act_on(
    decisions: Iterable[Decision],
    save: Callable[[Summary], object],
    has_successor: Callable[[], object],
) -> bool:
    """Keeps two coordinators from acting at once. If it returns False, the caller must resign.

    A successor first claims its term, and then reads the last summary. A coordinator first saves
    its summary, and then looks for a successor, before it sends the orders that follow. So either
    the successor knows of a decision, or no agent ever hears of it.
    """
    summaries = [decision for decision in decisions if isinstance(decision, Summary)]
    if not summaries:
        return True
    save(summaries[-1])
    return not has_successor()
