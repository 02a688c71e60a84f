"""Under --wrap, a rank's parent is the wrapper, so the rank tells the agent its exit code itself.

The file starts as four bytes of 255. Its first two change if the rank exits, and the first is then
the code. It is mapped, so that no descriptor is left for a closerange() to trip over.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from ctypes import c_long, c_size_t, c_void_p
from typing import Any, NoReturn


def record_exit_code() -> None:
    libc, path = ctypes.CDLL(None), f"{os.environ['NODELAUNCH_RANK_STATE']}.exit"
    if not (os.path.isabs(path) and hasattr(libc, "on_exit")):
        return
    libc.mmap.restype = libc.fmemopen.restype = c_void_p
    with open(path, "w+b", buffering=0) as file:
        file.write(b"\xff" * 4)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        memory = libc.mmap(None, c_size_t(4), access, mmap.MAP_SHARED, file.fileno(), c_long(0))
    if memory == c_void_p(-1).value:
        os.unlink(path)
        return
    stream = c_void_p(libc.fmemopen(c_void_p(memory), c_size_t(4), b"r+"))
    pid, exit_at_once = os.getpid(), os._exit
    # Python's atexit is not told the code. C's exit() calls fputc(code, stream), and then flushes.
    libc.on_exit(libc.fputc, stream)

    def _exit(status: int) -> NoReturn:
        libc.fputc(status, stream)
        libc.fflush(stream)
        exit_at_once(status)

    def leaving_no_record(execute: Callable[..., NoReturn]) -> Any:
        def execute_instead(*arguments: object, **keywords: object) -> NoReturn:
            if os.getpid() == pid:
                with contextlib.suppress(OSError):
                    # Otherwise the program that is exec'ed would seem to have been killed.
                    os.unlink(path)
            execute(*arguments, **keywords)

        return execute_instead

    # A forked child's code goes into the last two bytes, which nobody reads.
    os.register_at_fork(after_in_child=lambda: libc.fseek(stream, c_long(2), os.SEEK_SET))
    os._exit = _exit
    os.execv, os.execve = leaving_no_record(os.execv), leaving_no_record(os.execve)
