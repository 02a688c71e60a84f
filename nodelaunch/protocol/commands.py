"""What the coordinator decides."""

from typing import NamedTuple

from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.operating import Answer, News, Setback, Survey
from nodelaunch.protocol.snapshots import (
    Account,
    Baseline,
    Commit,
    MayLeave,
    Prune,
    Resume,
    SnapshotHistory,
)


class Heartbeat(NamedTuple):
    is_running: bool  # or the attempt is still being formed
    lease: float  # after so long a silence, the job goes on without this agent
    waiting_for: str = ""
    lost: tuple[int, ...] = ()  # the lowest node ranks of those that have fallen silent
    is_replaceable: bool = False  # when the lease ends, other nodes may take over this one's ranks


class Prepare(NamedTuple):
    """The last attempt is over everywhere. Get ready for this one."""

    last: Cause
    restarts: int
    is_counted: bool  # whether this one uses up a restart
    pause: float
    speaker: str  # the agent that tells the user, where all write to one log
    lost: tuple[int, ...] = ()


class Place(NamedTuple):
    node_rank: int
    nodes: int
    first_rank: int
    size: int
    master_addr: str
    master_port: int


class Start(NamedTuple):
    restarts: int
    place: Place | None  # None: as the agent's flags say
    baseline: Baseline = Baseline()
    heartbeat: Heartbeat | None = None  # so that no rank runs under an outdated lease


class Stop(NamedTuple):
    cause: Cause
    has_full_grace: bool  # the ranks get --grace, and not --restart_grace
    signal: int = 0  # with which the user has stopped the job


class Collect(NamedTuple):
    request: int


class Examine(NamedTuple):
    """Look for why this rank is slow."""

    rank: int


class Stacks(NamedTuple):
    """The answer to StacksAsked."""

    text: str


class Alert(NamedTuple):
    """For the user and the run record. It is sent once."""

    event: str  # its name in the record
    text: str
    agent: str = ""  # that it is about
    host: str | None = None
    rank: int | None = None
    speaker: str = ""
    from_step: int | None = None  # these two where the job has gone backwards
    to_step: int | None = None


class Dropped(NamedTuple):
    """A node that the job does better without."""

    agent: str
    host: str
    why: str
    likeness: str = ""  # of the failure that would clear it, were it to come again
    is_sick: bool = False  # by its own checkup
    is_used: bool | None = None  # all the same, in the latest attempt; None before the next
    is_drained: bool = False  # by the owner


class Signal(NamedTuple):
    signal: int


class Refuse(NamedTuple):
    cause: Cause


class Finish(NamedTuple):
    cause: Cause | None
    last: Cause | None = None  # the last attempt's, unless a Prepare has told it
    verdict: str = ""  # why there is no restart
    speaker: str = ""
    lost: tuple[int, ...] = ()
    dropped: tuple[Dropped, ...] = ()
    sick: tuple[str, ...] = ()  # the agents whose hardware it has failed on: others may do better
    releases_nodes: bool = False  # srun would wait for ever for one that it has done without
    account: Account = Account()


Watching = Collect | Examine | Stacks | Alert | Survey | Answer
OfSnapshots = Resume | Commit | Prune | MayLeave
Command = Heartbeat | Prepare | Start | Stop | Watching | Signal | Refuse | Finish | OfSnapshots


class Order(NamedTuple):
    agent: str  # empty for all
    term: int  # rises with each coordinator
    serial: int  # rises within a term
    attempt: int
    command: Command


class Failure(NamedTuple):
    time: float
    lasted: float
    status: int
    likeness: str  # equal for failures that look the same


class Blame(NamedTuple):
    dropped: tuple[Dropped, ...] = ()
    agent: str = ""  # to blame for the latest failures
    strikes: int = 0  # for how many in a row
    excuses: tuple[tuple[int | None, str], ...] = ()  # ranks, with the likeness that follows them


class Patience(NamedTuple):
    """What --hang_timeout auto has learnt."""

    longest_pause: float = 0.0  # that has ended well
    stops: tuple[tuple[str, float], ...] = ()  # where the ranks were stopped, and after how long


class Summary(NamedTuple):
    """What a successor needs beyond the agents' reports. It is stored before any order that
    follows it is sent. Times are on the job's own clock, which starts at 0.
    """

    clock: float = 0.0
    attempt: int = 0
    began: float = 0.0
    is_running: bool = False
    members: tuple[str, ...] = ()  # of the attempt that runs, or else of the last
    agents: tuple[tuple[str, str, int | None], ...] = ()  # each with its host and node rank
    gone: tuple[str, ...] = ()
    drops: tuple[tuple[str, float], ...] = ()
    restarts: int = 0
    failures: tuple[Failure, ...] = ()
    standing: Prepare | Stop | Finish | None = None  # the command that holds now
    ending: Finish | None = None  # that is held back until the job's state is on disk
    history: SnapshotHistory = SnapshotHistory()
    blame: Blame = Blame()
    patience: Patience = Patience()
    dead_by: tuple[tuple[str, float], ...] = ()  # lost agents, each with when its ranks are
    last_cause: str = ""
    setback: Setback | None = None
    has_ended: bool = False  # as far as the job record goes


class Notice(NamedTuple):
    """For the user."""

    level: str
    text: str


Decision = Order | Summary | Notice | Stacks | Answer | News
