"""What ranks, agents and the coordinator say about snapshots. None of it is the state itself."""

import re
from typing import NamedTuple

SOCKET = "snapshots-2"  # in the state folder; the number is this protocol's version


class Run(NamedTuple):
    """What tells one training run from another. Its arguments do not: --steps may well change."""

    script: str  # an absolute path; or a module, a function or a command
    role: str = ""
    task: str = ""  # of an array

    @property
    def subfolders(self) -> list[str]:
        role = re.sub(r"[^\w-]", "_", self.role)
        return list(filter(None, (self.task and f"task-{self.task}", role)))


class Copy(NamedTuple):
    """Names one snapshot. Of two in the same lineage, the greater is the newer."""

    origin: int  # new with each attempt and each load: two can each have a step 100 that differs
    step: int
    repeat: int = 0  # how often the script had saved this step before
    world: int = 0  # the number of ranks that it is sharded over; 0 if it is replicated

    def __bool__(self) -> bool:
        return self.step >= 0

    @property
    def folder(self) -> str:
        name = f"step-{self.step:09}-{self.origin:x}"
        return f"{name}.{self.repeat}" if self.repeat else name

    def file(self, rank: int) -> str:
        return f"rank-{rank}-of-{self.world}.pt" if self.world else "replicated.pt"


NO_COPY = Copy(-1, -1)  # false, and older than any other


class Lineage(NamedTuple):
    """Where the snapshots of one origin come from."""

    ancestors: tuple[Copy, ...] = ()  # for each earlier origin, the last copy that was built on
    source: str = ""  # the --resume_from that the first of them started from
    unloaded_since: int = 0  # the origin that saved without calling load(), if the first did


class Snapshot(NamedTuple):
    copy: Copy = NO_COPY
    lineage: Lineage = Lineage()
    is_in_source: bool = False  # it lies under --resume_from, and so is never written or pruned


class Stored(NamedTuple):
    """A step on disk, as one node sees it."""

    copy: Copy
    lineage: Lineage | None  # None if it has no record, as in a folder of format 1
    was_whole: bool  # or else its write has never been seen to finish
    used_by: int  # its origin, or a later one that has returned to it after a rollback
    is_in_source: bool = False
    problem: str = ""  # why this node's ranks cannot read it


class Choice(NamedTuple):
    action: str  # as in Resume; or "misfit", if the snapshot is sharded over another world
    snapshot: Snapshot = Snapshot()
    sender: int = 0
    passed_over: tuple[tuple[Copy, str], ...] = ()  # the newer ones, each with the reason


# From the coordinator to the agents


class Write(NamedTuple):
    """Each node writes its shards of this copy to disk."""

    serial: int
    copy: Copy
    writer: str  # the one agent that writes it, if it is replicated
    is_urgent: bool  # the job is waiting for it, or about to end


class Commit(NamedTuple):
    origin: int = 0  # of the saves that are being made
    complete: Copy = NO_COPY  # the job's newest state, which no save may overwrite
    floor: Copy = NO_COPY  # a copy older than this that is not complete yet never will be
    on_disk: Copy = NO_COPY
    # In the same message, so that no node learns that it may overwrite a copy before it learns
    # that it must write it.
    write: Write | None = None


class Prune(NamedTuple):
    """This copy is whole on disk. Record that, and thin out its ancestors."""

    serial: int
    copy: Copy
    used_by: int  # as in Stored; 0 unless the job has returned to it from a newer origin
    folder: str  # for the user; empty if the copy was on disk before


class Baseline(NamedTuple):
    """What the next saves build on. It comes with each Start, and with each load."""

    job: int = 0  # tells this job from any other
    lineage: Lineage = Lineage()
    commit: Commit = Commit()


class Resume(NamedTuple):
    """The answer to a round of offers. Unless it is "use" or "refuse", another round follows."""

    turn: int
    action: str  # "use" it; first "read" it from disk, or "fetch" it from `sender`; or "refuse"
    snapshot: Snapshot = Snapshot()
    sender: int = 0  # a rank
    problem: str = ""  # why it is refused
    baseline: Baseline | None = None  # with "use"
    whence: str = "memory"  # these three are for the user
    lost: int | None = None  # steps that were begun after it; None if that was in another job
    passed_over: tuple[str, ...] = ()


class Account(NamedTuple):
    """What has become of the job's state, for the closing report. A step is -1 for none."""

    step: int = -1  # the newest complete one
    step_on_disk: int = -1
    folder: str = ""  # empty if nothing was to be written
    is_own_folder: bool = False  # it is not one that --snapshot_dir has named
    problem: str = ""  # why `step` is not on disk
    skipped: int = 0
    why_skipped: str = ""
    is_partial: bool = False  # it is one node's, which cannot tell whether the others have written


class MayLeave(NamedTuple):
    """The job goes on, and needs nothing more from this agent's memory."""

    account: Account


