"""What ranks, agents and the coordinator say about snapshots. None of it is the state itself."""

from typing import NamedTuple

SOCKET = "snapshots-1"  # in the state folder; the number is this protocol's version


class Copy(NamedTuple):
    """A snapshot, as one rank or node has it. Of two, the greater is the newer."""

    origin: int  # the attempt that saved it: two can each have a step 100, and they differ
    step: int
    world: int  # the ranks that it is sharded over; 0 if it is replicated

    @property
    def folder(self) -> str:
        return f"step-{self.step:09}-{self.origin:x}"

    def file(self, rank: int) -> str:
        name = f"rank-{rank}-of-{self.world}" if self.world else "replicated"
        return f"{self.folder}/{name}.pt"


# From an agent to the coordinator


class Offered(NamedTuple):
    """All ranks here are in load(), and can have these."""

    attempt: int
    turn: int
    first_rank: int
    size: int  # of the world
    in_memory: tuple[Copy, ...]
    on_disk: tuple[Copy, ...]
    misfits: tuple[Copy, ...]  # sharded over another number of ranks
    has_group: bool  # a process group


class Saved(NamedTuple):
    """Steps of this attempt; -1 for none."""

    attempt: int
    held: int = -1  # by every rank here
    furthest: int = -1  # that any has begun
    void: int = -1  # up to here, what is not complete yet never will be
    complete: int = -1  # as far as this node has been told
    urgency: int = 0  # rises with each warning signal


# From the coordinator to the agents


class Resume(NamedTuple):
    turn: int
    action: str  # "use" it; first "read" it from disk, or "fetch" it from `source`; or "refuse"
    copy: Copy | None = None
    source: int = 0  # a rank
    whence: str = "memory"  # these three are for the user
    lost: int | None = None  # steps that were begun after it; None if that was in another job
    why_older: str = ""


class Commit(NamedTuple):
    complete: int = -1  # every rank holds it, so none may overwrite it
    void: int = -1
    write: int = -1  # to disk


# From a rank to its agent, which answers the first three with a Grant


class Offer(NamedTuple):
    local_rank: int
    on_disk: tuple[Copy, ...]
    has_group: bool


class Begin(NamedTuple):
    local_rank: int
    step: int
    is_replicated: bool


class Reserve(NamedTuple):
    local_rank: int
    size: int


class End(NamedTuple):
    local_rank: int
    is_whole: bool


class Grant(NamedTuple):
    """With a `buffer`, its descriptor comes too."""

    buffer: int | None = None
    problem: str = ""
    resume: Resume | None = None
    must_fill: bool = False


class Welcome(NamedTuple):
    """The agent's first words."""

    folder: str
    problem: str = ""  # why it holds no snapshots


class SnapshotHistory(NamedTuple):
    """What the coordinator keeps from one attempt to the next."""

    furthest: int = -1  # in the last attempt that saved
    resumed: int = -1
    strikes: int = 0  # attempts in a row that have failed and completed no step
    trap: int = -1  # the step that it has gone back from, until it gets past that
    floor: int = -1  # and how far back
    write_due: float | None = None
