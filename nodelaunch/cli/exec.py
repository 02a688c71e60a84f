"""nodelaunch exec: a command whose torchrun or deepspeed is served by nodelaunch."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse_as_typed
from nodelaunch.config.spec import Spec
from nodelaunch.embedded.execcommand import ExecCommand
from nodelaunch.embedded.execfolder import launchers_in, open_to_launchers
from nodelaunch.errors import NOT_FOUND, LaunchError
from nodelaunch.host.defaults import apply_defaults
from nodelaunch.host.programs import check_program, which
from nodelaunch.monitors.live import own_state_folder
from nodelaunch.report.origins import tell_origins
from nodelaunch.wording import quoted

HELP = """
usage: nodelaunch exec [FLAGS] -- COMMAND [ARGS...]

Run a command that starts torchrun or deepspeed, or calls torch's run or elastic_launch, and
serve its launches. FLAGS hold for each of them, over what the command asks for.

  nodelaunch exec --max_restarts 3 -- torchrun --nproc_per_node 2 train.py
"""


class _ExecSpec(Spec):
    runs_a_script = False  # its words are a whole command


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    typed = parse_as_typed(_ExecSpec, argv).narrow(Spec)
    if not typed.words:
        raise LaunchError("no command given; try: nodelaunch exec -- accelerate launch train.py")
    spec = apply_defaults(typed, environ)
    if not which(first := spec.words[0], environ) and {" ", "="} & set(first):
        fix = "put sh -c before a whole line, or env before a variable"
        raise LaunchError(f"there is no program {quoted(first)}; {fix}", NOT_FOUND)
    check_program(spec.words[0], environ)
    if spec.dry_run:
        tell_origins(spec)
        print(f"nodelaunch: would serve the launches of: {shlex.join(spec.words)}", file=sys.stderr)
        return 0
    with own_state_folder(environ, os.urandom(4).hex()) as folder:
        status = ExecCommand(spec, folder).run(open_to_launchers(folder, _anchored(typed), environ))
        if not launchers_in(folder):
            print(
                f"nodelaunch: warning: {quoted(spec.words[0])} launched nothing through nodelaunch "
                "on this host: it ran no torchrun or deepspeed, or it replaced PYTHONPATH first",
                file=sys.stderr,
            )
    return status


def _anchored(spec: Spec) -> Spec:
    """The command may change its folder before it launches."""
    paths = (name for name in spec.given if spec.declared()[name].is_path and spec.parsed[name])
    return spec.replace(**{n: os.path.abspath(os.path.expanduser(spec.parsed[n])) for n in paths})
