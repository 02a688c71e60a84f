"""Finds a job's records under a folder, and reads them as one stream of events."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodelaunch.control.causes import Precedence, claim_about_attempt
from nodelaunch.control.news import Work
from nodelaunch.errors import LaunchError
from nodelaunch.record.formats import JOB_RECORD, RANK_LOGS, RUN_RECORD, VERSION, read_cause
from nodelaunch.record.history import Event
from nodelaunch.system.files import list_folder

_PROGRESS = b'"event": "progress"'
_OF_AN_ATTEMPT = re.compile(rb'"event": ?"(?:plan|end|recovery)"')


class RecordFiles(NamedTuple):
    job: Sequence[str] = ()  # job records, in order: each coordinator's node may have one
    nodes: Sequence[str] = ()  # the nodes' log folders
    others: int = 0  # earlier jobs in the same folder

    def events(self) -> Iterator[Event]:
        if not self.job:
            yield from _from_run_records(self.nodes)
        for path in self.job:
            yield from read_job_record(path)


def find_records(folder: str) -> RecordFiles:
    """`folder` is a job's, a node's, or a --log_dir, of which the latest job is taken."""
    os.listdir(folder)  # Raises the right error for a folder that cannot be read.
    if _is_nodes(folder):
        parent = os.path.dirname(folder)
        return _of_launch(_folders_in(parent), folder)
    if not os.path.exists(record := f"{folder}/{JOB_RECORD}"):
        found = _folders_in(folder)
        return _of_launch(found, max(found, key=lambda f: _span(f)[1])) if found else RecordFiles()
    nodes = _folders_in(f"{folder}/{RANK_LOGS}")
    start = next((event for event in read_job_record(record) if event.get("event") == "start"), {})
    if not nodes and start.get("log_dir"):
        nodes = [
            each for each in _folders_in(start["log_dir"]) if _run_id(each) == start.get("run_id")
        ]
    return RecordFiles([record] if start else [record, *_job_records(nodes)], nodes)


def plans_in(node_folder: str) -> Iterator[Event]:
    for event in _read_run_record(node_folder):
        match event:
            case {"event": "plan", "time": float() | int(), "attempt": int(), "ranks": [*ranks]}:
                fields = {"rank": int, "local_rank": int, "host": str}.items()
                if all(
                    type(r) is dict and all(type(r.get(n)) is t for n, t in fields) for r in ranks
                ):
                    yield event


def _of_launch(folders: Sequence[str], one: str) -> RecordFiles:
    group = [folder for folder in folders if _run_id(folder) == _run_id(one)]
    if _run_id(one) == "none":  # The run id "none" does not tell one launch from another.
        first, last = _span(one)
        group = [f for f in group if (span := _span(f))[0] <= last and first <= span[1]]
    others = len({_run_id(folder) for folder in set(folders) - set(group)})
    shared = next(plans_in(one), {}).get("job_folder")
    job = _job_records(group) or _job_records([shared] if shared else [])
    is_partial = _run_id(one) == "none" and sum(_first(p).get("event") == "start" for p in job) > 1
    return RecordFiles([] if is_partial else job, group, others)


def _job_records(folders: Sequence[str]) -> list[str]:
    paths = [path for f in folders if os.path.exists(path := f"{f}/{JOB_RECORD}")]
    return sorted(paths, key=lambda path: _first(path).get("time", 0))


def _is_nodes(folder: str) -> bool:
    """The driver's counts as one."""
    is_drivers = folder.endswith("_driver") and os.path.basename(folder).startswith(".")
    return (
        is_drivers
        or os.path.exists(f"{folder}/{RUN_RECORD}")
        or bool(
            re.search(r"_.+-[0-9a-f]{8}$", os.path.basename(folder))
            and os.path.exists(f"{folder}/{JOB_RECORD}")
        )
    )


def _folders_in(parent: str) -> list[str]:
    return [path for name in list_folder(parent) if _is_nodes(path := f"{parent}/{name}")]


def _run_id(folder: str) -> str:
    name = os.path.basename(folder).lstrip(".")
    return name.rpartition("_")[0] or name


def _first(path: str) -> Event:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return _parse(file.readline())
    return {}


