"""The private folder through which `nodelaunch exec` and the launchers below it know each other.

bin/        first on PATH: the shims, and the hook that they put back on PYTHONPATH
lifeline    a socket, whose connections exec holds for as long as it lives
PID.START   a launcher that has served the command
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import socket
from collections.abc import Mapping, MutableMapping

from nodelaunch.spec.flags import Spec
from nodelaunch.spec.variables import EXEC
from nodelaunch.system.channel import connect, listen
from nodelaunch.system.files import list_folder
from nodelaunch.system.loop import Loop
from nodelaunch.system.processes import Process, read_process
from nodelaunch.system.programs import which

_HOOK = os.path.join(os.path.dirname(os.path.realpath(__file__)), "hook")
_LIFELINE = "lifeline"
_SHIMMED = ("torchrun", "deepspeed", "accelerate")


def open_to_launchers(folder: str, spec: Spec, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the command's environment."""
    os.mkdir(bin := f"{folder}/bin")
    os.symlink(_HOOK, f"{bin}/hook")
    for name in _SHIMMED:
        if which(name, environ):
            os.symlink(f"{_HOOK}/shim", f"{bin}/{name}")
    return {
        **environ,
        "PATH": f"{bin}:{environ.get('PATH', os.defpath)}",
        "PYTHONPATH": ":".join(filter(None, (_HOOK, environ.get("PYTHONPATH")))),
        EXEC: json.dumps([folder, spec.given]),
    }


def launchers_in(folder: str) -> list[Process]:
    names = (name.split(".") for name in list_folder(folder) if name[0].isdigit())
    return [Process(int(pid), int(started)) for pid, started in names]


def leave_exec(environ: MutableMapping[str, str], is_launcher: bool) -> dict[str, list[str]]:
    """Undo what exec has done to the environment, and return its flags."""
    folder, flags = json.loads(environ.pop(EXEC))
    for name, ours in (("PATH", f"{folder}/bin"), ("PYTHONPATH", _HOOK)):
        if any(rest := [entry for entry in environ.pop(name, "").split(":") if entry != ours]):
            environ[name] = ":".join(rest)
    with contextlib.suppress(OSError):  # srun or sbatch has taken the command to another host
        if is_launcher and (own := read_process(os.getpid())):
            open(f"{folder}/{own.pid}.{own.started}", "x").close()
            _end_with_exec(folder)
    return dict(flags)


def hold_lifelines(folder: str, loop: Loop) -> None:
    def hold(line: socket.socket) -> None:
        def release() -> None:
            loop.forget(line.fileno())
            line.close()

        loop.watch(line.fileno(), release)

    listen(folder, _LIFELINE, loop, hold)


def _end_with_exec(folder: str) -> None:
    """The kernel sends us SIGTERM when the other end goes, so even if exec is killed."""
    fd = connect(folder, _LIFELINE).detach()
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
