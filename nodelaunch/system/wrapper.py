"""A rank below a --wrap command. Our child is then the wrapper, but signals, stacks and the exit
status belong to the rank, and the wrapper is left in peace to write its file.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from nodelaunch.spec.plan import RankPlan
from nodelaunch.system.processes import Process, command_line, descendants, is_alive, read_process
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.tree import send_signal
from nodelaunch.wording import describe_exit, status_of

_LOOK_EVERY = 0.02  # The rank's exit must be polled for, as only its parent gets SIGCHLD.
_WRAPPER_LAG = 0.5  # the time that a wrapper has to pass on how the rank has ended
_FATAL_ERRORS = {
    b"Segmentation fault": signal.SIGSEGV,
    b"Aborted": signal.SIGABRT,
    b"Bus error": signal.SIGBUS,
    b"Floating": signal.SIGFPE,
    b"Illegal instruction": signal.SIGILL,
}


class Wrapped:
    def __init__(
        self,
        runtime: Runtime,
        plan: RankPlan,
        pid: int,
        on_end: Callable[[int], object],
        stderr_and_signals: Callable[[], tuple[bytes, set[int]]],
        on_found: Callable[[], object],
    ) -> None:
        """`stderr_and_signals` gives the end of the rank's stderr, and what we have sent it."""
        self._runtime, self._plan = runtime, plan
        self._on_end, self._stderr_and_signals, self._on_found = (
            on_end,
            stderr_and_signals,
            on_found,
        )
        self._name = f"{os.path.basename(plan.wrapper[0])} of rank {plan.rank}"
        self._rank: Process | None = None
        self._code: int | None = None  # the rank's
        self._wrapper_code: int | None = None
        self.wrapper = runtime.tree.adopt(pid, lambda code, _: self._on_wrapper_exit(code))
        self._look(_LOOK_EVERY)

    @property
    def is_finishing(self) -> bool:
        """Whether the wrapper runs, and is another process than the rank."""
        is_apart = self._code is not None or self.rank.pid != self.wrapper.pid
        return self._wrapper_code is None and is_apart

    @property
    def rank(self) -> Process:
        """The wrapper, for as long as it has not started the rank."""
        return self._find_rank() or self.wrapper

    def _find_rank(self) -> Process | None:
        if not self._rank and self._wrapper_code is None:
            below = [self.wrapper, *descendants(self.wrapper.pid)]
            self._rank = next(filter(self._is_rank, below), None)
            if self._rank:
                self._runtime.loop.after(0, self._on_found)
        return self._rank

    def _is_rank(self, process: Process) -> bool:
        """A wrapper's command line ends as the rank's does, but has the wrapper's words before."""
        words = command_line(process.pid)
        program, *arguments = self._plan.command
        at = len(words) - len(arguments) - 1
        return (
            at >= 0
            and words[at + 1 :] == arguments
            and os.path.basename(words[at]) == os.path.basename(program)
            and words[:at][-1:] != [self._plan.wrapper[-1]]
            # Until its exec, our child has our own command line.
            and words != command_line(os.getpid())
        )

    def _look(self, pause: float) -> None:
        loop = self._runtime.loop
        if self._code is not None or (self._rank and self._rank.pid == self.wrapper.pid):
            return
        if not self._find_rank():
            loop.after(pause, lambda: self._look(min(pause * 1.05, 1)))
        elif is_alive(self.rank):
            loop.after(_LOOK_EVERY, lambda: self._look(_LOOK_EVERY))
        else:
            loop.after(_WRAPPER_LAG, self._report_exit)

    def _on_wrapper_exit(self, code: int) -> None:
        self._wrapper_code = code
        rank = read_process(self.rank.pid)
        if not rank or rank.identity != self.rank.identity:
            self._report_exit()
        elif rank.parent == os.getpid():  # The wrapper has exited, so the rank is now our child.
            self._runtime.tree.adopt(rank.pid, lambda code, _: self._end(code))
        if self._code == 0 and code:
            self._runtime.console.warning(f"{self._name} {describe_exit(code)}")

    def _report_exit(self) -> None:
        if self._code is None and (code := self._find_code()) is not None:
            self._end(code)
            if self._wrapper_code is None:
                self._runtime.console.info(f"waiting for {self._name} to finish")
        elif self._code is None:
            # Only the wrapper knows the exit code, and `strace -f` waits for every descendant.
            for process in self._runtime.tree.members(without=[self.wrapper.pid]):
                if process.group == self.wrapper.pid:
                    send_signal(process, signal.SIGTERM)

    def _end(self, code: int) -> None:
        if self._code is None:
            self._code = code
            self._on_end(code)

    def _find_code(self) -> int | None:
        """Not every wrapper passes it on: py-spy exits with 0 whatever has happened."""
        told = self._wrapper_code
        try:
            with open(f"{self._plan.state_file}.exit", "rb") as file:  # see worker/exitcode.py
                recorded = file.read(2)
        except OSError:
            return told
        if recorded not in (b"", b"\xff\xff"):
            return recorded[0]
        if told and 128 < status_of(told) < 128 + signal.NSIG:
            return 128 - status_of(told)
        stderr, sent = self._stderr_and_signals()
        fatal = (n for text, n in _FATAL_ERRORS.items() if b"Fatal Python error: " + text in stderr)
        if signum := next(fatal, 0) or (
            signal.SIGKILL if signal.SIGKILL in sent else min(sent, default=0)
        ):
            return -signum
        # native code may have called _exit(), which leaves no record
        return told or -signal.SIGKILL
