"""Under --wrap, a rank's parent is the wrapper, so the rank tells the agent its exit code itself.

The file stays empty if a signal ends the rank, and holds the code as one byte otherwise.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any, NoReturn


def record_exit_code() -> None:
    libc, path = ctypes.CDLL(None), f"{os.environ['NODELAUNCH_RANK_STATE']}.exit"
    if not (os.path.isabs(path) and hasattr(libc, "on_exit")):
        return
    libc.fopen.restype = ctypes.c_void_p
    if not (stream := ctypes.c_void_p(libc.fopen(os.fsencode(path), b"we"))):
        return
    # Python's atexit is not told the code. C's exit() calls fputc(code, stream), and then flushes.
    libc.on_exit(libc.fputc, stream)
    fd, pid, exit_at_once = libc.fileno(stream), os.getpid(), os._exit

    def silence() -> None:
        if os.getppid() == pid:
            os.dup2(null := os.open(os.devnull, os.O_WRONLY), fd, inheritable=False)
            os.close(null)

    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            libc.fputc(status, stream)
            libc.fflush(stream)
        exit_at_once(status)

    def leaving_no_record(execute: Callable[..., NoReturn]) -> Any:
        def execute_instead(*arguments: object) -> NoReturn:
            if os.getpid() == pid and os.path.exists(path):
                os.unlink(path)  # or the next program would seem to have been killed
            execute(*arguments)

        return execute_instead

    os.register_at_fork(after_in_child=silence)
    os._exit = _exit
    os.execv, os.execve = leaving_no_record(os.execv), leaving_no_record(os.execve)
