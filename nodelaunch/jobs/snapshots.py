"""Finds the snapshots of a job, or of a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nodelaunch.control.snapshotmessages import Run
from nodelaunch.errors import LaunchError
from nodelaunch.jobs.targets import Target, find_target, request
from nodelaunch.record.reading import find_records
from nodelaunch.snapshot.folder import RECORD, find_source, has_steps
from nodelaunch.snapshot.listing import Listed, list_snapshots
from nodelaunch.system.files import list_folder
from nodelaunch.wording import listed, quoted

_ANSWER_WITHIN = 30.0


def find_snapshots(word: str, environ: Mapping[str, str]) -> tuple[str, list[Listed]]:
    """The folder, which is empty text if the job has needed none, and the steps."""
    if os.path.isdir(word):
        try:
            folder = find_source(word, Run(""))
        except LaunchError:
            folder = _empty_snapshot_folder(word)
        if folder and not _is_of_running_job(word, environ):
            return folder, list_snapshots(folder)
    return snapshots_of(find_target([word], environ), environ)


def snapshots_of(target: Target, environ: Mapping[str, str]) -> tuple[str, list[Listed]]:
    is_running = target.state(environ) == "running"
    if is_running and (held := request(target, "snapshots", "", environ, _ANSWER_WITHIN).snapshots):
        folder = held.folder if os.path.isdir(held.folder) else ""
        return held.folder, list_snapshots(folder, held.steps)
    records = find_records(target.folder)
    if not (target.entry or records.job or records.nodes):
        fix = "name a job, its --log_dir or its --snapshot_dir"
        raise LaunchError(f"there is no snapshot and no job in {quoted(target.folder, 300)}; {fix}")
    events = (event for event in records.events() if event.get("event") == "snapshot_folder")
    # An earlier release did not record the folder.
    *_, folder = (f"{target.folder}/snapshots", *(str(event.get("folder")) for event in events))
    return (folder, list_snapshots(folder)) if os.path.isdir(folder) else ("", [])


def _empty_snapshot_folder(word: str) -> str:
    if inner := [name for name in list_folder(word) if has_steps(f"{word}/{name}")]:
        raise LaunchError(
            f"{quoted(word, 300)} has several runs; name one: {listed(sorted(inner))}"
        )
    return os.path.realpath(word) if os.path.exists(f"{word}/{RECORD}") else ""


def _is_of_running_job(word: str, environ: Mapping[str, str]) -> bool:
    return find_target([word], environ).state(environ) == "running"
