"""What the scheduler's files, or its controller, say about the allocation."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from nodelaunch.host.queries import ask
from nodelaunch.host.typedfile import read_typed_file
from nodelaunch.plan.machine import Allocation

_HOST_FILES = ("PBS_NODEFILE", "LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE")


def read_allocation(environ: Mapping[str, str]) -> Allocation:
    """The files exist on the job's first host, and maybe on no other."""
    for variable in _HOST_FILES:
        if os.path.isfile(path := environ.get(variable, "")):
            return Allocation(variable, tuple(read_typed_file(path, variable).split()))
    if words := environ.get("LSB_MCPU_HOSTS", "").split():  # "boxa 4 boxb 4"
        counts = (min(int(count), 4096) if count.isdecimal() else 1 for count in words[1::2])
        pairs = zip(words[::2], counts, strict=False)
        return Allocation("LSB_MCPU_HOSTS", tuple(host for host, n in pairs for _ in range(n)))
    hosts = tuple(environ.get("LSB_HOSTS", "").split())
    return Allocation("LSB_HOSTS" if hosts else "", hosts)


def has_uneven_gpus(environ: Mapping[str, str]) -> bool:
    """Whether this is one srun task of several, a node each, on nodes whose GPUs differ in number.

    No variable tells a node how many the others have. Without scontrol, assume as many.
    """
    count = environ.get("SLURM_STEP_NUM_NODES", "1")
    is_mixed = environ.get("SLURM_HET_SIZE", "1") != "1"  # each component asks for its own GPUs
    if is_mixed and count != "1" and environ.get("SLURM_STEP_NUM_TASKS") == count:
        return True
    is_step = {"SLURM_JOB_ID", "SLURM_GPUS_ON_NODE"} <= environ.keys() and count != "1"
    was_even = "SLURM_GPUS_PER_NODE" in environ or "SLURM_GPUS_PER_TASK" in environ
    if not is_step or was_even or environ.get("SLURM_STEP_NUM_TASKS") != count:
        return False
    job = environ["SLURM_JOB_ID"]
    if {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"} <= environ.keys():  # see slurm/script.py
        job = f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    shown = ask(["scontrol", "--details", "show", "job", job], environ)
    nodes = re.findall(r"(?m)^\s*Nodes=.* GRES=(\S*)", shown.out)
    return len({sum(map(int, re.findall(r"gpu[^,(]*:(\d+)\(", gres))) for gres in nodes}) > 1


def slurm_version(environ: Mapping[str, str]) -> tuple[int, ...]:
    """Its year and month; empty if it does not say."""
    found = re.search(r" (\d+)\.(\d+)\.", ask(["sinfo", "--version"], environ).out)
    return (int(found[1]), int(found[2])) if found else ()
