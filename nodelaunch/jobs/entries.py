"""The entries by which a user's submitted and detached jobs are found again, and the jobs and
array tasks that the user's words name.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.system.files import list_folder, make_private, read_text, write_json
from nodelaunch.wording import plain_name, quoted

VERSION = 1


class Record(NamedTuple):
    kind: str  # "slurm" or "run"; or "folder" for a job with no entry, known only by its folder.
    id: str
    name: str
    folder: str  # holds output.log and, at the end, status and result-*.json
    submitted: float
    tasks: tuple[int, ...] = ()  # The indices of an array's tasks.
    host: str = ""  # Where a detached run's driver is; the next fields name its process.
    pid: int = 0
    started: int = 0

    def save(self, environ: Mapping[str, str]) -> None:
        # Slurm reuses job ids, so the folder is in the name too.
        name = f"{self.id}-{os.path.basename(self.folder)}.json"
        write_json(f"{records_folder(environ)}/{name}", {"version": VERSION, **self._asdict()})


def records_folder(environ: Mapping[str, str]) -> str:
    state = environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{state}/nodelaunch/jobs"


def read_records(environ: Mapping[str, str]) -> list[Record]:
    """Oldest first. One that a newer nodelaunch has written, or that is damaged, is passed over."""
    folder, records = records_folder(environ), []
    for name in list_folder(folder):
        try:
            fields = json.loads(read_text(f"{folder}/{name}"))
            if name.endswith(".json") and fields["version"] == VERSION:
                record = Record(**{key: fields[key] for key in Record._fields if key in fields})
                records.append(record._replace(tasks=tuple(record.tasks)))
        except (ValueError, TypeError, KeyError):
            continue
    return sorted(records, key=lambda record: record.submitted)


def name_job_folder(parent: str | None, name: str) -> str:
    unique = f"{plain_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return os.path.abspath(os.path.join(parent or "nodelaunch-jobs", unique))


def hold_folder(folder: str) -> None:
    """For as long as this process or a fork of it lives. Other hosts can see that."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(f"{folder}/lock.new", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        os.rename(f"{folder}/lock.new", f"{folder}/lock")


def is_abandoned(folder: str) -> bool:
    """False where we cannot tell, as on a file system whose locks stay on their host."""
    with contextlib.suppress(OSError), open(f"{folder}/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        device = os.fstat(lock.fileno()).st_dev
        mount = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .*"
        local = "(localflock|nolock|local_lock=(all|flock)|- fuse)"
        return not re.search(mount + local, read_text("/proc/self/mountinfo"))
    return False


def make_folders(folder: str, environ: Mapping[str, str]) -> None:
    """The job's own, and that of the records: before anything starts that could then be lost."""
    try:
        make_private(records_folder(environ))
        os.makedirs(folder, 0o755)  # others may read as the umask allows, but never steer the job
    except OSError as error:
        problem = f"cannot make {quoted(error.filename, 300)} ({error.strerror})"
        raise LaunchError(f"{problem}; see --job_dir and XDG_STATE_HOME") from None


class Entry(NamedTuple):
    record: Record
    task: int | None

    @property
    def id(self) -> str:
        return self.record.id if self.task is None else f"{self.record.id}_{self.task}"

    @property
    def results(self) -> str:
        return self.record.folder + ("" if self.task is None else f"/task-{self.task}")

    @property
    def log(self) -> str:
        return f"{self.record.folder}/output{'' if self.task is None else f'-{self.task}'}.log"


def entries_of(record: Record) -> list[Entry]:
    return [Entry(record, task) for task in record.tasks] or [Entry(record, None)]


def all_entries(environ: Mapping[str, str]) -> list[Entry]:
    """Oldest first."""
    return [entry for record in read_records(environ) for entry in entries_of(record)]


def named(words: Iterable[str], environ: Mapping[str, str]) -> list[Entry]:
    """Each word must name some job."""
    entries, found = all_entries(environ), []
    by_id = {entry.id: entry for entry in entries}  # A lookup, as an array has thousands of tasks.
    for word in words:
        if not (matches := [by_id[word]] if word in by_id else matching(word, entries)):
            raise LaunchError(f"you have no job {quoted(word)}; nodelaunch status lists them")
        found += matches
    return list(dict.fromkeys(found))


def matching(wanted: str, entries: Sequence[Entry]) -> list[Entry]:
    """By id, else by name, else by a regular expression that matches the whole name."""
    if by_id := [entry for entry in entries if wanted in (entry.id, entry.record.id)]:
        return [entry for entry in by_id if entry.record == by_id[-1].record]
    if by_name := [entry for entry in entries if entry.record.name == wanted]:
        return by_name
    try:
        return [entry for entry in entries if re.fullmatch(wanted, entry.record.name)]
    except (re.error, OverflowError, RecursionError) as error:
        raise LaunchError(
            f"{quoted(wanted)} is no job's id or name, and no regex ({error})"
        ) from None
