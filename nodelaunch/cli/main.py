"""The entry point. It takes over the signals before it imports anything that takes time."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys


def main(served: str = "") -> None:
    """`served` names the kind of launch that another program has asked for, if one has."""
    if served == "deepspeed":
        served, sys.argv[1:1] = "", ["run"]
    if not served and ("pydevd" in sys.modules or "viztracer.main" in sys.modules):
        from nodelaunch.cli.tracers import run_outside_tracer, starts_ranks

        if starts_ranks(sys.argv[1:]):
            sys.exit(run_outside_tracer(sys.argv[1:], os.environ))
    # Nothing is running yet, so a signal can simply end us: with no traceback, and even as pid 1.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda signum, _: os._exit(128 + signum))
    _open_closed_stdio()
    is_under_exec = "NODELAUNCH_EXEC" in os.environ
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # arguments need not be text
    gc.disable()  # Until the command is imported: a tenth of that time would go on collecting.
    from nodelaunch.cli.commands import run_command

    try:
        status = run_command(sys.argv[1:], served)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    # Die of SIGINT, or a shell's loop would start its next command.
    if is_under_exec and status == 128 + signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)  # tearing down the interpreter would only add milliseconds


def _open_closed_stdio() -> None:
    """Otherwise the first pipe that we open would be taken for one of them."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
