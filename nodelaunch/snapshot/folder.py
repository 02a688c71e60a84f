"""A snapshot folder belongs to one run, and to one live job at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nodelaunch.control.snapshotmessages import Run
from nodelaunch.errors import LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.system.programs import original_path
from nodelaunch.wording import plain_name, quoted

RECORD, VERSION = "run.json", 2
STEP_NAME = r"step-(?P<step>\d+)-(?P<origin>[0-9a-f]+)(?:\.(?P<repeat>\d+))?"
_LOCK = ".lock"
# Locks that belong to an open file and not to a process, so the front and the supervisor share one.
_OFD_GETLK, _OFD_SETLK, _OFD_SETLKW = 36, 37, 38
_FLOCK = struct.Struct("hhqqi4x")


class FolderLock(NamedTuple):
    folder: str
    id: str  # Random, and stored in the folder, so nodes can tell whether they share it.
    lock: int  # a descriptor. The job holds the folder until this is closed


def identify_run(spec: Spec, task: str) -> Run:
    return Run(_script_of(spec), "" if spec.role == "default" else spec.role, task)


def _describe(run: Run) -> str:
    parts = (run.role and f"role {run.role}", run.task and f"array task {run.task}")
    return ", ".join(filter(None, (quoted(run.script, 300), *parts)))


def _script_of(spec: Spec) -> str:
    words = list(spec.words)
    if spec.module:
        return f"-m {words[0]}"
    if words[0].endswith("/nodelaunch_call.py"):  # under launch(), which names the function
        return " ".join(words[1:])
    if words[0].endswith("/slurm/replica.py"):  # before a role's own command
        words = words[2:]
    elif spec.runs_file:
        return original_path(words[0])
    # A command, such as "bash run.sh" or "python -u -m train".
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-m":
            return f"-m {following}"
        if word == "-c":
            return f"-c {zlib.crc32(os.fsencode(following)):08x}"
        if word.endswith((".py", ".sh")) and not word.startswith("-"):
            return original_path(word)
    return original_path(words[0]) if "/" in words[0] else words[0]


def find_folder(base: str, run: Run) -> str:
    """The run's own. An array task or a role has one inside `base`, unless `base` itself has steps
    that are its own, or nobody's yet.
    """
    inner = os.path.join(base, *run.subfolders)
    if inner == base or os.path.isdir(inner) or not has_steps(base):
        return inner
    record = _read_record(base)
    return base if not record or _is_owner(record, base, run) else inner


def find_source(path: str, run: Run) -> str:
    """What --resume_from names: a step, a snapshot folder, or a job's folder with one in it."""
    path = os.path.realpath(path)
    try:
        os.listdir(path)
        if re.fullmatch(STEP_NAME, os.path.basename(path)):
            return path
        own = os.path.join(path, *run.subfolders)
        for folder in (own, f"{own}/snapshots", path, f"{path}/snapshots"):
            if has_steps(folder):
                return folder
    except OSError as error:
        problem = f"cannot read {quoted(error.filename, 300)} ({error.strerror})"
    else:
        problem = f"there is no snapshot in {quoted(path, 300)}"
    raise LaunchError(f"--resume_from: {problem}; name a folder of snapshots, or one step-… in it")


def has_steps(folder: str) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return any(re.fullmatch(STEP_NAME, name) for name in os.listdir(folder))
    return False


def check_owner(folder: str, run: Run) -> None:
    """A folder with no steps has nothing to mix up, and so is anybody's."""
    record = _read_record(folder)
    if record and not _is_owner(record, folder, run) and has_steps(folder):
        owner = Run(*(str(record.get(name, "")) for name in Run._fields))
        raise LaunchError(
            f"{quoted(folder, 300)} holds the snapshots of {_describe(owner)}, and this is "
            f"{_describe(run)}; give it a --snapshot_dir of its own, and add --resume_from if it "
            f"should start from that state. If the script was only renamed, delete {RECORD} there"
        )


def claim_folder(base: str, run: Run, job: str) -> FolderLock:
    """Every agent of one `job` may claim it. Raises LaunchError if it is another's."""
    folder = find_folder(base, run)
    try:
        return claim(folder, run, job)
    except LaunchError:
        if folder == (inner := os.path.join(base, *run.subfolders)):
            raise
        return claim(inner, run, job)  # another task has just adopted `base`


def claim(folder: str, run: Run, job: str) -> FolderLock:
    os.makedirs(folder, exist_ok=True)
    with contextlib.ExitStack() as undo:
        lock = os.open(f"{folder}/{_LOCK}", os.O_RDWR | os.O_CREAT, 0o666)
        undo.callback(os.close, lock)
        # Claims take turns on the file's first byte. A job then holds a byte of its own, shared
        # among its agents, and so sees any other job as a lock before or after that byte.
        own = 2 + zlib.crc32(job.encode()) // 4
        _lock(lock, _OFD_SETLKW, fcntl.F_WRLCK, 0, 1)
        record = _read_record(folder)
        others = ((1, own - 1), (own + 1, 0))
        if any(_lock(lock, _OFD_GETLK, fcntl.F_WRLCK, *span) != fcntl.F_UNLCK for span in others):
            raise LaunchError(
                f"{quoted(folder, 300)} is in use by {record.get('holder', 'another job')}; wait "
                "for its end, or give this job another --snapshot_dir"
            )
        check_owner(folder, run)
        _lock(lock, _OFD_SETLK, fcntl.F_RDLCK, own, 1)
        if record.get("job") != job:
            record = _describe_claim(folder, run, job, record.get("id") or os.urandom(8).hex())
            write_record(f"{folder}/{RECORD}", record)
        _lock(lock, _OFD_SETLK, fcntl.F_UNLCK, 0, 1)
        undo.pop_all()
    return FolderLock(folder, str(record.get("id")), lock)


