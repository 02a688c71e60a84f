"""This process's cgroups, in version 1 or 2."""

from __future__ import annotations

from nodelaunch.host.files import read_text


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
