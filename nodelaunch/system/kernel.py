"""The system calls that supervision rests on, among them the only one that sends signals."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal

from nodelaunch.host.processes import Process, read_process

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl: {os.strerror(ctypes.get_errno())}")


def become_subreaper() -> None:
    """Orphans below this process become its children, however they detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int, signum: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, signum)
    if os.getppid() != parent:  # it died before the request was made
        os._exit(128 + signum)


def nameless_file() -> int:
    """In memory where possible. Not by os.memfd_create, which conda's Python is built without."""
    if hasattr(_libc, "memfd_create") and (fd := _libc.memfd_create(b"nl", _MFD_CLOEXEC)) >= 0:
        return int(fd)
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def tag_descendants() -> int | None:
    """Mark every future descendant, so that it can be told even with no launcher left alive.

    The mark is a huge random value for the limit on file locks, which Linux has not enforced
    since 2.4. Unlike a variable or a session, it survives exec, setsid and a cleared environment.
    """
    tag = 1 << 61 | int.from_bytes(os.urandom(7), "big")
    try:
        resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    except (OSError, ValueError):
        return None
    return tag


def tag_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:
        return None


def send_signal(process: Process, signum: int) -> bool:
    """Signal this very process, never one that has since taken its pid."""
    if process.pid <= 1:
        raise ValueError(f"refusing to signal pid {process.pid}")
    pidfd = None
    with contextlib.suppress(OSError, AttributeError):  # Linux < 5.3, seccomp, conda's Python
        pidfd = os.pidfd_open(process.pid)
    try:
        # Checked after opening: the descriptor then stands for the process that was checked.
        now = read_process(process.pid)
        if now is None or now.started != process.started:
            return False
        if pidfd is None:
            os.kill(process.pid, signum)
        else:
            signal.pidfd_send_signal(pidfd, signum)
    except (ProcessLookupError, PermissionError):
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return True
