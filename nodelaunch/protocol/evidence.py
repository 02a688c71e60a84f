"""What an agent can tell about its ranks and its node."""

import math
from typing import NamedTuple


class Sample(NamedTuple):
    """Of one rank's collectives, as worker/sampler.py writes it. Times are monotonic."""

    finished: float = 0  # how many
    finished_at: float = 0.0
    waiting_since: float = 0.0  # 0 unless it is in one
    work: float = -1.0  # the share of its time that it spends outside them; negative if unknown
    taken_at: float = 0.0  # it stands still while the rank holds the GIL
    waited_at: float = 0.0  # when it was last seen in one, or in a send or a receive
    transfers: float = 0.0  # of its time outside collectives, the share in sends and receives
    first_line: float = 0  # numbers for the three lines where it works most; 0 for none
    second_line: float = 0
    third_line: float = 0


class Progress(NamedTuple):
    """Lengths of time on the agent's own clock, measured at the ranks' pipes."""

    attempt: int
    quiet_for: float  # since any output, collective or heartbeat, or an excuse
    unexcused_for: float  # since the start, a stalled reader, Ctrl-Z or a debugger
    has_shown_any: bool
    late_ranks: tuple[int, ...] = ()  # they call heartbeat(), and are overdue
    late_for: float = math.inf  # the longest of those
    stalled_for: float = 0.0  # as quiet_for, but output does not count
    waited_for: float = 0.0  # the longest that a rank has been in one collective
    idle_for: float = 0.0  # since any other rank used the CPU or a disk
    collectives: int = 0  # that have finished
    work: tuple[tuple[int, float], ...] = ()  # ranks, each with its share as in Sample
    lines: tuple[tuple[int, tuple[int, ...]], ...] = ()  # the same, each with its lines
    has_transfers: bool = False  # a rank waits much in sends and receives, as in a pipeline


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Call(NamedTuple):
    """One collective, as one rank has recorded it."""

    number: int  # within its process group; 0 for a send or a receive
    name: str
    elements: int
    dtype: str
    waited: float | None = None  # None once it has finished
    is_unusual: bool = False  # the rank has never made this call after the one before it
    peer: int | None = None  # of a send or a receive
    is_started: bool | None = None  # by the GPU. None under gloo, and False unless it is timed


class Group(NamedTuple):
    """A process group, as one rank has seen it."""

    name: str
    spans: tuple[tuple[int, int, int], ...]  # its ranks, as the arguments of ranges
    entered: int  # the number of the last collective that this rank has called
    calls: tuple[Call, ...] = ()  # those around the first that has not finished
    idle_for: float | None = None  # since the last of its calls
    backend: str = ""  # a group with two has one of these for each
    has_transfers: bool = False

    @property
    def ranks(self) -> list[int]:
        return [rank for span in self.spans for rank in range(*span)]


class Child(NamedTuple):
    """A process that a rank has started with multiprocessing."""

    pid: int
    state: str
    frames: tuple[Frame, ...]

    @property
    def is_loader_worker(self) -> bool:
        return any(frame.function == "_worker_loop" for frame in self.frames)


class Stack(NamedTuple):
    rank: int
    state: str  # as ps shows it; X once it has exited
    frames: tuple[Frame, ...]  # of the main thread, innermost first
    native: tuple[str, ...] = ()
    host: str = ""
    children: tuple[Child, ...] = ()
    groups: tuple[Group, ...] | None = None  # None without the Flight Recorder

    @property
    def in_debugger(self) -> bool:
        return any(frame.file.endswith(("/pdb.py", "/bdb.py")) for frame in self.frames)


class Symptom(NamedTuple):
    """Something that a look at the node has found."""

    # "note": the program's doing, or no reason to leave this node
    # "fault": the node is better left out, for as long as this lasts
    # "damage": the same, for the rest of the job
    # "fatal": as damage, and a restart on this node is of no use
    level: str
    text: str


class Checkup(NamedTuple):
    """One look at the node. The next compares what it sees with this."""

    symptoms: tuple[Symptom, ...] = ()
    gpus: tuple[tuple[str, int], ...] = ()  # PCI addresses, each with its uncorrected ECC errors
    ports: tuple[str, ...] = ()  # of InfiniBand, that have been up at any look
    kernel_line: int = -1  # the number of the last one in the kernel's log
    others_gpus: tuple[str, ...] = ()  # the addresses of those that no rank of this job has
