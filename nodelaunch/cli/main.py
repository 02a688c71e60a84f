"""The entry point."""

from __future__ import annotations

import gc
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
    is_under_exec = "NODELAUNCH_EXEC" in os.environ
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # arguments need not be text
    try:
        status = _run(sys.argv[1:], served)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    if is_under_exec and status == 128 + signal.SIGINT:  # or a shell's loop would start the next
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)  # tearing down the interpreter would only add milliseconds


def _open_closed_stdio() -> None:
    """Otherwise the first pipe that we open would be taken for one of them."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _run(argv: list[str], served: str) -> int:
    gc.disable()  # imports make no garbage, and a tenth of their time would go on looking for it
    from nodelaunch import __version__
    from nodelaunch.cli.parsing import HelpWanted
    from nodelaunch.errors import LAUNCH_FAILED, LaunchError
    from nodelaunch.host.environment import inherited_environment
    from nodelaunch.plan.names import EXEC

    module, function = ("served", served) if served else ("agent", "main")
    if not served and command_in(argv):
        module, function = COMMANDS[argv.pop(0)]
    command = __import__(f"nodelaunch.cli.{module}", fromlist=[function])
    gc.freeze()
    gc.enable()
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
    except BrokenPipeError:
        raise
    except (LaunchError, OSError) as error:  # the second when out of descriptors or processes
        print(f"nodelaunch: {error}", file=sys.stderr)
        if module in ("agent", "served", "run", "exec"):
            _note_reason(str(error), argv)
        return error.status if isinstance(error, LaunchError) else LAUNCH_FAILED


def _note_reason(reason: str, argv: list[str]) -> None:
    """In the termination log, as far as a command line that may itself be the mistake names it."""
    import contextlib

    from nodelaunch.cli.parsing import parse
    from nodelaunch.config.runspec import RunSpec
    from nodelaunch.errors import LaunchError
    from nodelaunch.output.termination import find_termination_log, write_termination_log

    named = os.environ.get("NODELAUNCH_TERMINATION_LOG")
    with contextlib.suppress(LaunchError), contextlib.redirect_stderr(io.StringIO()):
        named = parse(RunSpec, argv, os.environ).termination_log
    if path := find_termination_log(named, os.environ):
        write_termination_log(path, reason, os.environ)


def _under_exec(module: str, argv: list[str]) -> list[str]:
    """A launch gains the flags of `nodelaunch exec`, and nothing that we start is under it."""
    from functools import partial

    from nodelaunch.cli.parsing import parse_as_typed
    from nodelaunch.config.runspec import RunSpec
    from nodelaunch.config.spec import Spec
    from nodelaunch.embedded.execfolder import leave_exec

    kind = {"agent": Spec, "served": Spec, "run": RunSpec}.get(module)
    flags = leave_exec(os.environ, is_launcher=bool(kind))
    if not (kind and flags):
        return argv
    asked = parse_as_typed(kind, argv)
    fits = partial(Spec.takes_default, kind(flags))
    kept = {name: texts for name, texts in asked.given.items() if name == "json" or fits(name)}
    return kind({**kept, **flags}, asked.words).argv()
