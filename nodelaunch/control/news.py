"""What the coordinator says about the job as a whole: its events, its status, and its answers to
the owner's requests.
"""

from typing import NamedTuple

from nodelaunch.control.causes import Cause
from nodelaunch.control.snapshotmessages import Copy


class Work(NamedTuple):
    """What an attempt has got done, and when.

    An agent gives the times as negative seconds before now, since the hosts' clocks may differ.
    The coordinator turns them into seconds since the epoch.
    """

    basis: str = ""  # What `began` was taken from: "step", "output", or "" if neither was seen.
    began: float = 0.0
    moved: float = 0.0  # When a rank last showed progress.
    first_step: int | None = None
    step: int | None = None
    stepped: float = 0.0  # When a rank reached `step`.
    restored: float | None = None  # When the last rank had its snapshot back.


class JobEvent(NamedTuple):
    """A line of the job record. docs/api.md says which event has which fields."""

    event: str
    time: float
    summary: str
    attempt: int | None = None
    host: str | None = None
    rank: int | None = None
    step: int | None = None
    steps_lost: int | None = None
    status: int | None = None
    cause: Cause | None = None
    hosts: tuple[str, ...] | None = None
    versions: tuple[str, ...] | None = None
    restarts_left: int | None = None
    work: Work | None = None
    stalled: float | None = None  # When the ranks stopped doing useful work.
    noticed: float | None = None  # When the coordinator learnt of that.
    from_step: int | None = None
    to_step: int | None = None
    saves_skipped: int | None = None
    out_of_time: bool | None = None
    folder: str | None = None


class RankState(NamedTuple):
    """One row of `status --watch`."""

    rank: int
    state: str = ""
    step: int | None = None
    quiet_for: float | None = None  # Seconds since the rank last showed progress.
    cpu: float | None = None  # Cores in use, by the rank and its descendants.
    memory: int | None = None  # Resident bytes of the rank and its descendants.
    gpu: float | None = None  # The share of the time that the rank's GPUs are busy.
    gpu_memory: int | None = None


class NodeState(NamedTuple):
    host: str
    state: str  # "member", "spare", "dropped", "unfit", "lost" or "left"
    ranks: tuple[RankState, ...] = ()


class Setback(NamedTuple):
    """An attempt has started from an earlier step than the job's newest complete snapshot."""

    event: str  # "rollback" or "state_lost"
    from_step: int
    to_step: int


class Status(NamedTuple):
    # As users see it: "forming", "running", "stopping" (also for SAVING) or "ended" (FINISHED).
    phase: str
    attempt: int
    restarts: int
    restarts_left: int
    last_cause: str
    quiet_for: float | None  # Seconds since any rank showed progress; None before the first has.
    step: int | None
    nodes: tuple[NodeState, ...]
    exit_status: int | None = None
    setback: Setback | None = None  # The most recent one.


class Request(NamedTuple):
    """What the owner asks of a running job, with a command such as `nodelaunch drain`."""

    id: str
    # "status", "ranks", "report", "stacks", "snapshots", "signal", "restart" or "drain"
    action: str
    argument: str = ""


class HeldStep(NamedTuple):
    """A snapshot in the nodes' memory. The size and age of one that was loaded are unknown."""

    copy: Copy
    size: int | None
    age: float | None
    has_replicas: bool


class HeldSteps(NamedTuple):
    folder: str  # Where the job's other steps are; empty if it has needed none so far.
    steps: tuple[HeldStep, ...]


class Answer(NamedTuple):
    request: str  # The request's id.
    text: str = ""
    is_done: bool = True  # False if the request was refused, or has failed.
    status: Status | None = None
    snapshots: HeldSteps | None = None


# News goes only to the process that hosts the coordinator, which writes the job record.
News = JobEvent | Status
