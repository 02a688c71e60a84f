"""The agent's side of ranks that use `snapshot.State`: it follows their steps, tells them of an
extra save, and sends the second SIGTERM that signals.py leaves to it.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import time
from collections.abc import Callable

from nodelaunch.control.snapshotmessages import ExtraSave
from nodelaunch.snapshot.sharedflags import SharedFlags, Sigterm
from nodelaunch.system.loop import Timer
from nodelaunch.system.processes import Process, catches, read_process
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.tree import nameless_file, send_signal

_LOOK_EVERY, _LOOK_EVERY_WHILE_STOPPING = 1.0, 0.005
_LOOKS_BETWEEN_REPORTS = 10
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


class PacedRanks:
    def __init__(
        self,
        runtime: Runtime,
        local_size: int,
        on_step: Callable[[int, int | None], object],
        report_reached: Callable[[int], object],
    ) -> None:
        """`on_step` gets a local rank and its step, or None for other progress. `report_reached`
        gets the highest step.
        """
        self._runtime, self._on_step, self._report_reached = runtime, on_step, report_reached
        self.fd = nameless_file()
        os.ftruncate(self.fd, SharedFlags.size_for(local_size))
        self._flags = SharedFlags(self.fd)
        self._processes: dict[int, Process] = {}  # By local rank, as are the next two.
        self._steps: dict[int, int] = {}
        self._terminated: set[int] = set()  # They had had a SIGTERM at the last look.
        self._timer: Timer | None = None
        self._looks, self._extra_save, self._noted_at = 0, "", 0.0

    @property
    def is_any(self) -> bool:
        return bool(self._processes)

    def add(self, local_rank: int, line: socket.socket) -> None:
        """The process may be below the rank's own, as under a shell."""
        if local_rank not in self._processes:
            peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if process := read_process(_CREDENTIALS.unpack(peer)[0]):
                self._processes[local_rank] = process
                self._after(_LOOK_EVERY, self._look)

    def on_extra_save(self, extra: ExtraSave | None) -> None:
        # The flag is set before the steps are read, so no rank can pass a later step unasked.
        self._flags.wants_extra_save = bool(extra)
        if extra and extra.id != self._extra_save:
            self._extra_save = extra.id
            self._report()

    def on_stop(self) -> None:
        """The ranks are about to get their signal, and any last save is over."""
        self._flags.end_saving()
        if self._processes:
            self._after(0, self._repeat_sigterm)

    def end_attempt(self) -> None:
        if self._processes:
            self._report()
        if self._timer:
            self._timer.cancel()
        self._processes, self._steps, self._terminated, self._extra_save = {}, {}, set(), ""
        self._flags.clear()

    def _look(self) -> None:
        self._after(_LOOK_EVERY, self._look)
        self._note_steps()
        self._looks += 1
        if self._looks % _LOOKS_BETWEEN_REPORTS == 0:
            self._report()
        for local_rank, process in self._processes.items():
            # If the agent has had no signal by the next look, this one was meant for the rank.
            if local_rank in self._terminated and not self._runtime.signals.stop:
                send_signal(process, signal.SIGTERM)
            elif self._flags.sigterm(local_rank) == Sigterm.RECEIVED:
                self._terminated.add(local_rank)

    def _repeat_sigterm(self) -> None:
        self._after(_LOOK_EVERY_WHILE_STOPPING, self._repeat_sigterm)
        for local_rank, process in self._processes.items():
            if self._flags.sigterm(local_rank) and not catches(process.pid, signal.SIGTERM):
                send_signal(process, signal.SIGTERM)

    def _note_steps(self) -> None:
        for local_rank in self._processes:
            if (step := self._flags.step(local_rank)) > self._steps.get(local_rank, -1):
                self._steps[local_rank] = step
                self._on_step(local_rank, step)
            elif self._flags.busy_until(local_rank) > self._noted_at:
                self._on_step(local_rank, None)
        self._noted_at = time.monotonic()

    def _report(self) -> None:
        self._note_steps()
        self._report_reached(max(self._steps.values(), default=-1))

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._runtime.loop.after(seconds, action)
