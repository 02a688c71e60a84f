"""What this process holds, and how it is handed a rank."""

from __future__ import annotations

import atexit
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_GPU_RUNTIMES = ("/dev/nvidia-uvm", "/dev/kfd")


def read(path: str) -> str:
    """The file's text; empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def stamp(path: str) -> object:
    """A value that changes when the file does, or goes."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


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


def has_gpu_context() -> bool:
    """Call it once the GPU is open. Starting the driver takes no GPU memory; a context does."""
    torch = sys.modules.get("torch")
    try:
        if not torch or torch.version.hip:  # ROCm's torch cannot be asked.
            return True
        return any(map(torch._C._cuda_hasPrimaryContext, range(torch._C._cuda_getDeviceCount())))
    except (AttributeError, RuntimeError):
        return True


def threads() -> list[int]:
    return [int(thread) for thread in os.listdir("/proc/self/task")]


def children() -> list[int]:
    return [int(pid) for t in threads() for pid in read(f"/proc/self/task/{t}/children").split()]


def private_memory() -> int:
    _, resident, shared, *_ = map(int, read("/proc/self/statm").split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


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


def set_imports_aside() -> None:
    """Keeps what exists now out of garbage collections, which it makes take half a second each."""
    gc.freeze()
    atexit.register(_take_imports_back, [])


def _take_imports_back(marker: object) -> None:
    """The script's globals are among the frozen objects, and its open files are flushed only if
    they are collected in the end. A script that has frozen `marker` too has chosen otherwise.
    """
    if any(each is marker for each in gc.get_objects()):
        gc.unfreeze()


class RareCollections:
    """For imports, which make little garbage. Looking for it is a fifth of torch's import time."""

    def __enter__(self) -> None:
        self._usual = gc.get_threshold()
        self._rare = (200_000, *self._usual[1:])
        gc.set_threshold(*self._rare)

    def __exit__(self, *_: object) -> None:
        if gc.get_threshold() == self._rare:  # Otherwise an imported module has chosen its own.
            gc.set_threshold(*self._usual)
