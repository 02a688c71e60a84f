"""What the user wants of the supervisor, as told by signals."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection

from nodelaunch.control.causes import Cause
from nodelaunch.spec.variables import WARNING_VARIABLE
from nodelaunch.system.loop import Loop
from nodelaunch.system.tree import Tree
from nodelaunch.wording import signal_name

FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# A wrapper such as `uv run` passes on a Ctrl-C that we have had from the terminal, 0.2 s later.
_SAME_KEYPRESS = 0.5
_WARNING = {"USR1": signal.SIGUSR1, "USR2": signal.SIGUSR2}.get(os.getenv(WARNING_VARIABLE, ""))


def cause_now(kind: str, status: int, summary: str) -> Cause:
    return Cause(kind, status, summary, time.time())


def signals_to_handle(more: Collection[int] = ()) -> set[int]:
    """A signal that was ignored when we started, as under nohup, stays ignored."""
    wanted = {
        *STOPPING,
        *FORWARDED,
        signal.SIGTSTP,
        *more,
        *([signal.SIGWINCH] if _WARNING else []),
    }
    return {s for s in wanted if signal.getsignal(s) != signal.SIG_IGN} | {signal.SIGCONT}


class Signals:
    def __init__(
        self,
        loop: Loop,
        tree: Tree,
        line: int,
        signals: Collection[int],
        stopping: Collection[int] = (),
    ) -> None:
        self.stop: Cause | None = None  # why the whole job must end; set once
        self.stop_signal: int = signal.SIGTERM
        self.hurry = False  # a second Ctrl-C: skip the grace
        self.suspended = False
        self._resumed_at = 0.0
        self.warned_at = 0.0  # when the batch script last warned of the time limit; 0 if never
        self._listeners: list[tuple[Callable[[Cause], object], Callable[[int], object]]] = []
        self._loop, self._tree, self._line, self._signals = loop, tree, line, signals
        self.forwarded = set[int](FORWARDED).difference(stopping)
        self._interrupted_at = 0.0
        loop.watch(line, self._read_line)
        loop.on_signals({*signals, signal.SIGCHLD}, self._on_own_signal)

    @property
    def suspended_at(self) -> float:
        """When the job last stood still at the user's or the scheduler's wish."""
        return time.monotonic() if self.suspended else self._resumed_at

    def listen(
        self, on_stop: Callable[[Cause], object], on_signal: Callable[[int], object]
    ) -> None:
        self._listeners.append((on_stop, on_signal))
        if self.stop:
            on_stop(self.stop)

    def end_job(self, cause: Cause, signum: int = signal.SIGTERM) -> None:
        if not self.stop:
            self.stop, self.stop_signal = cause, signum
            for on_stop, _ in self._listeners:
                on_stop(cause)

    def reader_gone(self) -> None:
        if signal.SIGHUP in self._signals:
            why = "stopped, because the reader of its output has gone"
            self.end_job(cause_now("signal", 128 + signal.SIGHUP, why))

    def obey(self, signum: int) -> None:
        """Act on a signal that the user sent to the launcher."""
        if signum == signal.SIGWINCH and _WARNING:
            if time.monotonic() - self.warned_at < 1:  # a container's runtime may repeat it
                return
            self.warned_at, signum = time.monotonic(), _WARNING
        if signum == signal.SIGTSTP:
            self.suspended = True
            self._tree.signal_all(signal.SIGSTOP)
        elif signum == signal.SIGCONT:
            self._resumed_at = time.monotonic()
            if self.suspended:
                self.suspended = False
                self._tree.signal_all(signal.SIGCONT)
        elif signum not in self.forwarded:
            if signum == signal.SIGINT:
                self._interrupted_at = self._interrupted_at or time.monotonic()
                self.hurry |= time.monotonic() - self._interrupted_at > _SAME_KEYPRESS
            self._stop_for(signum)
        for _, on_signal in self._listeners:
            on_signal(signum)

    def _stop_for(self, signum: int) -> None:
        self.end_job(cause_now("signal", 128 + signum, f"stopped by {signal_name(signum)}"), signum)

    def _read_line(self) -> None:
        relayed = os.read(self._line, 4096)
        for signum in relayed:
            self.obey(signum)
        if not relayed:
            self._loop.forget(self._line)
            why = "stopped, because the launcher was killed"
            self.end_job(cause_now("signal", 128 + signal.SIGKILL, why))

    def _on_own_signal(self, signum: int) -> None:
        # Whoever signals the supervisor, as Slurm does, has signalled the front too. Acting only
        # on what is safe to do twice keeps one signal from counting as two.
        if signum == signal.SIGCHLD:
            self._tree.reap()
        elif signum == signal.SIGCONT:
            self.obey(signum)
        elif signum not in (*self.forwarded, signal.SIGTSTP, signal.SIGWINCH):
            self._stop_for(signum)
