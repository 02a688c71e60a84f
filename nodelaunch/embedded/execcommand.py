"""Runs the command of `nodelaunch exec`, passes signals on, and leaves nothing running.

The command stays in our process group, so that it has the terminal as it would without us.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping

from nodelaunch.config.spec import Spec
from nodelaunch.embedded.execfolder import hold_lifelines, launchers_in
from nodelaunch.errors import NOT_EXECUTABLE, LaunchError
from nodelaunch.host.processes import Process, child_pids, is_alive
from nodelaunch.report.outcome import status_of
from nodelaunch.system.kernel import die_with, send_signal
from nodelaunch.system.loop import Loop
from nodelaunch.system.signals import FORWARDED, STOPPING
from nodelaunch.system.tree import Tree
from nodelaunch.wording import quoted

_LOOK_EVERY = 0.05  # a launcher need not be our child, and then sends us no SIGCHLD


class ExecCommand:
    def __init__(self, spec: Spec, folder: str) -> None:
        self._spec, self._folder = spec, folder
        self._loop = Loop()
        self._tree = Tree(self._loop)
        self._tree.helpers.update(child_pids(os.getpid()))
        self._code: int | None = None
        self._stopped_by = 0

    def run(self, environ: Mapping[str, str]) -> int:
        handled = [s for s in (*STOPPING, *FORWARDED) if signal.getsignal(s) != signal.SIG_IGN]
        self._loop.on_signals([*handled, signal.SIGCHLD], self._on_signal)
        hold_lifelines(self._folder, self._loop)
        parent = os.getpid()
        words = self._spec.words
        try:
            self._child = subprocess.Popen(
                words, env=environ, close_fds=False, preexec_fn=lambda: die_with(parent)
            )
        except OSError as error:
            problem = f"cannot run {quoted(words[0], 300)} ({error.strerror})"
            raise LaunchError(f"{problem}; check its #! line", NOT_EXECUTABLE) from None
        self._process = self._tree.adopt(self._child.pid, self._on_exit)
        self._loop.run_until(lambda: self._has_ended or self._stopped_by)
        if self._code:
            self._tell_launchers(signal.SIGTERM)
        self._await_the_rest(self._spec.grace if self._stopped_by else self._spec.linger)
        self._stop_leftovers(self._spec.grace if self._has_ended else 0)
        return status_of(self._code or -self._stopped_by)

    def _stop_leftovers(self, grace: float) -> None:
        told: set[tuple[int, int]] = set()
        deadline = time.monotonic() + grace
        while not self._tree.is_empty() and time.monotonic() < deadline:
            for process in self._tree.members():  # only our children: each may be stopping its own
                if process.parent == os.getpid() and process.identity not in told:
                    told.add(process.identity)
                    send_signal(process, signal.SIGTERM)
            self._tree.await_change(_LOOK_EVERY)
        self._tree.kill()

    def _on_exit(self, code: int, _: object) -> None:
        self._code = self._child.returncode = code

    def _await_the_rest(self, patience: float) -> None:
        """A launcher, in the background too, is waited for: it enforces its own --grace."""
        since = time.monotonic()
        while not self._tree.is_empty():
            if self._launchers():
                since = time.monotonic()
            elif time.monotonic() - since >= patience or (self._stopped_by and self._has_ended):
                return
            self._tree.await_change(_LOOK_EVERY)

    @property
    def _has_ended(self) -> bool:
        return self._code is not None

    def _launchers(self) -> list[Process]:
        return [launcher for launcher in launchers_in(self._folder) if is_alive(launcher)]

    def _tell_launchers(self, signum: int) -> list[Process]:
        return [launcher for launcher in self._launchers() if send_signal(launcher, signum)]

    def _on_signal(self, signum: int) -> None:
        """Launchers are told directly: a shell passes nothing on to its foreground command."""
        if signum == signal.SIGCHLD:
            self._tree.reap()
            return
        told = [launcher.pid for launcher in self._tell_launchers(signum)]
        if signum in FORWARDED and told:
            return
        if _is_from_keyboard(signum):  # then the command has it, and may well go on
            return
        if signum in STOPPING:
            self._stopped_by = self._stopped_by or signum
        if self._process.pid not in told:
            send_signal(self._process, signum)


def _is_from_keyboard(signum: int) -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        is_ours = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        return is_ours and signum in (signal.SIGINT, signal.SIGQUIT)
    return False
