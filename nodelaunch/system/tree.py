"""The job's processes: exactly this subreaper's descendants, less its own helpers."""

from __future__ import annotations

import os
import resource
import signal
import time
from collections.abc import Callable, Iterable

from nodelaunch.host.processes import Process, child_pids, descendants, read_process
from nodelaunch.system.kernel import become_subreaper, send_signal
from nodelaunch.system.loop import Loop, never

OnExit = Callable[[int, resource.struct_rusage], object]  # the code is -N for signal N

# A process that frees many gigabytes of pinned memory takes seconds to die.
KILL_WAIT = 10.0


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
            self.await_change(0.1)  # one that was forked during the sweep sends no SIGCHLD
        return []
