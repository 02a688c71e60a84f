"""The steps that a job has, in memory and on disk, as `nodelaunch snapshots` shows them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from nodelaunch.control.lineage import is_ancestor, precedence
from nodelaunch.control.news import HeldStep
from nodelaunch.control.snapshotmessages import Copy, Stored
from nodelaunch.errors import LaunchError
from nodelaunch.snapshot import steps


class Listed(NamedTuple):
    copy: Copy
    where: tuple[str, ...]  # Some of "memory", "replica" and "disk".
    size: int | None
    age: float | None
    path: str = ""
    problem: str = ""
    is_left: bool = False  # True if the run has not gone on from it, as after a rollback.


def list_snapshots(folder: str, held: Sequence[HeldStep] = ()) -> list[Listed]:
    """By step. Of two with one step, the later is the one that the run has used last."""
    stored = sorted(steps.list_steps(folder), key=precedence) if folder else []
    found = {step.copy: _on_disk(folder, step) for step in stored}
    whole = [step for step in stored if not found[step.copy].problem]
    if whole and (lineage := whole[-1].lineage):
        tip = whole[-1].copy
        for step in whole[:-1]:
            is_left = bool(step.lineage) and not is_ancestor(step.copy, tip, lineage)
            found[step.copy] = found[step.copy]._replace(is_left=is_left)
    for copy, size, age, has_replicas in held:
        where = ("memory", "replica") if has_replicas else ("memory",)
        if (known := found.pop(copy, None)) and not known.problem:
            found[copy] = known._replace(where=(*where, "disk"), is_left=False)
        else:
            found[copy] = Listed(copy, where, size, age)
    return sorted(found.values(), key=lambda listed: listed.copy.step)


def _on_disk(folder: str, step: Stored) -> Listed:
    path, ranks = steps.path_of(folder, step.copy), range(step.copy.world or 1)
    stats = []
    for rank in ranks:
        with contextlib.suppress(OSError):
            stats.append(os.stat(f"{path}/{step.copy.file(rank)}"))
    age = max(time.time() - max(stat.st_mtime for stat in stats), 0) if stats else None
    size, problem = (
        sum(stat.st_size for stat in stats),
        steps.why_incomplete(path, step.copy, ranks),
    )
    return Listed(step.copy, ("disk",), size, age, path, problem)


def find_whole_step(found: Sequence[Listed], step: int) -> Listed:
    if (chosen := find_step(found, step)).problem:
        raise LaunchError(f"step {step} is incomplete: {chosen.problem}", 1)
    return chosen


def find_step(found: Sequence[Listed], step: int) -> Listed:
    """The one that `restart --step` would load."""
    if same := [each for each in found if each.copy.step == step]:
        return max(reversed(same), key=lambda each: (not each.problem, not each.is_left))
    known = ", ".join(dict.fromkeys(str(each.copy.step) for each in found))
    there = f"there are steps {known}" if found else "none has been kept"
    raise LaunchError(f"there is no snapshot of step {step}; {there}", 1)
