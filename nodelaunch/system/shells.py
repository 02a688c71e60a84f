"""Reaching a trainer that runs behind a shell script, under --no_python."""

from __future__ import annotations

import os
import signal

from nodelaunch.host.processes import Process, catches, child_pids, ignores, read_process

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash", "busybox")


def is_shell(process: Process) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in _SHELLS
    except OSError:
        return False


def outlives(process: Process, signum: int) -> bool:
    return catches(process.pid, signum) or ignores(process.pid, signum)


def commands_of(shell: Process, background: bool) -> list[Process]:
    """What a shell is running, through any shells that it has started. Empty for other programs.

    A shell runs its trap only once its foreground command has ended, so it cannot pass a signal on
    to that one. Those in the background it can, and it starts them with SIGQUIT ignored.
    """
    can_tell = signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN
    found: list[Process] = []
    for child in filter(None, map(read_process, child_pids(shell.pid) if is_shell(shell) else ())):
        if is_shell(child):
            found += commands_of(child, background)
        elif background or not (can_tell and ignores(child.pid, signal.SIGQUIT)):
            found.append(child)
    return found
