"""What only Slurm's controller knows about the allocation."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nodelaunch.host.programs import which


def has_uneven_gpus(environ: Mapping[str, str]) -> bool:
    """No variable tells a node how many GPUs the others have. Without scontrol, assume as many."""
    if not (scontrol := which("scontrol", environ)):
        return False
    import subprocess

    command = [scontrol, "--details", "show", "job", environ["SLURM_JOB_ID"]]
    try:
        shown = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    nodes = re.findall(r"(?m)^\s*Nodes=.* GRES=(\S*)", shown.stdout)
    return len({sum(map(int, re.findall(r"gpu[^,(]*:(\d+)\(", gres))) for gres in nodes}) > 1
