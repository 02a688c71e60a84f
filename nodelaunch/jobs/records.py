"""Job records: how a user's submitted and detached jobs are found again."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.host.files import list_folder, read_text
from nodelaunch.system.files import make_private, write_json
from nodelaunch.wording import plain_name, quoted

VERSION = 1


class Record(NamedTuple):
    kind: str  # "slurm" or "run"; "folder", and never saved, for one that is known by that alone
    id: str
    name: str
    folder: str  # holds output.log and, at the end, status and result-*.json
    submitted: float
    tasks: tuple[int, ...] = ()  # of an array
    host: str = ""  # of a detached run, with its process
    pid: int = 0
    started: int = 0

    def save(self, environ: Mapping[str, str]) -> None:
        name = f"{self.id}-{os.path.basename(self.folder)}.json"  # Slurm's ids can come round again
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
