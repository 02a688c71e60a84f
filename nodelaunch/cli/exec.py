"""nodelaunch exec: runs a command whose torchrun or deepspeed is served by nodelaunch, passes
signals on, and leaves nothing running.

The command stays in our process group, so that it has the terminal as it would without us.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from nodelaunch.agent.stopping import stop_tree
from nodelaunch.cli.execfolder import hold_lifelines, launchers_in, open_to_launchers
from nodelaunch.cli.parsing import parse_as_typed
from nodelaunch.errors import NOT_EXECUTABLE, NOT_FOUND, LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.system.defaults import apply_defaults, tell_origins
from nodelaunch.system.loop import Loop
from nodelaunch.system.processes import Process, child_pids, is_alive
from nodelaunch.system.programs import check_program, which
from nodelaunch.system.signals import FORWARDED, STOPPING
from nodelaunch.system.statefolder import own_state_folder
from nodelaunch.system.tree import Tree, die_with, send_signal
from nodelaunch.wording import quoted, status_of

HELP = """
usage: nodelaunch exec [FLAGS] -- COMMAND [ARGS...]

Run a command that starts torchrun or deepspeed, or calls torch's run or elastic_launch, and
serve its launches. FLAGS hold for each of them, over what the command asks for.

  nodelaunch exec --max_restarts 3 -- torchrun --nproc_per_node 2 train.py
"""
_LOOK_EVERY = 0.05  # a launcher need not be our child, and then sends us no SIGCHLD


class _ExecSpec(Spec):
    runs_a_script = False  # its words are a whole command


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    typed = parse_as_typed(_ExecSpec, argv).narrow(Spec)
    if not typed.words:
        raise LaunchError("no command given; try: nodelaunch exec -- accelerate launch train.py")
    spec = apply_defaults(typed, environ)
    if not which(first := spec.words[0], environ) and {" ", "="} & set(first):
        fix = "put sh -c before a whole line, or env before a variable"
        raise LaunchError(f"there is no program {quoted(first)}; {fix}", NOT_FOUND)
    check_program(spec.words[0], environ)
    if spec.dry_run:
        tell_origins(spec)
        print(f"nodelaunch: would serve the launches of: {shlex.join(spec.words)}", file=sys.stderr)
        return 0
    with own_state_folder(environ, os.urandom(4).hex()) as folder:
        status = ExecCommand(spec, folder).run(open_to_launchers(folder, _anchored(typed), environ))
        if not launchers_in(folder):
            print(
                f"nodelaunch: warning: {quoted(spec.words[0])} launched nothing through nodelaunch "
                "on this host: it ran no torchrun or deepspeed, or it replaced PYTHONPATH first",
                file=sys.stderr,
            )
    return status


def _anchored(spec: Spec) -> Spec:
    """The command may change its folder before it launches."""
    paths = (name for name in spec.given if spec.declared()[name].is_path and spec.parsed[name])
    return spec.replace(**{n: os.path.abspath(os.path.expanduser(spec.parsed[n])) for n in paths})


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
        grace = self._spec.grace if self._has_ended else 0
        stop_tree(self._tree, (), signal.SIGTERM, lambda: grace, by_generation=True)
        self._tree.kill()
        return status_of(self._code or -self._stopped_by)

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
        # The terminal has sent it to the command too, which may go on.
        if _is_from_keyboard(signum):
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
