"""Noticing that pdsh has died although its ssh client lives on.

An orphaned ssh client passes on the end of its stdin at once, but finds out that nobody reads its
stdout only when it has something to write there. So when stdin ends we write one newline, and a
reader that has gone then shows as it always does.
"""

from __future__ import annotations

import contextlib
import os
import select

from nodelaunch.host.processes import read_process
from nodelaunch.output.console import Console
from nodelaunch.system.loop import Loop


def writes_to_ssh(front: int) -> bool:
    """Whether our stdout is that of an ssh session without a terminal."""
    with contextlib.suppress(OSError):
        leader = read_process(os.getsid(front))
        parent = leader and read_process(leader.parent)
        if leader and parent and parent.name.startswith("sshd") and not os.isatty(1):
            return os.path.samestat(os.fstat(1), os.stat(f"/proc/{leader.pid}/fd/1"))
    return False


def probe_when_stdin_ends(loop: Loop, console: Console) -> None:
    def probe() -> None:
        loop.forget(0)
        console.out.write(console, b"\n")

    with contextlib.suppress(PermissionError):  # a file, which never ends in this sense
        loop.watch(0, probe, select.EPOLLRDHUP)