def _span(folder: str) -> tuple[float, float]:
    """The times of its first and last events. A copy of the folder has other mtimes."""
    for name in (RUN_RECORD, JOB_RECORD):
        with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb") as file:
            head = file.read(200)
            file.seek(max(file.seek(0, os.SEEK_END) - (1 << 16), 0))
            if times := re.findall(rb'"time": ?(\d+\.?\d*)', head + b"\n" + file.read()):
                return float(times[0]), max(map(float, times))
    return 0, 0


_LARGEST = 1e11  # seconds: the year 5138


def _finite(text: str) -> float:
    if not abs(number := float(text)) < _LARGEST:
        raise ValueError(text)
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _parse(line: bytes) -> Event:
    """Empty for a line that a crash or a full disk has cut short, or that is damaged."""
    try:
        event = _DECODER.decode(line.decode())
    except ValueError:
        return {}
    if not isinstance(event, dict):
        return {}
    if event.get("version", VERSION) != VERSION:
        raise LaunchError(f"a record has version {event['version']}; a newer nodelaunch reads it")
    return event


def read_job_record(path: str) -> Iterator[Event]:
    """Of a run of progress events, only the last tells anything."""
    progress = b""
    with open(path, "rb") as file:
        for line in file:
            if _PROGRESS in line[:40] and line.endswith(b"}\n"):
                progress = line
            elif line.strip():
                yield from map(_parse, filter(None, (progress, line)))
                progress = b""
    if progress:
        yield _parse(progress)


def _read_run_record(folder: str, is_brief: bool = False) -> Iterator[Event]:
    """A brief plan ends after its first rank's host. The rest is most of the file."""
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/{RUN_RECORD}", "rb") as file:
        for line in file:
            if _OF_AN_ATTEMPT.search(line, 0, 60):
                end = line.find(b', "argv": ', 0, 500) if is_brief else -1
                yield (end > 0 and _parse(line[:end] + b"}]}")) or _parse(line)


def _from_run_records(folders: Sequence[str]) -> Iterator[Event]:
    """For jobs with no job record: those of the first release, and agents with no rendezvous."""
    begins: dict[int, Event] = {}
    ends: dict[int, Event] = {}
    recoveries: dict[int, Event] = {}
    for folder in folders:
        number = -1
        for event in _read_run_record(folder, is_brief=True):
            with contextlib.suppress(LookupError, TypeError):
                if event["event"] == "plan":
                    begin = {"event": "attempt", "time": event["time"], "hosts": []}
                    number = event["attempt"]
                    begin = begins.setdefault(number, begin | {"attempt": number})
                    begin["time"] = min(begin["time"], event["time"])
                    begin["hosts"].append(sys.intern(event["ranks"][0]["host"]))
                elif event["event"] == "end":
                    ends[number] = min(event, ends.get(number, event), key=_precedence)
                else:
                    recoveries.setdefault(event["attempt"], event)
    for number, begin in sorted(begins.items()):
        if number == min(begins):
            yield {"event": "start", "time": begin["time"], "job": _run_id(folders[0])}
        yield begin
        if end := ends.get(number):
            yield _attempt_end(end, recoveries.get(number, {}), recoveries.get(number + 1, {}))
    if end := ends.get(max(begins, default=0)):
        yield end


def _precedence(end: Event) -> tuple[Precedence, float]:
    """Of the nodes' "end" events, that with the best cause counts; or with none, the latest."""
    cause = read_cause(end["cause"])
    return claim_about_attempt(cause, cause.time if cause else -end["time"])[:2]


def _attempt_end(end: Event, recovery: Event, next_recovery: Event) -> Event:
    cause, began = end["cause"], recovery.get("first_output")
    noticed = next_recovery.get("noticed") or min(
        cause["time"] if cause else end["time"], end["time"]
    )
    is_hang = cause and cause["kind"] == "hang"
    stalled = next_recovery.get("last_progress" if is_hang else "failed") or noticed
    work = Work("output", began) if began else Work()
    return end | {
        "event": "attempt_end",
        "work": work._asdict(),
        "stalled": stalled,
        "noticed": noticed,
    }