def _lock(fd: int, command: int, kind: int, start: int, length: int) -> int:
    """Returns the kind of lock that is in the way. A file system with no locks has none."""
    try:
        answer = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        return fcntl.F_UNLCK
    return int(_FLOCK.unpack(answer)[0])


def _describe_claim(folder: str, run: Run, job: str, id: str) -> dict[str, Any]:
    since = time.strftime("%Y-%m-%d %H:%M:%S")
    holder = f"a job of {_describe(run)}, on {os.uname().nodename} since {since}"
    place = {"folder": os.path.realpath(folder), "id": id}
    return {"version": VERSION, **run._asdict(), **place, "job": job, "holder": holder}


def _is_owner(record: Mapping[str, Any], folder: str, run: Run) -> bool:
    script = str(record.get("script"))
    # Outside an array, naming one task's folder is a way to go on with that task.
    if run.subfolders and (record.get("role"), record.get("task")) != (run.role, run.task):
        return False
    if script == run.script or not (os.path.isabs(script) and os.path.isabs(run.script)):
        return script == run.script
    # The project may have moved, with its snapshots or without them.
    was = os.path.relpath(script, str(record.get("folder")))
    has_moved_along = was == os.path.relpath(run.script, os.path.realpath(folder))
    has_same_name = os.path.basename(script) == os.path.basename(run.script)
    return has_moved_along or (has_same_name and not os.path.exists(script))


def _read_record(folder: str) -> dict[str, Any]:
    """Empty if there is none, as in a folder of format 1."""
    path = f"{folder}/{RECORD}"
    try:
        with open(path, "rb") as file:
            record = dict(json.load(file))
        if record["version"] <= VERSION:
            return record
        problem = f"has format {record['version']}; install a newer nodelaunch"
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, LookupError, TypeError):
        problem = "is damaged; delete it if the snapshots there are this script's"
    raise LaunchError(f"{quoted(path, 300)} {problem}")


def write_record(path: str, fields: Mapping[str, Any]) -> None:
    """It is whole on the disk when this returns, and a reader never sees a part of it."""
    draft = f"{path}.{os.urandom(4).hex()}.partial"
    try:
        with open(draft, "w") as file:
            print(json.dumps(fields), file=file, flush=True)
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    sync_folder(os.path.dirname(path))


def sync_folder(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class SnapshotFolders:
    """--snapshot_dir if there is one, or else a folder in the job's own. A job in the foreground
    has no folder, and gets one only when its state would otherwise be lost.
    """

    def __init__(self, spec: Spec, environ: Mapping[str, str], task: str, job_folder: str) -> None:
        self.run = identify_run(spec, task)
        self.source = find_source(spec.resume_from, self.run) if spec.resume_from else ""
        self.is_own = not spec.snapshot_dir
        # True if snapshots are written while the job runs.
        self.is_lasting = bool(spec.snapshot_dir or job_folder)
        self.path = self.job = ""  # until `settle`
        self._environ, self._job_folder = environ, job_folder
        self._base = os.path.abspath(spec.snapshot_dir) if spec.snapshot_dir else ""

    def check(self) -> None:
        if self._base:
            with self._explained():
                check_owner(find_folder(self._base, self.run), self.run)

    def claim(self, job: str) -> None:
        """For as long as this process or its fork lives. `job` is the same on all of its nodes."""
        self.job = job
        if self._base:
            with self._explained():
                self.path = claim_folder(self._base, self.run, job).folder

    def settle(self, job_number: int) -> None:
        """Name the folder, if --snapshot_dir has not. Its first write makes it."""
        if self.path:
            return
        self.job = self.job or f"{job_number:x}"
        parent = self._job_folder
        # Some hosts of `run` may lack the job's folder.
        if not (parent and os.access(parent, os.W_OK)):
            name = plain_name(os.path.basename(self.run.script))
            parent = f"{self._home()}/{name}-{job_number:x}"
        self.path = os.path.join(parent, "snapshots", *self.run._replace(task="").subfolders)

    def _home(self) -> str:
        jobs = "nodelaunch-jobs"
        if os.access(jobs if os.path.exists(jobs) else ".", os.W_OK):
            with contextlib.suppress(FileNotFoundError):  # the current folder has been removed
                return os.path.abspath(jobs)
        state = self._environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return f"{state}/nodelaunch/{jobs}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = quoted(error.filename or self._base, 300)
            why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            problem = f"--snapshot_dir: cannot use {path} ({why})"
            raise LaunchError(f"{problem}; name a folder that you may read and write") from None
