"""Answers the coordinator's queries about this node's ranks: their stacks, what they use, and what
may be slowing one. Each answer takes a while to find, so a child process finds it, and `then` is
called with it from the loop.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from nodelaunch.control.causes import Cause
from nodelaunch.control.events import SlownessReply
from nodelaunch.control.evidence import Stack
from nodelaunch.control.news import RankState
from nodelaunch.diagnose.blame import lost_peer
from nodelaunch.diagnose.flightrecorder import read_groups
from nodelaunch.diagnose.stacks import take_stacks
from nodelaunch.system.files import read_fields, read_text
from nodelaunch.system.memory import cgroup_folders
from nodelaunch.system.processes import cpu_seconds, descendants, read_process
from nodelaunch.system.programs import ask
from nodelaunch.system.rank import Rank
from nodelaunch.system.spawn import in_background
from nodelaunch.system.tree import Tree
from nodelaunch.wording import describe_exit

_RECENT = 20.0  # A process group with no call for so many seconds has no rank waiting in it.
_MOMENT = 0.5
_STATES = {"T": "stopped", "t": "stopped", "D": "in I/O"}
_LOOKS, _SECONDS = 50, 1.0
_NOTABLE = 0.15
# Bits of clocks_throttle_reasons.active. The others mean that it is idle, or set to a lower clock.
_POWER_CAP = 0x4
_THROTTLES = {
    _POWER_CAP: "its power cap",
    0x8: "a hardware slowdown",
    0x60: "heat",
    0x80: "a power brake",
}


class Queries:
    def __init__(self, tree: Tree, ranks: Sequence[Rank], environ: Mapping[str, str]) -> None:
        self._tree, self._ranks, self._environ = tree, ranks, environ

    def take_stacks(
        self, then: Callable[[tuple[Stack, ...]], object], failure: Cause | None = None
    ) -> None:
        """After a `failure` the restart waits for the stacks, so py-spy is not used."""

        def take() -> Sequence[Stack]:
            # An abort closes the rank's connections at once, which fails any other rank's call.
            is_abort = bool(failure and not failure.secondhand)
            ends = [rank.state() for rank in self._ranks] if failure else []
            failed = [end.rank for end in ends if is_abort or end.code or lost_peer(end)]
            live = [rank.live for rank in self._ranks]
            return take_stacks(live, self._environ, failed, may_trace=not failure)

        in_background(self._tree, take, lambda stacks: then(tuple(stacks or ())))

    def find_slowness(self, number: int, then: Callable[[SlownessReply], object]) -> None:
        """If that rank runs here: why it may be slow, and which ranks could be waiting for it."""
        if not (rank := next((rank for rank in self._ranks if rank.plan.rank == number), None)):
            return

        def find() -> SlownessReply:
            clues, is_hardware = find_clues(rank.process.pid, rank.plan.devices, self._environ)
            groups = read_groups(rank.plan.state_file, can_answer=True, has_failed=False) or ()
            in_use = tuple(g for g in groups if g.idle_for is not None and g.idle_for < _RECENT)
            return SlownessReply(number, tuple(clues), in_use or None, is_hardware)

        in_background(self._tree, find, lambda reply: then(reply or SlownessReply(number)))

    def measure(self, then: Callable[[Sequence[RankState]], object]) -> None:
        def measure() -> Sequence[RankState]:
            ranks = [
                (_state_of(rank), 0 if rank.end else rank.process.pid, rank.plan.devices)
                for rank in self._ranks
            ]
            return measure_ranks(ranks, self._environ)

        in_background(self._tree, measure, lambda states: then(states or ()))


def _state_of(rank: Rank) -> RankState:
    now, moved, waiting_since = time.monotonic(), rank.progress_at(), rank.sample().waiting_since
    steps = [mark.step for mark in (*rank.saves, *rank.beats()) if mark.step is not None]
    state = "in a collective" if 0 < waiting_since < now - 1 else "running"
    if rank.end and rank.end.code is not None:
        state = describe_exit(rank.end.code)
    step, quiet_for = steps[-1] if steps else None, now - moved if moved else None
    return RankState(rank.plan.rank, state, step, quiet_for)


def measure_ranks(
    ranks: Sequence[tuple[RankState, int, Sequence[str]]], environ: Mapping[str, str]
) -> list[RankState]:
    """Each comes with its pid, which is 0 once it has exited, and its devices."""
    families = {pid: [pid, *(p.pid for p in descendants(pid))] for _, pid, _ in ranks if pid}
    began = time.monotonic()
    before = {pid: sum(map(cpu_seconds, family)) for pid, family in families.items()}
    gpus = _read_gpus(environ) if any(devices for _, _, devices in ranks) else {}
    time.sleep(max(began + _MOMENT - time.monotonic(), 0))
    measured = []
    for state, pid, devices in ranks:
        if process := pid and read_process(pid):
            used = max(sum(map(cpu_seconds, families[pid])) - before[pid], 0)
            own = [gpus[device] for device in devices if device in gpus]
            state = state._replace(
                state=_STATES.get(process.state, state.state),
                cpu=round(used / (time.monotonic() - began), 2),
                memory=sum(map(_resident_bytes, families[pid])),
                gpu=sum(busy for busy, _ in own) / len(own) if own else None,
                gpu_memory=sum(memory for _, memory in own) if own else None,
            )
        measured.append(state)
    return measured


def _resident_bytes(pid: int) -> int:
    return int(read_fields(f"/proc/{pid}/status").get("VmRSS", "0").split()[0]) << 10


def _read_gpus(environ: Mapping[str, str]) -> dict[str, tuple[float, int]]:
    """By index and by UUID."""
    query = "--query-gpu=index,uuid,utilization.gpu,memory.used"
    answer = ask(["nvidia-smi", query, "--format=csv,noheader,nounits"], environ, timeout=4)
    return {
        name: (int(busy) / 100, int(memory) << 20)
        for *names, busy, memory in re.findall(r"(?m)^(\d+), (\S+), (\d+), (\d+)", answer.out)
        for name in names
    }


def find_clues(
    pid: int, devices: Sequence[str], environ: Mapping[str, str]
) -> tuple[list[str], bool]:
    """And whether one is the hardware's fault. Heavy work alone can bring about the others."""
    family = [pid, *(child.pid for child in descendants(pid))]
    began, queued, throttled = time.monotonic(), _time_queued(pid), _time_throttled()
    in_io = 0
    for _ in range(_LOOKS):
        in_io += any(process and process.state == "D" for process in map(read_process, family))
        time.sleep(_SECONDS / _LOOKS)
    took = time.monotonic() - began
    shares = {
        "it waits for a CPU": (_time_queued(pid) - queued) / took,
        "its cgroup's CPU quota holds it back": (_time_throttled() - throttled) / took,
        "it or its workers wait for I/O": in_io / _LOOKS,
    }
    clues = [f"{what} {min(s, 1):.0%} of the time" for what, s in shares.items() if s >= _NOTABLE]
    throttling = dict(_find_throttling(devices, environ))
    return [*throttling, *clues], any(throttling.values())