# From an agent to the coordinator


class Offered(NamedTuple):
    """All ranks here are in load(), and can have these."""

    attempt: int
    turn: int
    first_rank: int
    size: int  # of the world
    in_memory: tuple[Copy, ...]
    on_disk: tuple[Stored, ...]
    has_group: bool  # a process group
    origins: tuple[int, ...] = ()  # of all steps in its folder, as `on_disk` has only the newest
    problem: str = ""  # why a folder could not be listed
    folder: str = ""  # the job's own, if it has one that it writes to as it runs
    source: str = ""  # --resume_from, as an absolute path


class Saved(NamedTuple):
    """How far this node's ranks have got with their saves."""

    attempt: int
    held: Copy = NO_COPY  # the newest that every rank here has finished
    begun: Copy = NO_COPY  # the newest that any has begun
    complete: Copy = NO_COPY  # as far as this node has been told; for a new coordinator
    urgency: int = 0  # rises with each warning or stop signal
    has_folder: bool = False  # one that it writes to as the job runs
    skipped: int = 0
    why_skipped: str = ""


class Written(NamedTuple):
    serial: int
    folder: str
    problem: str = ""
    folder_id: str = ""  # the same on nodes that share the folder
    is_own_folder: bool = False
    seconds: float = 0.0
    warning_time: float = 0.0  # of a submitted job


class WantsToLeave(NamedTuple):
    """The agent's ranks have stopped for good, and it would take snapshots with it."""


# From a rank to its agent, which answers the first three with a Grant


class Offer(NamedTuple):
    local_rank: int
    has_group: bool
    on_disk: tuple[Stored, ...] = ()  # local rank 0 lists the folders for its whole node
    origins: tuple[int, ...] = ()
    problem: str = ""


class Begin(NamedTuple):
    local_rank: int
    step: int
    is_replicated: bool


class Reserve(NamedTuple):
    local_rank: int
    size: int
    loaded_size: int  # of what load() would copy out of it into the host's memory


class End(NamedTuple):
    """The rank has filled the buffer that it was lent, unless there is a problem."""

    local_rank: int
    problem: str = ""


class Skipped(NamedTuple):
    local_rank: int
    why: str


class Caution(NamedTuple):
    """For the user, once for the whole node."""

    text: str


class Grant(NamedTuple):
    """With a `buffer`, its descriptor comes too."""

    buffer: int | None = None
    problem: str = ""
    is_final: bool = False  # no restart can mend the problem
    resume: Resume | None = None
    must_fill: bool = False


class Welcome(NamedTuple):
    """The agent's first words."""

    folder: str  # where this job's snapshots are on disk, if it has written any
    source: str  # --resume_from
    local_size: int
    problem: str = ""  # why it holds no snapshots


# From an agent to its helper process


class WriteOrder(NamedTuple):
    folder: str
    run: Run
    job: str
    copy: Copy
    lineage: Lineage
    buffers: tuple[tuple[int, int | None], ...]  # each rank's descriptor, if it is in memory
    is_urgent: bool


class PruneOrder(NamedTuple):
    folder: str
    copy: Copy
    used_by: int
    keep: int


# What the coordinator keeps from one attempt to the next, and hands to a successor


class Rollback(NamedTuple):
    failures: int = 0  # attempts in a row that have failed and completed no step
    limit: int = 2  # after so many, an older snapshot is tried
    likeness: str = ""  # of the last of those failures
    left: Snapshot = Snapshot()  # what the job has gone back from, until it gets past that step
    tried: int = -1  # the step that it went back to


class DiskState(NamedTuple):
    serial: int = 0  # of the latest write
    write: Write | None = None  # that is under way
    prune: Prune | None = None
    due: float = 0.0  # when the next complete snapshot is to be written
    newest: Copy = NO_COPY  # of the job's lineage, whole on disk
    secured: Copy = NO_COPY  # written or given up on, since the last attempt has ended
    folder: str = ""
    is_own_folder: bool = False
    problem: str = ""  # of the latest write
    told: tuple[str, ...] = ()  # the warnings that are given only once


class SnapshotHistory(NamedTuple):
    job: int = 0
    origin: int = 0
    lineage: Lineage = Lineage()  # of that origin
    newest: Snapshot = Snapshot()  # that is complete, or was loaded
    holders: tuple[str, ...] = ()  # the agents that have it in memory, by node rank
    needs_holders: bool = False  # other nodes cannot get it from disk
    nodes: int = 0  # the only number of nodes that can load it; 0 if any can
    resume: Resume | None = None  # the latest in this attempt
    furthest: int = -1  # the step, in the last attempt that saved
    skipped: int = 0  # saves, in the attempts before this one
    why_skipped: str = ""
    rollback: Rollback = Rollback()
    disk: DiskState = DiskState()
