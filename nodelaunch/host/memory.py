"""Evidence about memory: the OOM killer's counters, and /dev/shm."""

from __future__ import annotations

import os
from typing import NamedTuple

from nodelaunch.host.sysfs import read_text


class Memory(NamedTuple):
    oom_kills: int | None  # so far; None where they cannot be read
    counter: str  # the file that counts them
    limit: int | None  # of our cgroup
    shm_free: int
    shm_size: int


def read_memory(root: str = "") -> Memory:
    try:
        shm = os.statvfs("/dev/shm")
        free, size = shm.f_bavail * shm.f_frsize, shm.f_blocks * shm.f_frsize
    except OSError:
        free = size = 0
    for counter, limit_file in _counters(root):
        words = read_text(root + counter).split()
        if "oom_kill" in words:
            kills = int(words[words.index("oom_kill") + 1])
            limit = read_text(root + limit_file)
            known = limit.isdigit() and int(limit) < 1 << 62
            return Memory(kills, counter, int(limit) if known else None, free, size)
    return Memory(None, "", None, free, size)


def _counters(root: str) -> list[tuple[str, str]]:
    """Where to look, the most telling place first."""
    v1, v2 = [], []
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # A container may be shown its own cgroup as the root of the mount.
        for path in (group.rstrip("/"), ""):
            if "memory" in controllers.split(","):
                folder = f"/sys/fs/cgroup/memory{path}"
                v1.append((f"{folder}/memory.oom_control", f"{folder}/memory.limit_in_bytes"))
            elif not controllers:
                folder = f"/sys/fs/cgroup{path}"
                v2.append((f"{folder}/memory.events", f"{folder}/memory.max"))
    return [*v1, *v2, ("/proc/vmstat", "")]