def _time_queued(pid: int) -> float:
    fields = read_text(f"/proc/{pid}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0


def _time_throttled() -> float:
    """Version 1 counts nanoseconds."""
    text = "\n".join(read_text(f"{folder}/cpu.stat") for folder in cgroup_folders("cpu"))
    found = re.findall(r"throttled_(usec|time) (\d+)", text)
    return sum(int(count) / (1e6 if unit == "usec" else 1e9) for unit, count in found)


def _find_throttling(
    devices: Sequence[str], environ: Mapping[str, str]
) -> Iterator[tuple[str, bool]]:
    if not devices:
        return
    query = "--query-gpu=index,clocks_throttle_reasons.active,clocks.sm,clocks.max.sm"
    command = ["nvidia-smi", f"--id={','.join(devices)}", query, "--format=csv,noheader,nounits"]
    rows = re.findall(r"(?m)^(\d+), 0x(\w+), (\d+), (\d+)", ask(command, environ, timeout=2).out)
    for index, mask, clock, most in rows:
        if reasons := [why for bits, why in _THROTTLES.items() if int(mask, 16) & bits]:
            clue = f"GPU {index} is throttled to {clock} of {most} MHz by {' and '.join(reasons)}"
            yield clue, reasons != [_THROTTLES[_POWER_CAP]]
