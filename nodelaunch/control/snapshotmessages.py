"""What ranks, agents and the coordinator say about snapshots. None of it is the state itself."""

import re
from typing import NamedTuple

SOCKET = "snapshots-3"  # In the state folder. The number is the version of a rank's messages.


class Run(NamedTuple):
    """What tells one training run from another. Its arguments do not: --steps may well change."""

    script: str  # An absolute path; or else the name of a module, a function or a command.
    role: str = ""
    task: str = ""  # Its index in a Slurm array.

    @property
    def subfolders(self) -> list[str]:
        role = re.sub(r"[^\w-]", "_", self.role)
        return list(filter(None, (self.task and f"task-{self.task}", role)))


class Copy(NamedTuple):
    """Names one snapshot. Of two in the same lineage, the greater is the newer."""

    # Each attempt and each load starts a new origin. After a rollback, two origins can each have
    # a step 100, with different weights.
    origin: int
    step: int
    repeat: int = 0  # How often the script had saved this same step before.
    world: int = 0  # The number of ranks that it is sharded over; 0 if it is replicated.

    def __bool__(self) -> bool:
        return self.step >= 0

    @property
    def folder(self) -> str:
        name = f"step-{self.step:09}-{self.origin:x}"
        return f"{name}.{self.repeat}" if self.repeat else name

    def file(self, rank: int) -> str:
        return f"rank-{rank}-of-{self.world}.pt" if self.world else "replicated.pt"


NO_COPY = Copy(-1, -1)  # It is false, and older than any other copy.


class Lineage(NamedTuple):
    """Where the snapshots of one origin come from."""

    # For each earlier origin, the copy that training went on from.
    ancestors: tuple[Copy, ...] = ()
    source: str = ""  # The --resume_from that the earliest origin started from, if any.
    unloaded_since: int = 0  # The earliest origin, if it began to save without a load(); else 0.


class Snapshot(NamedTuple):
    copy: Copy = NO_COPY
    lineage: Lineage = Lineage()
    is_in_source: bool = False  # True under --resume_from, where nothing is written or deleted.


class Stored(NamedTuple):
    """A step on disk, as one node sees it."""

    copy: Copy
    lineage: Lineage | None  # None if the step has no step.json, as in a folder of format 1.
    was_whole: bool  # False if nobody has seen the write of all its files finish.
    used_by: int  # Its own origin, or a later one that has returned to it after a rollback.
    is_in_source: bool = False
    problem: str = ""  # Why this node's ranks cannot read it; empty if they can.


class Choice(NamedTuple):
    action: str  # As in Resume; or "other_world" if it is sharded over another number of ranks.
    snapshot: Snapshot = Snapshot()
    sender: int = 0
    senders: tuple[tuple[int, int], ...] = ()
    passed_over: tuple[tuple[Copy, str], ...] = ()  # Newer copies, each with why it is unusable.


class Cost(NamedTuple):
    """What a save has taken from a rank, or from the slowest of a node's. Times are seconds."""

    stall: float = 0.0
    setup: float = 0.0  # The part of `stall` that will not recur, such as the mapping of memory.
    step_time: float = 0.0  # The mean of the steps since the save before; 0 if there was none.
    size: int = 0  # Bytes. For a node, those of all its ranks.


# From the coordinator to the agents


class Write(NamedTuple):
    """Each node writes its shards of this copy to disk."""

    serial: int
    copy: Copy
    writer: str  # For replicated state, the one agent that writes it. Empty for sharded state.
    is_urgent: bool  # True if the job waits for this write, or is about to end.
    # True if each node writes every shard that it holds, whoever's it is, as after a node's loss.
    with_guests: bool = False


