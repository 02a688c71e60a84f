"""Chooses the command, imports it and runs it. Any error that the user can mend ends here."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import sys
from functools import partial

from nodelaunch import __version__
from nodelaunch.cli.execfolder import leave_exec
from nodelaunch.cli.help import completion, render_help
from nodelaunch.cli.parsing import HelpWanted, parse, parse_as_typed
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.record.runrecord import find_termination_log, write_termination_log
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.variables import EXEC
from nodelaunch.system.processes import inherited_environment

# Each command's module in cli/, and its function there.
COMMANDS = {
    **{name: (name, "main") for name in ("run", "check", "stacks", "clean", "submit", "exec")},
    **{name: (name, "main") for name in ("status", "logs", "report", "snapshots")},
    **{name: ("jobs", name) for name in ("wait", "stop")},
    **{name: ("steer", name) for name in ("signal", "restart", "drain")},
}


def run_command(argv: list[str], served: str) -> int:
    module, function = "agent", served or "main"
    if not served and argv and argv[0] in COMMANDS:
        module, function = COMMANDS[argv.pop(0)]
    command = importlib.import_module(f"nodelaunch.cli.{module}")
    gc.freeze()
    gc.enable()
    try:
        if function == "main" and module == "agent" and argv[:1] == ["--version"]:
            print(f"nodelaunch {__version__}")
            return 0
        if function == "main" and module == "agent" and argv[:1] == ["--completion"]:
            print(completion("".join(argv[1:])))
            return 0
        if EXEC in os.environ:
            argv = _under_exec(module, argv)
        status: int = getattr(command, function)(argv, inherited_environment())
        return status
    except HelpWanted as wanted:
        print(render_help(command.HELP, wanted.options))
        return 0
    except BrokenPipeError:
        raise
    except (LaunchError, OSError) as error:  # OSError: out of descriptors or processes.
        print(f"nodelaunch: {error}", file=sys.stderr)
        if module in ("agent", "run", "exec"):
            _note_reason(str(error), argv)
        return error.status if isinstance(error, LaunchError) else LAUNCH_FAILED


def _note_reason(reason: str, argv: list[str]) -> None:
    """In the termination log, as far as a command line that may itself be the mistake names it."""
    named = os.environ.get("NODELAUNCH_TERMINATION_LOG")
    with contextlib.suppress(LaunchError), contextlib.redirect_stderr(io.StringIO()):
        named = parse(RunSpec, argv, os.environ).termination_log
    if path := find_termination_log(named, os.environ):
        write_termination_log(path, reason, os.environ)


def _under_exec(module: str, argv: list[str]) -> list[str]:
    """A launch gains the flags of `nodelaunch exec`, and nothing that we start is under it."""
    kind = {"agent": Spec, "run": RunSpec}.get(module)
    flags = leave_exec(os.environ, is_launcher=bool(kind))
    if not (kind and flags):
        return argv
    asked = parse_as_typed(kind, argv)
    fits = partial(Spec.takes_default, kind(flags))
    kept = {name: texts for name, texts in asked.given.items() if name == "json" or fits(name)}
    return kind({**kept, **flags}, asked.words).argv()
