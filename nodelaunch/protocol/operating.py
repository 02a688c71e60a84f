"""What a job's owner asks of it, and what the coordinator says of the job as a whole."""

from typing import NamedTuple

from nodelaunch.protocol.cause import Cause


class Request(NamedTuple):
    id: str
    action: str  # "status", "ranks", "report", "signal", "restart" or "drain"
    argument: str = ""


class Asked(NamedTuple):
    """All that are unanswered. It is repeated, as it may be lost."""

    requests: tuple[Request, ...]


class Survey(NamedTuple):
    """Tell how each rank is, or else send each this signal."""

    request: str
    signal: int = 0


class RankState(NamedTuple):
    rank: int
    state: str = ""
    step: int | None = None
    quiet_for: float | None = None
    cpu: float | None = None  # cores; this and the memory are with its descendants
    memory: int | None = None
    gpu: float | None = None  # the share of the time that it is busy
    gpu_memory: int | None = None


class Surveyed(NamedTuple):
    request: str
    ranks: tuple[RankState, ...]


class NodeState(NamedTuple):
    host: str
    state: str  # "member", "spare", "dropped", "unfit", "lost" or "left"
    ranks: tuple[RankState, ...] = ()


class Setback(NamedTuple):
    """The job has started further back than it had been."""

    event: str  # "rollback" or "state_lost"
    from_step: int
    to_step: int


class Status(NamedTuple):
    phase: str  # "forming", "running", "stopping" or "ended"
    attempt: int
    restarts: int
    restarts_left: int
    last_cause: str
    quiet_for: float | None  # None before the attempt's first progress
    step: int | None
    nodes: tuple[NodeState, ...]
    exit_status: int | None = None
    setback: Setback | None = None  # the latest


class Answer(NamedTuple):
    request: str
    text: str = ""
    is_done: bool = True  # or it was refused, or has failed
    status: Status | None = None


class Work(NamedTuple):
    """What an attempt has got done. An agent gives times as seconds before now, which are
    negative, and the coordinator as seconds since the epoch.
    """

    basis: str = ""  # of `began`: "step", "output", or nothing
    began: float = 0.0
    moved: float = 0.0  # the last progress
    first_step: int | None = None
    step: int | None = None
    stepped: float = 0.0  # when it reached `step`


class JobEvent(NamedTuple):
    """A line of the job record. docs/api.md says which event has which fields."""

    event: str
    time: float
    summary: str
    attempt: int | None = None
    host: str | None = None
    rank: int | None = None
    step: int | None = None
    status: int | None = None
    cause: Cause | None = None
    hosts: tuple[str, ...] | None = None
    versions: tuple[str, ...] | None = None
    restarts_left: int | None = None
    work: Work | None = None
    stalled: float | None = None  # when the ranks stopped being of use
    noticed: float | None = None
    from_step: int | None = None
    to_step: int | None = None
    saves_skipped: int | None = None


News = JobEvent | Status  # for the process that hosts the coordinator
