"""What an agent can tell about its ranks and its node, and where a stack is, in a few words."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nodelaunch.wording import name_hosts

_MOST_SYMPTOMS = 8
_WAITING_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")


class Sample(NamedTuple):
    """One rank's collectives, as worker/sampler.py writes them. Its times are monotonic."""

    finished: float = 0  # How many collectives have finished.
    finished_at: float = 0.0
    waiting_since: float = 0.0  # When the rank entered the one that it is in; 0 if it is in none.
    work: float = -1.0  # The share of its time that it spends outside them; negative if unknown.
    taken_at: float = 0.0  # The sampler needs the GIL, so this is old while the rank holds that.
    waited_at: float = 0.0  # When the rank was last seen in a collective, a send or a receive.
    transfers: float = 0.0  # Of its time outside collectives, the share in sends and receives.
    # Hashes of the three source lines where the rank spends most time; 0 where there is none.
    first_line: float = 0
    second_line: float = 0
    third_line: float = 0


class Progress(NamedTuple):
    """One node's measurement of its ranks. Each time is a number of seconds on the agent's clock.

    A pause is *excused* while a rank cannot get on through no fault of its own: it waits for a
    slow reader, a debugger or the end of a Ctrl-Z, or it has announced the pause.
    """

    attempt: int
    quiet_for: float  # Since any rank's output, collective or heartbeat, or an excused pause.
    unexcused_for: float  # Since the attempt's start, or the end of the last excused pause.
    has_shown_any: bool  # Whether any rank has shown any progress in this attempt.
    late_ranks: tuple[int, ...] = ()  # The ranks that call heartbeat(), and are overdue with it.
    late_for: float = math.inf  # Since the last heartbeat of the most overdue of those.
    stalled_for: float = 0.0  # The same as quiet_for, but output does not count as progress.
    waited_for: float = 0.0  # The longest that any rank has been in its present collective.
    idle_for: float = 0.0  # Since any rank last used the CPU or a disk for its own work.
    collectives: int = 0  # How many have finished.
    work: tuple[tuple[int, float], ...] = ()  # Pairs of a rank and its Sample.work.
    lines: tuple[tuple[int, tuple[int, ...]], ...] = ()  # Pairs of a rank and its sampled lines.
    has_transfers: bool = False  # True if a rank is often in sends and receives, as in a pipeline.


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Call(NamedTuple):
    """One collective, as one rank has recorded it."""

    number: int  # Its place in its process group's sequence; 0 for a send or a receive.
    name: str
    elements: int
    dtype: str
    waited: float | None = None  # Seconds since the rank made the call; None once it has finished.
    is_unusual: bool = False  # True if this call has never before followed the previous one.
    peer: int | None = None  # The other rank of a send or a receive.
    # Whether the GPU has begun it. None under gloo; always False unless NCCL's timing is on.
    is_started: bool | None = None


class Group(NamedTuple):
    """A process group, as one rank has seen it."""

    name: str
    spans: tuple[tuple[int, int, int], ...]  # Its ranks, as (start, stop, step) of ranges.
    entered: int  # The number of the last collective that this rank has called.
    calls: tuple[Call, ...] = ()  # The few calls before and after the first unfinished one.
    idle_for: float | None = None  # Seconds since the rank's last call in this group.
    backend: str = ""  # A process group with two backends is reported once for each.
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
    state: str  # The letter that ps shows; X once the rank has exited.
    frames: tuple[Frame, ...]  # The main thread's, innermost first.
    native: tuple[str, ...] = ()
    host: str = ""
    children: tuple[Child, ...] = ()
    groups: tuple[Group, ...] | None = None  # None if torch's Flight Recorder gave nothing.

    @property
    def in_debugger(self) -> bool:
        return any(frame.file.endswith(("/pdb.py", "/bdb.py")) for frame in self.frames)


class Symptom(NamedTuple):
    """Something that a checkup of the node has found."""

    # "note": worth telling, but no reason to drop the node. The script may have caused it.
    # "fault": the node should be dropped for as long as the symptom lasts.
    # "damage": the node should be dropped for the rest of the job.
    # "fatal": as "damage", and a restart on this node would fail again.
    level: str
    text: str


class Checkup(NamedTuple):
    """One look at a node's hardware. The next is compared with it, to find what has changed."""

    symptoms: tuple[Symptom, ...] = ()
    gpus: tuple[tuple[str, int], ...] = ()  # Pairs of a PCI address and its uncorrected ECC errors.
    ports: tuple[str, ...] = ()  # The InfiniBand ports that were up at any checkup so far.
    kernel_line: int = -1  # The number of the last line that was in the kernel's log.
    others_gpus: tuple[str, ...] = ()  # The addresses of the GPUs that no rank of this job uses.


def describe_fault(symptoms: Sequence[Symptom]) -> str:
    """The symptoms for which a node should be dropped, in words; empty if there is none."""
    return "; ".join(symptom.text for symptom in symptoms if symptom.level != "note")


def describe_symptoms(by_host: Mapping[str, Sequence[Symptom]]) -> list[str]:
    """A line for each symptom. Faults come last, where the reader looks first."""
    hosts: dict[Symptom, list[str]] = {}
    for host, symptoms in by_host.items():
        for symptom in symptoms:
            hosts.setdefault(symptom, []).append(host)
    return [
        f"{'On' if symptom.level == 'note' else 'A fault of'} {name_hosts(hosts[symptom])}: "
        f"{symptom.text}."
        for symptom in sorted(hosts, key=lambda symptom: symptom.level != "note")[-_MOST_SYMPTOMS:]
    ]


def collective_of(stack: Stack) -> str | None:
    if stack.frames and stack.frames[0].file.endswith("/torch/distributed/distributed_c10d.py"):
        return stack.frames[0].function
    return None


def waits_for_peers(stack: Stack) -> bool:
    return any(frame.file.endswith(_WAITING_FILES) for frame in stack.frames[:1])


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost that is not a library's."""
    return next((f for f in frames if "/lib/python" not in f.file and f.file[:1] != "<"), None)


def line_of(frame: Frame) -> str:
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"


def place_of(stacks: Collection[Stack]) -> str:
    """The lines of the ranks that wait in no collective, or else those of all."""
    outside = [stack for stack in stacks if not collective_of(stack)] or stacks
    frames = (own_frame(stack.frames) or stack.frames[0] for stack in outside if stack.frames)
    return " ".join(sorted(set(map(line_of, frames)))[:8])


def without_frames(stack: Stack, is_one: bool = True) -> str:
    """Empty if it has frames that say more than its state."""
    be, have = ("is", "has") if is_one else ("are", "have")
    if stack.state in "Tt":
        return f"{be} stopped by a signal or a tracer"
    if stack.frames:
        return ""
    known = {"D": f"{be} in uninterruptible I/O", "X": f"{have} exited", "?": "gave no answer"}
    return known.get(stack.state, "gave no Python stack")


def whereabouts(stack: Stack) -> str:
    """Of one rank, with the DataLoader worker that it waits for."""
    if state := without_frames(stack):
        return state
    if collective := collective_of(stack):
        return f"waits in {collective}"
    place = f"is at {line_of(own_frame(stack.frames) or stack.frames[0])}"
    if any("/utils/data/dataloader.py" in frame.file for frame in stack.frames):
        for child in stack.children:
            if child.state in "Tt":
                return f"{place}, while its DataLoader worker (pid {child.pid}) is stopped"
            if child.is_loader_worker and (frame := own_frame(child.frames)):
                return f"{place}, while its DataLoader worker is at {line_of(frame)}"
    return place
