"""What this process holds, and how it is handed a rank or started afresh."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import NoReturn

_GPU_RUNTIMES = ("/dev/nvidia-uvm", "/dev/kfd")


def read(path: str) -> str:
    """The file's text; empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def open_files() -> set[str]:
    """What the descriptors other than stdio lead to: paths, "socket:[7]" and the like."""
    found = set()
    for fd in set(os.listdir("/proc/self/fd")) - {"0", "1", "2"}:
        try:  # noqa: SIM105
            found.add(os.readlink(f"/proc/self/fd/{fd}"))
        except OSError:  # closed since
            pass
    return found


def has_opened_gpu() -> bool:
    torch_cuda = sys.modules.get("torch.cuda")
    return getattr(torch_cuda, "_initialized", False) or not open_files().isdisjoint(_GPU_RUNTIMES)


def threads() -> list[int]:
    return [int(thread) for thread in os.listdir("/proc/self/task")]


def children() -> list[int]:
    return [int(pid) for t in threads() for pid in read(f"/proc/self/task/{t}/children").split()]


def has_gone_far(files_at_start: set[str]) -> bool:
    """Whether others may know of this process, so that it cannot start again unnoticed."""
    opened = open_files() - files_at_start
    return any(file.startswith("socket:") for file in opened) or bool(children())


def private_memory() -> int:
    _, resident, shared, *_ = map(int, read("/proc/self/statm").split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name, _ in before.items() ^ after.items()}


def take_stdio(fds: Sequence[int]) -> None:
    for target, fd in enumerate(fds):
        os.dup2(fd, target)
        os.close(fd)
    # Python's object for stdin remembers what kind of file it had.
    old = sys.stdin
    new = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
    new.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = new  # type: ignore[misc]


def remove_temporary_folders() -> None:
    """As at a normal exit, but without the atexit handlers, which belong to a rank."""
    if weakref := sys.modules.get("weakref"):
        weakref.finalize._exitfunc()


class Origin:
    """What an import or a script may change, and exec would not reset."""

    def __init__(self) -> None:
        self._folder, self._cpus = os.getcwd(), os.sched_getaffinity(0)
        self._ignored = {s for s in _signal.valid_signals() if _signal.getsignal(s) == 1}
        self._fds = {int(fd) for fd in os.listdir("/proc/self/fd") if _is_inheritable(int(fd))}

    def start_afresh(self, argv: Sequence[str], environ: Mapping[str, str], *keep: int) -> NoReturn:
        for child in children():
            os.kill(child, _signal.SIGKILL)
            os.waitpid(child, 0)
        remove_temporary_folders()
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd in keep or (_is_inheritable(fd) and fd not in self._fds):
                os.set_inheritable(fd, fd in keep)
        for signum in _signal.valid_signals() - self._ignored:
            if _signal.getsignal(signum) == _signal.SIG_IGN:
                _signal.signal(signum, _signal.SIG_DFL)
        _signal.alarm(0)
        os.chdir(self._folder)
        os.sched_setaffinity(0, self._cpus)
        os.execve(sys.executable, list(argv), environ)


def _is_inheritable(fd: int) -> bool:
    return os.path.lexists(f"/proc/self/fd/{fd}") and os.get_inheritable(fd)
