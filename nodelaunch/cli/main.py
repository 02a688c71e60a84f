"""The entry point."""

from __future__ import annotations

import io
import os
import signal
import sys

from nodelaunch.cli.commands import COMMANDS, command_in


def main(served: str = "") -> None:
    """`served` names the kind of launch that another program has asked for, if one has."""
    if served == "deepspeed":
        served, sys.argv[1:1] = "", ["run"]
    starts_ranks = not served and command_in(sys.argv[1:]) in ("", "run")
    if starts_ranks and ("pydevd" in sys.modules or "viztracer.main" in sys.modules):
        from nodelaunch.cli.tracers import run_outside_tracer

        sys.exit(run_outside_tracer(sys.argv[1:], os.environ))
    # Nothing is running yet, so a signal can simply end us: with no traceback, and even as pid 1.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda signum, _: os._exit(128 + signum))
    _open_closed_stdio()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # arguments need not be text
    try:
        status = _run(sys.argv[1:], served)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    os._exit(status)  # tearing down the interpreter would only add milliseconds


def _open_closed_stdio() -> None:
    """Otherwise the first pipe that we open would be taken for one of them."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _run(argv: list[str], served: str) -> int:
    from nodelaunch import __version__
    from nodelaunch.cli.parsing import HelpWanted
    from nodelaunch.errors import LAUNCH_FAILED, LaunchError
    from nodelaunch.host.environment import inherited_environment
    from nodelaunch.plan.variables import EXEC

    module, function = ("served", served) if served else ("agent", "main")
    if not served and command_in(argv):
        module, function = COMMANDS[argv.pop(0)]
    command = __import__(f"nodelaunch.cli.{module}", fromlist=[function])
    try:
        if module == "agent" and argv[:1] == ["--version"]:
            print(f"nodelaunch {__version__}")
            return 0
        if module == "agent" and argv[:1] == ["--completion"]:
            from nodelaunch.cli.completion import completion

            print(completion("".join(argv[1:])))
            return 0
        if EXEC in os.environ:
            argv = _under_exec(module, argv)
        status: int = getattr(command, function)(argv, inherited_environment())
        return status
    except HelpWanted as wanted:
        from nodelaunch.cli.help import render_help

        print(render_help(command.HELP, wanted.options))
        return 0
    except LaunchError as error:
        from nodelaunch.output.termination import find_termination_log, write_termination_log

        print(f"nodelaunch: {error}", file=sys.stderr)
        named = os.environ.get("NODELAUNCH_TERMINATION_LOG")
        if module in ("agent", "served", "run", "exec") and (
            path := find_termination_log(named, os.environ)
        ):
            write_termination_log(path, str(error), os.environ)
        return error.status
    except BrokenPipeError:
        raise
    except OSError as error:  # out of descriptors, processes or memory
        print(f"nodelaunch: {error}", file=sys.stderr)
        return LAUNCH_FAILED


def _under_exec(module: str, argv: list[str]) -> list[str]:
    """A launch gains the flags of `nodelaunch exec`, and nothing that we start is under it."""
    from nodelaunch.cli.parsing import parse_as_typed
    from nodelaunch.config.runspec import RunSpec
    from nodelaunch.config.spec import Spec
    from nodelaunch.embedded.execfolder import leave_exec

    kind = {"agent": Spec, "served": Spec, "run": RunSpec}.get(module)
    flags = leave_exec(os.environ, is_launcher=bool(kind))
    if not (kind and flags):
        return argv
    asked = parse_as_typed(kind, argv)
    return kind({**asked.given, **flags}, asked.words).argv()
