"""DeepSpeed's --save_pid."""

from __future__ import annotations

import contextlib
import os

from nodelaunch.errors import LaunchError
from nodelaunch.host.files import read_text
from nodelaunch.host.processes import read_process


def save_pid(number: int, pid: int, undo: contextlib.ExitStack) -> None:
    path = f"/tmp/{number}.deepspeed"
    holder = read_text(path)
    if holder.isdigit() and read_process(int(holder)):
        raise LaunchError(f"--save_pid: {path} belongs to pid {holder}; choose another number")
    try:
        _remove(path, holder)
        with open(path, "x") as file:  # never through a link that someone has put there
            undo.callback(_remove, path, str(pid))
            file.write(str(pid))
    except OSError as error:
        raise LaunchError(
            f"--save_pid: cannot write {path} ({error.strerror}); choose another number"
        ) from None


def _remove(path: str, holder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if read_text(path) == holder:
            os.unlink(path)
