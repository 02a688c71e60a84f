"""This process's cgroups, in version 1 or 2, and the memory that they and the machine have left."""

from __future__ import annotations

import os
from typing import NamedTuple

from nodelaunch.system.files import read_fields, read_text

_LARGEST_RESERVE = 8 << 30


def cgroup_folders(controller: str, root: str = "") -> list[str]:
    """Its own and all above it: Slurm sets a limit on the job, some levels above the task, and a
    container may be shown its own cgroup as the root of the mount.
    """
    folders = []
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{root}/sys/fs/cgroup" + (f"/{controller}" if controllers else "")
            parts = group.rstrip("/").split("/")
            folders += [mount + "/".join(parts[:depth]) for depth in range(len(parts), 0, -1)]
    return folders


def read_cpu_quota(root: str = "") -> int | None:
    """In CPUs, rounded up."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        words = read_text(f"{folder}/cpu.max").split()
        quota, period = words or (
            read_text(f"{folder}/cpu.cfs_{n}_us") for n in ("quota", "period")
        )
        if quota.isdecimal() and period.isdecimal():
            quotas.append(-(-int(quota) // int(period)))
    return min(quotas, default=None)


class Memory(NamedTuple):
    oom_kills: int | None  # A running count; None if it cannot be read.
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


def read_headroom(root: str = "") -> float:
    """The bytes that can be used, with a tenth of the machine or of a cgroup's limit kept back.
    Negative when less than that is free.
    """
    info = read_fields(f"{root}/proc/meminfo")
    levels = []
    if "MemAvailable" in info:
        free, total = (int(info[name].split()[0]) << 10 for name in ("MemAvailable", "MemTotal"))
        levels.append((free, total))
    for folder in cgroup_folders("memory", root):
        is_v2 = os.path.exists(f"{folder}/memory.max")
        files = ("max", "current") if is_v2 else ("limit_in_bytes", "usage_in_bytes")
        limit, used = (read_text(f"{folder}/memory.{name}") for name in files)
        if limit.isdigit() and used.isdigit():
            words = read_text(f"{folder}/memory.stat").split()
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            caches = (f"{'' if is_v2 else 'total_'}{age}_file" for age in ("active", "inactive"))
            reclaimable = sum(stat.get(name, 0) for name in caches)
            levels.append((int(limit) - int(used) + reclaimable, int(limit)))
    margins = (free - min(total // 10, _LARGEST_RESERVE) for free, total in levels)
    return min(margins, default=float("inf"))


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
