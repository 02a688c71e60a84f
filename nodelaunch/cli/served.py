"""The launches that another program asks for. embedded/entry.py starts these functions."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping, Sequence

from nodelaunch.cli import agent
from nodelaunch.cli.parsing import parse
from nodelaunch.config.spec import Spec
from nodelaunch.embedded.entry import CALL
from nodelaunch.errors import LaunchError
from nodelaunch.output.results import write_result
from nodelaunch.protocol.cause import Cause
from nodelaunch.system.files import remove_folder
from nodelaunch.system.kernel import die_with

HELP = agent.HELP


def torchrun(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """Left to itself torchrun starts one rank, where nodelaunch starts one for each GPU."""
    spec = parse(Spec, argv, environ)
    is_counted = spec.nproc_per_node or spec.world_info or spec.gpus_per_rank
    return agent.launch(spec if is_counted else spec.replace(nproc_per_node=1), environ)


def for_python(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """The caller reads the cause from its folder."""
    environ = dict(environ)
    caller, folder, import_path = json.loads(environ.pop(CALL))
    die_with(caller, signal.SIGTERM)
    if import_path:
        inherited = filter(None, environ.get("PYTHONPATH", "").split(":"))
        environ["PYTHONPATH"] = ":".join(dict.fromkeys([*import_path, *inherited]))
    try:
        return agent.launch(parse(Spec, argv, environ), environ, result_folder=folder)
    except LaunchError as error:
        write_result(folder, environ, Cause.now("launch", error.status, str(error)))
        return error.status
    finally:
        if os.getppid() != caller:
            remove_folder(folder)