class Pace(NamedTuple):
    """The steps at which `snapshot.State` saves. See pacing.py."""

    first: int
    interval: int

    def next_after(self, step: int) -> int:
        return self.first + max((step - self.first) // self.interval + 1, 0) * self.interval


class ExtraSave(NamedTuple):
    """`snapshot.State` is to save once, as soon as all ranks can."""

    id: str
    after: int | None = None  # They save at the first step above this. None until it is known.


class Replicate(NamedTuple):
    """Each node keeps a replica of its shards on so many `partners`. See replication.py."""

    round: str  # Names one start of the replicators, which are the nodes' helper processes.
    partners: int
    port: int = 0  # Of the first node's replicator. Until it is known, the rest is empty too.
    protected: Copy = NO_COPY  # The newest copy whose replicas have all arrived.
    sending: Copy = NO_COPY


class Commit(NamedTuple):
    """Which copies the agents must keep, and which they may overwrite."""

    origin: int = 0  # The origin that new saves get.
    complete: Copy = NO_COPY  # The newest copy that every rank has. No save may overwrite it.
    floor: Copy = NO_COPY  # An incomplete copy that is older than this one is abandoned.
    on_disk: Copy = NO_COPY
    # A write travels inside the Commit. Otherwise a node could learn that it may overwrite a copy
    # before it learns that it must write that copy.
    write: Write | None = None
    replicate: Replicate | None = None  # Inside the Commit for the same reason.
    pace: Pace | None = None
    extra_save: ExtraSave | None = None


class Prune(NamedTuple):
    """This copy is whole on disk. Record that, and thin out its ancestors."""

    serial: int
    copy: Copy
    # The present origin if the job has returned to this copy after a rollback; else 0.
    used_by: int
    folder: str  # To tell the user where the copy is. Empty if it was on disk before.
    may_delete: bool = True  # False before a rollback, which may need any of the older steps.


class Baseline(NamedTuple):
    """What the next saves build on. It comes with each Start, and with each load."""

    job: int = 0  # A number that no other job has.
    lineage: Lineage = Lineage()
    commit: Commit = Commit()
    requested: int = -1  # The step of `restart --step`, which must be offered however old it is.


class Resume(NamedTuple):
    """What the ranks in load() must do, now that every node has said what it has, in `Offered`.

    They "read" the snapshot from disk, "fetch" it from other nodes, or "meet" at a store so that
    they can fetch shards. After each of those they offer again, until they are to "use" it, or the
    action is to "refuse" the load.
    """

    turn: int  # Which round of `Offered` it answers, counted within the attempt.
    action: str
    snapshot: Snapshot = Snapshot()
    sender: int = 0  # The rank that sends replicated state to the nodes that lack it.
    # Pairs of a shard, and the rank that sends it. For a world of another size, that rank first
    # reads the shard if need be, and then serves it to all.
    senders: tuple[tuple[int, int], ...] = ()
    store_port: int = 0  # Of rank 0's store for the fetch.
    problem: str = ""  # Why the load is refused.
    baseline: Baseline | None = None  # Given only with "use".
    whence: str = "memory"  # Where the snapshot came from. This and the next two are for the user.
    lost: int | None = None  # The steps that must be done again; None if another job did them.
    passed_over: tuple[str, ...] = ()
    is_rollback: bool = False  # True if the job has gone back on purpose.


class SnapshotStatus(NamedTuple):
    """What has become of the job's state, for the closing report. A step is -1 for none."""

    step: int = -1  # The newest complete step.
    step_on_disk: int = -1
    folder: str = ""  # Empty if nothing had to be written.
    is_own_folder: bool = False  # True if nodelaunch chose the folder, and not --snapshot_dir.
    problem: str = ""  # Why `step` is not on disk.
    skipped: int = 0
    why_skipped: str = ""
    is_partial: bool = False  # True if only one node's shards are known to be on disk.


class MayLeave(NamedTuple):
    """The job goes on, and needs nothing more from this agent's memory."""

    snapshots: SnapshotStatus


# From an agent to the coordinator


class Held(NamedTuple):
    """The shards of one copy that are in a node's memory."""

    copy: Copy
    own: tuple[int, ...] = ()  # Each of these is in a slot of the rank with that number.
    others: tuple[int, ...] = ()


class Offered(NamedTuple):
    """All of a node's ranks are in load(). These are the snapshots that it could give them."""

    attempt: int
    turn: int
    first_rank: int
    size: int  # The world size.
    ranks: int  # On this node.
    in_memory: tuple[Copy, ...]  # Those that all of its ranks could use as they are.
    shards: tuple[Held, ...]
    on_disk: tuple[Stored, ...]
    has_group: bool  # Whether the ranks have a process group, through which they could fetch one.
    origins: tuple[int, ...] = ()  # Of all steps in the folder. `on_disk` lists only the newest.
    problem: str = ""  # Why a folder could not be listed.
    folder: str = ""  # The job's snapshot folder, if it writes to one as it runs.
    source: str = ""  # --resume_from, as an absolute path.
    is_paced: bool = False  # True for `snapshot.State` and --auto_snapshot.
    can_reshard: bool = False  # The same, but for DeepSpeed's state.
    newer_than: int = -1  # The script has its own checkpoint of this step, and wants no older one.
    store_port: int = 0  # After "meet", from the node of rank 0.
    failures: tuple[tuple[Copy, str], ...] = ()  # Copies that it could not collect, and why.


class Saved(NamedTuple):
    """How far this node's ranks have got with their saves."""

    attempt: int
    held: Copy = NO_COPY  # The newest copy that every rank of this node has finished.
    begun: Copy = NO_COPY  # The newest copy that any of them has begun.
    complete: Copy = NO_COPY  # From the last Commit, repeated for a coordinator that takes over.
    urgency: int = 0  # Rises with each warning or stop signal, after which a write is urgent.
    has_folder: bool = False  # Whether the job writes snapshots to disk as it runs.
    skipped: int = 0
    why_skipped: str = ""
    cost: Cost = Cost()  # Of `held`.
    is_paced: bool = False  # True if the saves are those of `snapshot.State`.
    reached: int = -1  # The highest step for which a rank has called `State.save`, saved or not.
    extra_save: str = ""  # The id of the ExtraSave for which the ranks are held at `reached`.
    nonfinite: int = -1  # The latest step that was not saved because its weights were not finite.


class Replicated(NamedTuple):
    """How far this node's replicator has got. The first report says that it is ready."""

    attempt: int
    round: str
    port: int = 0
    protected: Copy = NO_COPY  # As far as this node had heard before the round.
    received: Copy = NO_COPY  # The latest copy of which all replicas for this node are here.
    problem: str = ""
    lacks_memory: bool = False


class Written(NamedTuple):
    serial: int
    folder: str
    problem: str = ""
    folder_id: str = ""  # Equal on nodes that share the folder.
    is_own_folder: bool = False
    seconds: float = 0.0
    warning_time: float = 0.0  # --warning_time of a submitted job, which the write should fit into.
    shards: str = ""  # After a write `with_guests`: those on this node's disk, as a mask in hex.


class WantsToLeave(NamedTuple):
    """The agent is about to exit, and the snapshots in its memory would go with it."""


# From a rank to its agent, which answers the first four with a Grant


class Offer(NamedTuple):
    local_rank: int
    has_group: bool
    on_disk: tuple[Stored, ...] = ()  # Only local rank 0 lists the folders, for its whole node.
    origins: tuple[int, ...] = ()
    problem: str = ""
    is_paced: bool = False
    can_reshard: bool = False
    newer_than: int = -1
    store_port: int = 0


class Begin(NamedTuple):
    local_rank: int
    step: int
    is_replicated: bool
    is_paced: bool = False
    is_extra: bool = False  # True if the rank saves this step only if an ExtraSave is for it.


class Borrow(NamedTuple):
    """For a buffer with another rank's shard. With a `size`, for an empty one, to read it into."""

    local_rank: int
    copy: Copy
    shard: int
    size: int = 0


class Reserve(NamedTuple):
    local_rank: int
    size: int
    loaded_size: int  # The bytes of host memory that a load() of this state would take.


class End(NamedTuple):
    """The rank has filled the buffer that it was lent, unless there is a problem."""

    local_rank: int
    problem: str = ""
    cost: Cost = Cost()
    is_nonfinite: bool = False
    has_raised: bool = False  # The script gets the error, which is mostly that a peer has died.


class Unchecked(NamedTuple):
    """The rank has filled its buffer, and is still checking the weights in it. Should it die before
    its End, the agent checks them.
    """

    end: End
    weights: str  # Which of the buffer's tensors those are, as a mask in hex.


class Collected(NamedTuple):
    """The rank has read a shard into a borrowed buffer, or has failed to read or fetch one."""

    snapshot: Snapshot
    shard: int
    problem: str = ""


class Hello(NamedTuple):
    python: str  # The rank's interpreter, which is known to have torch.


class Restored(NamedTuple):
    """A rank's load is over. For the report, as is the next."""

    local_rank: int


class FirstStep(NamedTuple):
    """A rank's first call of `State.save`, which may save nothing."""

    local_rank: int
    step: int


class Skipped(NamedTuple):
    local_rank: int
    why: str


class Caution(NamedTuple):
    """A warning for the user. The agent shows it once, however many ranks send it."""

    text: str


class Grant(NamedTuple):
    """The agent's reply to a rank. If it names a `buffer`, that file's descriptor comes with it."""

    buffer: int | None = None
    problem: str = ""
    is_final: bool = False  # True if a restart would meet the same problem.
    resume: Resume | None = None
    must_fill: bool = False
    is_declined: bool = False  # The ExtraSave is not for this step, or is over.
    pace: Pace | None = None


class Welcome(NamedTuple):
    """What the agent tells a rank as soon as the rank has connected, with its `SharedFlags`."""

    folder: str  # Where this job's snapshots are on disk, if it has written any.
    source: str  # --resume_from
    local_size: int
    problem: str = ""  # Why this agent cannot keep snapshots; empty if it can.
    requested: int = -1  # As in Baseline.


# From an agent to its helper process


class WriteOrder(NamedTuple):
    folder: str
    run: Run
    job: str
    copy: Copy
    lineage: Lineage
    buffers: tuple[tuple[int, int | None], ...]  # Pairs of a rank and its buffer's descriptor.
    is_urgent: bool
    with_guests: bool = False


class PruneOrder(NamedTuple):
    folder: str
    copy: Copy
    used_by: int
    keep: int | None  # None to delete nothing.


# What the coordinator keeps from one attempt to the next, and hands to a successor


class Fault(NamedTuple):
    """The latest failure by --fail_on. A step is -1 for none."""

    reached: int = -1  # The step at which it came.
    below: int = -1  # The next load must get an earlier step than this.
    tried: int = -1  # The step that the job then went back to.


class Rollback(NamedTuple):
    failures: int = 0  # Attempts in a row that have failed without completing a new step.
    limit: int = 2  # After so many failures, an older snapshot is tried.
    signature: str = ""  # Of the last of those failures.
    # The snapshot that the job went back from, until it passes that step.
    left: Snapshot = Snapshot()
    tried: int = -1  # The step that the job went back to.
    fault: Fault = Fault()
    requested: int = -1  # The step that the owner wants the next load to get.
    is_final: bool = False  # True if the job has gone back for good, and not on a guess.


class DiskState(NamedTuple):
    serial: int = 0  # Of the latest write.
    write: Write | None = None  # The write that is under way.
    prune: Prune | None = None
    due: float = 0.0  # When the next complete snapshot is to be written.
    newest: Copy = NO_COPY  # The newest copy of the job's lineage that is whole on disk.
    tried: Copy = NO_COPY  # The copy whose write has been ordered since the last attempt ended.
    folder: str = ""
    is_own_folder: bool = False
    problem: str = ""  # Why the latest write has failed.
    told: tuple[str, ...] = ()  # The names of the warnings that have been given, each only once.


class SnapshotHistory(NamedTuple):
    job: int = 0
    origin: int = 0
    lineage: Lineage = Lineage()  # The lineage of `origin`.
    newest: Snapshot = Snapshot()  # The newest that is complete, or else the one that was loaded.
    holders: tuple[str, ...] = ()  # The agents that have `newest` in memory, by node rank.
    needs_holders: bool = False  # True once other nodes have failed to get `newest` from disk.
    protected: Copy = NO_COPY  # The newest copy that has had all of its replicas.
    is_resharded: bool = False  # True if `newest` is of another world than its holders had.
    can_reshard: bool = True  # As the ranks have said in their latest load.
    nodes: int = 0  # The only number of nodes that can load `newest`; 0 if any can.
    resume: Resume | None = None  # The latest of this attempt.
    furthest: int = -1  # The highest step that a rank had begun to save, in earlier attempts.
    skipped: int = 0  # The saves that became no snapshot, in earlier attempts.
    why_skipped: str = ""
    rollback: Rollback = Rollback()
    disk: DiskState = DiskState()
