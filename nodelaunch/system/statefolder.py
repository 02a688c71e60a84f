"""The private folder in which a running job describes itself, for `stacks` and `clean`."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.system.files import (
    is_ours,
    list_folder,
    make_private,
    read_text,
    remove_folder,
    write_json,
)
from nodelaunch.system.processes import Process, is_alive

VERSION = 1


class LiveRank(NamedTuple):
    rank: int
    pid: int
    started: int
    state_file: str  # The prefix of the rank's files in the state folder.


class LiveJob(NamedTuple):
    id: str
    folder: str
    script: str
    tag: int | None  # See tag_descendants in tree.py.
    launchers: tuple[Process, ...]  # the front, then the supervisor
    ranks: tuple[LiveRank, ...] = ()
    record: str = ""  # For a job in the foreground, the folder of its job record and requests.
    has_peers: bool = False  # if so, the launcher can fetch the stacks of ranks on other hosts

    @property
    def is_running(self) -> bool:
        return any(map(is_alive, self.launchers))

    def save(self) -> None:
        with contextlib.suppress(OSError):  # the job matters more than its description
            launchers = [process.identity for process in self.launchers]
            fields = {**self._asdict(), "launchers": launchers}
            write_json(f"{self.folder}/job.json", {"version": VERSION, "place": _place(), **fields})


def _state_root(environ: Mapping[str, str]) -> str:
    # Not under TMPDIR or XDG_RUNTIME_DIR: they differ between a job and a later login.
    return os.path.abspath(environ.get("NODELAUNCH_STATE_DIR") or f"/tmp/nodelaunch-{os.getuid()}")


def _place() -> Sequence[str]:
    """Within one of these, a pid and a start time name one process."""
    boot = read_text("/proc/sys/kernel/random/boot_id")
    return [os.uname().nodename, boot, os.readlink("/proc/self/ns/pid")]


def find_jobs(environ: Mapping[str, str]) -> list[LiveJob]:
    """This user's jobs on this host: those that run, and those that were destroyed."""
    root, jobs = _state_root(environ), []
    for name in list_folder(root) if is_ours(root) else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(read_text(f"{root}/{name}/job.json"))
            if fields["version"] == VERSION and fields["place"] == _place():
                launchers = tuple(Process(*identity) for identity in fields["launchers"])
                ranks = tuple(LiveRank(*rank) for rank in fields["ranks"])
                described = (fields["id"], f"{root}/{name}", fields["script"], fields["tag"])
                more = {name: fields[name] for name in ("record", "has_peers") if name in fields}
                jobs.append(LiveJob(*described, launchers, ranks, **more))
    return jobs


def name_state_folder(environ: Mapping[str, str], id: str) -> str:
    return f"{_state_root(environ)}/{os.uname().nodename}-{id}"


def make_state_folder(path: str) -> None:
    make_private(os.path.dirname(path))
    os.mkdir(path, 0o700)
    # Held for life: systemd-tmpfiles skips a locked folder, however long the job runs.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


@contextlib.contextmanager
def own_state_folder(environ: Mapping[str, str], id: str) -> Iterator[str]:
    """For a process that, unlike an agent, cannot do without one."""
    folder = name_state_folder(environ, id)
    try:
        make_state_folder(folder)
    except OSError as error:
        problem = f"cannot use {os.path.dirname(folder)} ({error.strerror})"
        fix = "name another folder in NODELAUNCH_STATE_DIR"
        raise LaunchError(f"{problem}; {fix}", LAUNCH_FAILED) from None
    try:
        yield folder
    finally:
        remove_folder(folder)
