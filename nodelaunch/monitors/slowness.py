"""What is known of why a rank is slow. It watches the rank for a second, and blocks."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping, Sequence

from nodelaunch.host.cgroups import cgroup_folders
from nodelaunch.host.files import read_text
from nodelaunch.host.processes import descendants, read_process
from nodelaunch.host.queries import ask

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
