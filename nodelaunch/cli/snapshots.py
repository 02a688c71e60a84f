"""nodelaunch snapshots: the steps that a job has kept, and their export."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.errors import LaunchError, SnapshotError
from nodelaunch.jobs.snapshots import find_snapshots
from nodelaunch.record.formats import VERSION
from nodelaunch.snapshot.listing import Listed, find_step, find_whole_step
from nodelaunch.spec.commandflags import SnapshotsFlags
from nodelaunch.system.files import list_folder
from nodelaunch.wording import amount, duration, listed, quoted, table

HELP = """
usage: nodelaunch snapshots JOB|DIR [--json] [--step N] [--export OUT]

List the steps that a job has kept, with where each is, its size and its age.
JOB is an id, a name or a --log_dir, and DIR a snapshot folder.
--export writes one step from disk as a checkpoint of torch.distributed.checkpoint.
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(SnapshotsFlags, argv, environ)
    if len(flags.words) != 1:
        raise LaunchError("name one job or one snapshot folder; nodelaunch status lists your jobs")
    folder, found = find_snapshots(flags.words[0], environ)
    if flags.export:
        _export(_step_to_export(found, flags.step), flags.export, flags)
        return 0
    if flags.step is not None:
        find_step(found, flags.step)
        found = [each for each in found if each.copy.step == flags.step]
    if flags.json:
        steps = list(map(_fields, found))
        print(json.dumps({"version": VERSION, "folder": folder or None, "snapshots": steps}))
    elif found:
        print(table([("STEP", "WHERE", "SIZE", "AGE", "RANKS", ""), *map(_row, found)]))
        if any(each.path for each in found):
            print(f"on disk: {folder}")
    else:
        print(f"there is no snapshot in {folder}" if folder else "the job has no snapshot")
    return 0


def _fields(step: Listed) -> dict[str, object]:
    return {
        "step": step.copy.step,
        "where": step.where,
        "size_bytes": step.size,
        "age_seconds": step.age and round(step.age, 1),
        "ranks": step.copy.world or None,
        "path": step.path or None,
        "problem": step.problem or None,
        "left": step.is_left,
    }


def _row(step: Listed) -> tuple[object, ...]:
    note = "incomplete" if step.problem else "left behind" if step.is_left else ""
    size = "" if step.size is None else amount(step.size)
    age = "" if step.age is None else duration(step.age)
    return step.copy.step, ", ".join(step.where), size, age, step.copy.world or "any", note


def _step_to_export(found: list[Listed], step: int | None) -> Listed:
    on_disk = [each for each in found if each.path and not each.problem]
    chosen = None if step is None else find_whole_step(found, step)
    if (chosen and not chosen.path) or (found and not on_disk):
        fix = "nodelaunch signal JOB USR1 writes the newest, if the script can take that signal"
        raise LaunchError(f"only a step that is whole on disk can be exported; {fix}", 1)
    if not on_disk:
        raise LaunchError("there is no snapshot to export", 1)
    return chosen or [each for each in on_disk if not each.is_left][-1]


def _export(step: Listed, out: str, flags: SnapshotsFlags) -> None:
    path = os.path.abspath(out)
    if os.path.lexists(path) and (
        os.path.islink(path) or os.path.isfile(path) or list_folder(path)
    ):
        raise LaunchError(f"--export: {quoted(out, 300)} exists; name a new or empty folder")
    try:
        from nodelaunch.snapshot.export import OWN, export
    except ImportError as error:
        raise LaunchError(f"--export needs torch 2.4 or later ({error}); install it") from None
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        own = export(step.path, step.copy, path, not flags.no_weights_only)
    except SnapshotError as error:
        raise LaunchError(
            str(error).replace("weights_only=False", "--no_weights_only"), 1
        ) from None
    except (ImportError, AttributeError) as error:
        fix = "let Python find the script's classes, through PYTHONPATH"
        raise LaunchError(f"--export: cannot unpickle the state ({error}); {fix}", 1) from None
    except OSError as error:
        raise LaunchError(
            f"--export: cannot write {quoted(out, 300)} ({error.strerror})", 1
        ) from None
    if flags.json:
        print(json.dumps({"version": VERSION, "step": step.copy.step, "path": path, "own": own}))
        return
    print(f"step {step.copy.step} is exported to {out}")
    if own:
        print(f"what differs by rank is kept under {OWN}.<rank>: {listed(own)}")
