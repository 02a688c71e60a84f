"""Calls sbatch, squeue, sacct and scancel, and reads their answers and Slurm's job states."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.spec.variables import OF_A_RANK
from nodelaunch.system.programs import ProgramOutput, ask

WAITING = (
    *("PENDING", "CONFIGURING", "POWER_UP_NODE", "EXPEDITING", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
    *("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "LAUNCH_FAILED", "RECONFIG_FAIL", "REVOKED"),
)
RUNNING = (
    *("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "STAGE_OUT"),
    "UPDATE_DB",
)
# Where Slurm has ended the job, and the ranks saw no more than a SIGTERM.
VERDICTS = {
    "TIMEOUT": "the job reached its time limit; raise --time, or add --requeue",
    "NODE_FAIL": "one of its nodes failed; see --spare_nodes and --failure_requeues",
    "OUT_OF_MEMORY": "a process of the job ran out of host RAM; raise --mem",
    "BOOT_FAIL": "one of its nodes did not boot; submit it again",
    "DEADLINE": "the job could not end before its deadline",
    "PREEMPTED": "another job took its nodes; see --failure_requeues",
}
# While the controller lists a preempted job, it may return to the queue.
ENDED = ("COMPLETED", "FAILED", "CANCELLED", *(VERDICTS.keys() - {"PREEMPTED"}))
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OF_THE_PARENT = rf"{OF_A_RANK}|(SRUN|PMI)_\w+|ROLE_NAME|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"


class Refused(LaunchError):
    """sbatch has said no, so there is certainly no job."""


class Row(NamedTuple):
    state: str
    reason: str = ""


class Queue(NamedTuple):
    rows: dict[tuple[str, str], Row]  # by the job's id and the last word of its comment
    trouble: str = ""  # why nothing is known


def sbatch(path: str, script: str, environ: Mapping[str, str]) -> str:
    """Submit the script that is at `path`. Returns the job's id."""
    # On the command line too, or a site's SBATCH_PARTITION and the like would win over them.
    header = takewhile(lambda line: line.startswith("#SBATCH "), script.split("\n")[1:])
    options = [shlex.split(line)[1] for line in header]
    answer = ask(["sbatch", "--parsable", *options, path], _without_parent(environ), timeout=None)
    found = re.search(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", answer.out)
    found = found or re.match(r"(\d+)", answer.out)
    if found and not answer.problem:
        return found[1]
    said = " / ".join((answer.err or answer.out or answer.problem).strip().splitlines())
    error = Refused if answer.problem else LaunchError
    raise error(f"sbatch gave no job id: {said}", LAUNCH_FAILED)


def squeue(environ: Mapping[str, str]) -> Queue:
    """All of this user's jobs that the controller remembers."""
    options = ["--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}"]
    answer = _ask(["squeue", *options, "--format=%i|%T|%r|%k"], environ)
    rows = {}
    for line in answer.out.splitlines():
        if len(fields := line.split("|", 3)) == 4:
            id, state, reason, comment = fields
            rows[id, comment.rpartition(" ")[2]] = Row(state, reason)
    return Queue(rows, answer.problem)


def seconds_left(id: str, environ: Mapping[str, str]) -> float | None:
    """Until the job's time limit; None if squeue does not say."""
    left = _ask(["squeue", "--noheader", f"--jobs={id}", "--format=%L"], environ).out.strip()
    if left in ("UNLIMITED", "NOT_SET"):
        return math.inf
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def sacct(ids: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The state in the newest record of each, where the site keeps any."""
    options = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State"]
    which = [f"--user={os.getuid()}", f"--jobs={','.join(ids[-2000:])}"]
    lines = _ask(["sacct", *options, *which], environ).out.splitlines()
    return {
        id: state.partition(" ")[0].rstrip("+")
        for id, _, state in (ln.partition("|") for ln in lines)
    }


def scancel(ids: Sequence[str], environ: Mapping[str, str]) -> None:
    if problem := _ask(["scancel", "--quiet", *ids], environ).problem:
        raise LaunchError(f"{problem}; try again", LAUNCH_FAILED)


def _without_parent(environ: Mapping[str, str]) -> dict[str, str]:
    """A new job inherits nothing of a surrounding one but the site's configuration."""
    unwanted = _OF_THE_PARENT if "SLURM_JOB_ID" in environ else r"SLURM_CPU\w*"
    return {n: v for n, v in environ.items() if n in _OF_THE_SITE or not re.fullmatch(unwanted, n)}


def _ask(command: list[str], environ: Mapping[str, str]) -> ProgramOutput:
    # The user's own settings would change the output that we parse.
    defaults = ("SQUEUE_", "SCANCEL_", "SACCT_")
    answer = ask(command, {n: v for n, v in environ.items() if not n.startswith(defaults)})
    problem = answer.problem
    if "error" in answer.err.lower():  # squeue can fail and still exit with 0
        problem = answer.err.strip().partition("\n")[0]
    return ProgramOutput(problem=f"{command[0]} failed: {problem}") if problem else answer
