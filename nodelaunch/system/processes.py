"""Processes, as /proc shows them.

psutil could read the same, but an agent must also run in a container that has only Python.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from nodelaunch.system.files import list_folder, read_fields, read_text

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash", "busybox")


class Process(NamedTuple):
    """A pid and its start time name one process for as long as the machine is up."""

    pid: int
    started: int
    parent: int = 0
    group: int = 0
    state: str = ""
    name: str = ""

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


def read_process(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, rest = file.read().rpartition(b")")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = rest.split()
    if len(fields) < 20:
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    return Process(pid, int(fields[19]), int(fields[1]), int(fields[2]), fields[0].decode(), name)


def command_line(pid: int) -> list[str]:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return []


def cpu_seconds(pid: int) -> float:
    """With those of the children that it has waited for."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def is_alive(process: Process) -> bool:
    now = read_process(process.pid)
    return now is not None and now.started == process.started and now.state not in "ZX"


def all_processes() -> list[Process]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in map(read_process, pids) if process]


def catches(pid: int, signum: int) -> bool:
    """Whether the process has a handler for the signal."""
    return _is_in_mask(pid, "SigCgt", signum)


def ignores(pid: int, signum: int) -> bool:
    return _is_in_mask(pid, "SigIgn", signum)


def _is_in_mask(pid: int, name: str, signum: int) -> bool:
    mask = read_fields(f"/proc/{pid}/status").get(name, "0")
    return bool(int(mask, 16) >> (signum - 1) & 1)


def child_pids(pid: int) -> list[int]:
    return list(_child_finder()(pid))


def descendants(pid: int, without: Collection[int] = ()) -> list[Process]:
    """Everything below `pid`, parents first, without the subtrees of `without`."""
    children_of = _child_finder()
    found: list[Process] = []
    parents = [pid]
    for parent in parents:
        for child in children_of(parent):
            process = None if child in without else read_process(child)
            # The parent is checked again, as the pid may have been reused since it was listed.
            if process and process.parent in (parent, pid):
                found.append(process)
                parents.append(child)
    return found


def _child_finder() -> Callable[[int], Iterable[int]]:
    if os.path.exists("/proc/thread-self/children"):
        return _listed_children
    by_parent: dict[int, list[int]] = {}  # kernels without CONFIG_PROC_CHILDREN
    for process in all_processes():
        by_parent.setdefault(process.parent, []).append(process.pid)
    return lambda pid: by_parent.get(pid, ())


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    for thread in list_folder(f"/proc/{pid}/task"):
        try:
            with open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                children.extend(map(int, file.read().split()))
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
    return children


def is_shell(process: Process) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in _SHELLS
    except OSError:
        return False


def outlives(process: Process, signum: int) -> bool:
    return catches(process.pid, signum) or ignores(process.pid, signum)


def commands_of(shell: Process, background: bool) -> list[Process]:
    """What a shell is running, through any shells that it has started. Empty for other programs.

    A shell runs its trap only once its foreground command has ended, so it cannot pass a signal on
    to that one. Those in the background it can, and it starts them with SIGQUIT ignored.
    """
    can_tell = signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN
    found: list[Process] = []
    for child in filter(None, map(read_process, child_pids(shell.pid) if is_shell(shell) else ())):
        if is_shell(child):
            found += commands_of(child, background)
        elif background or not (can_tell and ignores(child.pid, signal.SIGQUIT)):
            found.append(child)
    return found


def inherited_environment() -> dict[str, str]:
    """The environment as it was given to us: in the C locale, Python adds an LC_CTYPE."""
    environ = dict(os.environ)
    try:
        with open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
    except OSError:
        return environ
    environ.pop("LC_CTYPE", None)
    if given:
        environ["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return environ
