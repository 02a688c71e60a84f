"""The job's processes: exactly this subreaper's descendants, less its own helpers. With the
system calls that this rests on, among them the only one that sends signals.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterable

from nodelaunch.system.loop import Loop, never
from nodelaunch.system.processes import Process, child_pids, descendants, read_process

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_MFD_CLOEXEC = 1
# A process that frees many gigabytes of pinned memory takes seconds to die.
KILL_WAIT = 10.0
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
    if os.getppid() != parent:  # The parent died before PDEATHSIG was set.
        os._exit(128 + signum)


def nameless_file() -> int:
    """In memory where possible. Not by os.memfd_create, which conda's Python is built without."""
    if hasattr(_libc, "memfd_create") and (fd := _libc.memfd_create(b"nl", _MFD_CLOEXEC)) >= 0:
        return int(fd)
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


OnExit = Callable[[int, resource.struct_rusage], object]  # the code is -N for signal N


class Tree:
    def __init__(self, loop: Loop) -> None:
        become_subreaper()
        self._loop = loop
        self._on_exit: dict[int, OnExit] = {}
        self.helpers: set[int] = set()  # children that are not part of the job
        self.reaped = 0  # grows whenever the tree may have changed

    def adopt(self, pid: int, on_exit: OnExit, is_helper: bool = False) -> Process:
        """Call `on_exit` when this child ends."""
        process = read_process(pid)
        assert process, "a child stays in /proc until we reap it"
        self._on_exit[pid] = on_exit
        if is_helper:
            self.helpers.add(pid)
        else:
            self.helpers.discard(pid)
        return process

    def reap(self) -> None:
        """Collect the children that have ended. Call it on SIGCHLD."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self.reaped += 1
            self.helpers.discard(pid)
            if on_exit := self._on_exit.pop(pid, None):
                on_exit(os.waitstatus_to_exitcode(status), usage)

    def members(self, without: Iterable[int] = ()) -> list[Process]:
        return descendants(os.getpid(), self.helpers.union(without))

    def is_empty(self) -> bool:
        # Free of races: every descendant has an ancestor among our children, and a child that
        # has just died stays listed until we reap it, by when its orphans are listed.
        return self.helpers.issuperset(child_pids(os.getpid()))

    def signal_all(self, signum: int) -> None:
        for process in self.members():
            send_signal(process, signum)

    def await_change(self, timeout: float, unless: Callable[[], object] = never) -> None:
        seen = self.reaped
        self._loop.run_until(lambda: self.reaped != seen or unless(), timeout)

    def kill(self) -> list[Process]:
        """SIGKILL until nothing is left. Returns whatever outlived a bounded wait."""
        deadline = time.monotonic() + KILL_WAIT
        while not self.is_empty():
            if time.monotonic() > deadline:
                return self.members()
            self.signal_all(signal.SIGKILL)
            # Look again soon, as a process forked during the sweep was missed.
            self.await_change(0.1)
        return []
