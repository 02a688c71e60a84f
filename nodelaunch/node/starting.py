"""Starting one rank as a program, with the hook that lets us ask for its stack."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from nodelaunch.node.spawn import Stdio, spawn
from nodelaunch.plan.ranks import RankPlan
from nodelaunch.plan.spec import Spec

_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")


def with_hook(environ: Mapping[str, str]) -> dict[str, str]:
    """hook/sitecustomize.py restores the environment before the script can see it."""
    hooked = {**environ, "PYTHONPATH": ":".join(filter(None, (_HOOK, environ.get("PYTHONPATH"))))}
    if "PYTHONPATH" in environ:
        hooked["NODELAUNCH_HAD_PYTHONPATH"] = "1"
    return hooked


def reset_state(spec: Spec, plan: RankPlan) -> None:
    if spec.watches_for_hangs and plan.state_file:
        # Written now, so that a disk that fills up later cannot silence the beats.
        with contextlib.suppress(OSError), open(f"{plan.state_file}.beat", "wb") as file:
            file.write(bytes(8))


def start_program(spec: Spec, plan: RankPlan, inherited: Mapping[str, str], stdio: Stdio) -> int:
    environ = {**inherited, **plan.env}
    # Any other program would see the changed PYTHONPATH, so there it takes --hang_timeout.
    if not spec.no_stack_hook and (spec.runs_python or spec.watches_for_hangs):
        environ = with_hook(environ)
    cpus = plan.binding.cpus if plan.binding and not plan.numactl else None
    return spawn(plan.argv, environ, stdio, cpus)
