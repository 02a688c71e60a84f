"""A launcher that runs under debugpy or viztracer. It is the ranks that the user wants to see.

Both tools follow `subprocess`, and neither survives the launcher's own forks. So the launcher runs
again outside the tool, and starts each rank as the tool would have started a subprocess.
"""

from __future__ import annotations

import json
import os
import posix
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nodelaunch.cli.commands import COMMANDS
from nodelaunch.spec.variables import TRACED_PROGRAM, TRACER
from nodelaunch.system.keptpackage import own_command
from nodelaunch.system.signals import FORWARDED, STOPPING
from nodelaunch.wording import status_of


def starts_ranks(argv: Sequence[str]) -> bool:
    return not argv or argv[0] == "run" or argv[0] not in COMMANDS


def run_outside_tracer(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    forms = {"script": [TRACED_PROGRAM], "module": ["-m", TRACED_PROGRAM]}
    told = {name: _as_traced([sys.executable, "-u", *words]) for name, words in forms.items()}
    code = (
        f"from nodelaunch.system.tree import die_with; die_with({os.getpid()}); "
        "from nodelaunch.cli.main import main; main()"
    )
    command = [*own_command(code), *argv]
    pid = posix.posix_spawn(sys.executable, command, {**environ, TRACER: json.dumps(told)})
    passed_on = [s for s in (*STOPPING, *FORWARDED) if signal.getsignal(s) != signal.SIG_IGN]
    for signum in passed_on:
        signal.signal(signum, lambda signum, _: os.kill(pid, signum))
    # Not reaped, so that its pid cannot be reused yet.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    for signum in passed_on:
        signal.signal(signum, signal.SIG_DFL)
    return status_of(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _as_traced(command: list[str]) -> list[str]:
    if pydevd := sys.modules.get("_pydev_bundle.pydev_monkey"):
        follows_children = hasattr(os, "original_execve") and pydevd._get_apply_arg_patching()
        return list(pydevd.patch_args(command)) if follows_children else command

    class Unstarted(subprocess.Popen[bytes]):
        def _execute_child(self, *_: Any, **__: Any) -> None:
            pass

    return [str(word) for word in Unstarted(command).args]  # type: ignore[union-attr]
