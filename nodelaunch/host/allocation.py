"""What only Slurm's controller knows about the allocation."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nodelaunch.host.asking import ask


def has_uneven_gpus(environ: Mapping[str, str]) -> bool:
    """Whether this is one srun task of several, a node each, on nodes whose GPUs differ in number.

    No variable tells a node how many the others have. Without scontrol, assume as many.
    """
    count = environ.get("SLURM_STEP_NUM_NODES", "1")
    is_step = {"SLURM_JOB_ID", "SLURM_GPUS_ON_NODE"} <= environ.keys() and count != "1"
    was_even = "SLURM_GPUS_PER_NODE" in environ or "SLURM_GPUS_PER_TASK" in environ
    if not is_step or was_even or environ.get("SLURM_STEP_NUM_TASKS") != count:
        return False
    shown = ask(["scontrol", "--details", "show", "job", environ["SLURM_JOB_ID"]], environ)
    nodes = re.findall(r"(?m)^\s*Nodes=.* GRES=(\S*)", shown.out)
    return len({sum(map(int, re.findall(r"gpu[^,(]*:(\d+)\(", gres))) for gres in nodes}) > 1
