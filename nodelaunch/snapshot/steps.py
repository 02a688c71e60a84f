"""The steps in a snapshot folder. Each is a folder with the ranks' files and a record of it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable

from nodelaunch.control.snapshotmessages import Copy, Lineage, Stored
from nodelaunch.snapshot.archive import check_version
from nodelaunch.snapshot.folder import STEP_NAME, sync_folder, write_record
from nodelaunch.wording import name_ranks

RECORD, VERSION = "step.json", 2  # a folder of format 1 has no records
_REMOVED = ".removed-"


def list_steps(folder: str) -> list[Stored]:
    """`folder` may also be a single step."""
    parent, name = os.path.split(folder)
    if re.fullmatch(STEP_NAME, name):
        os.stat(folder)  # Raises the right error for a step that is missing.
        names, folder = [name], parent
    else:
        names = os.listdir(folder)
    return list(filter(None, (_read_step(folder, name) for name in names)))


def path_of(folder: str, copy: Copy) -> str:
    """`folder` is as for `list_steps`."""
    return folder if os.path.basename(folder) == copy.folder else f"{folder}/{copy.folder}"


def why_incomplete(path: str, copy: Copy, ranks: Iterable[int]) -> str:
    """Empty if these ranks have their files."""
    try:
        names = set(os.listdir(path))
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"
    if not (missing := [rank for rank in ranks if copy.file(rank) not in names]):
        return ""
    if missing[1:] and copy.world:
        return f"{path} lacks the files of {name_ranks(missing)}"
    return f"{path} lacks {copy.file(missing[0])}"


def _read_step(folder: str, name: str) -> Stored | None:
    if not (match := re.fullmatch(STEP_NAME, name)):
        return None
    path = f"{folder}/{name}"
    copy = Copy(int(match["origin"], 16), int(match["step"]), int(match["repeat"] or 0))
    # With a record that is missing or damaged, the step can be loaded and is never deleted.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(f"{path}/{RECORD}", "rb") as file:
            fields = json.load(file)
        check_version(fields["version"], VERSION, path)
        ancestors = tuple(Copy(*map(int, each)) for each in fields["ancestors"])
        lineage = Lineage(ancestors, str(fields["source"]), int(fields["unloaded_since"]))
        copy = copy._replace(world=int(fields["world"]))
        return Stored(copy, lineage, bool(fields["whole"]), int(fields["used_by"]))
    try:
        files = "\n".join(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:  # why_incomplete() reports that the step cannot be read.
        files = ""
    worlds = re.findall(r"(?m)^rank-\d+-of-(\d+)\.pt$", files)
    return Stored(copy._replace(world=int(worlds[0]) if worlds else 0), None, True, copy.origin)


def make_step(folder: str, copy: Copy, lineage: Lineage) -> None:
    """It appears together with its record, so a write that is cut off can be told from damage."""
    if os.path.isdir(path := f"{folder}/{copy.folder}"):
        return
    os.mkdir(draft := f"{folder}/.new-{os.urandom(4).hex()}")
    try:
        _record(draft, Stored(copy, lineage, False, copy.origin))
        os.rename(draft, path)
        sync_folder(folder)
    except OSError:
        if not os.path.isdir(path):  # or else another node has made it meanwhile
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def mark_whole(folder: str, copy: Copy, used_by: int = 0) -> None:
    step = _read_step(folder, copy.folder)
    if step and step.lineage:
        marked = step._replace(was_whole=True, used_by=max(step.used_by, used_by))
        if marked != step:
            _record(f"{folder}/{copy.folder}", marked)


def remove_steps(folder: str, copies: Iterable[Copy]) -> None:
    """Each is renamed first, so that one that is half removed is not taken for a damaged one."""
    for copy in copies:
        with contextlib.suppress(OSError):  # another node has been quicker
            os.rename(f"{folder}/{copy.folder}", f"{folder}/{_REMOVED}{copy.folder}")
    for name in os.listdir(folder):
        if name.startswith(_REMOVED):
            shutil.rmtree(f"{folder}/{name}", ignore_errors=True)


def _record(path: str, step: Stored) -> None:
    assert step.lineage
    fields = {"world": step.copy.world, "whole": step.was_whole, "used_by": step.used_by}
    write_record(f"{path}/{RECORD}", {"version": VERSION, **fields, **step.lineage._asdict()})
