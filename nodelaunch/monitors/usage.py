"""What each rank uses just now. It watches them for a moment, and blocks."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence

from nodelaunch.host.processes import cpu_seconds, descendants, read_process
from nodelaunch.host.queries import ask
from nodelaunch.host.sysfs import read_fields
from nodelaunch.protocol.operating import RankState

_MOMENT = 0.5
_STATES = {"T": "stopped", "t": "stopped", "D": "in I/O"}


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
