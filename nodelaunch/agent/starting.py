"""Starting one rank as a program, with the hook that runs before its script."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Mapping

from nodelaunch.config.spec import Spec
from nodelaunch.host.programs import which
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.names import TRACED_PROGRAM, TRACER
from nodelaunch.plan.ranks import RankPlan, interpreter
from nodelaunch.system.keptpackage import is_installed_one, package_home
from nodelaunch.system.spawn import Stdio, spawn

_OF_AN_ATTEMPT = ("imports", "ask", "answer", "records", "final", "sample", "beat", "exit")


def with_hook(environ: Mapping[str, str], *settings: str) -> dict[str, str]:
    """worker/hook/sitecustomize.py restores the environment before the script can see it."""
    hook = f"{package_home()}/nodelaunch/worker/hook"
    hooked = {**environ, "PYTHONPATH": ":".join(filter(None, (hook, environ.get("PYTHONPATH"))))}
    if "PYTHONPATH" in environ:
        hooked["NODELAUNCH_HAD_PYTHONPATH"] = "1"
    if settings:
        hooked["NODELAUNCH_HOOK"] = " ".join(settings)
    return hooked


def why_ranks_start_cold(spec: Spec, machine: Machine) -> str:
    """What stands before the script, if anything. It could start Python without the hook, and
    nothing would then hold the script back.
    """
    if spec.wrap:
        return "the ranks run under --wrap"
    if TRACER in machine.environ:
        return "the ranks run under a debugger or a tracer"
    path = which(interpreter(machine), machine.environ) or machine.python
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return "PYTHON_EXEC names a wrapper, and not an interpreter"
    return ""


def reset_state(spec: Spec, plan: RankPlan) -> None:
    for suffix in _OF_AN_ATTEMPT if plan.state_file else ():
        with contextlib.suppress(OSError):
            os.unlink(f"{plan.state_file}.{suffix}")
    if plan.state_file and not is_installed_one(home := package_home()):
        with contextlib.suppress(OSError), open(f"{plan.state_file}.package", "w") as note:
            note.write(home)  # for worker/inspection.py
    if plan.state_file and spec.watches_for_hangs:
        # Written now, so that a disk that fills up later cannot silence the beats.
        with contextlib.suppress(OSError), open(f"{plan.state_file}.beat", "wb") as file:
            file.write(bytes(40))


def rank_environment(
    spec: Spec, plan: RankPlan, inherited: Mapping[str, str], *settings: str
) -> dict[str, str]:
    environ = {**inherited, **plan.env}
    if spec.no_stack_hook or not (spec.runs_python or spec.samples_collectives):
        return environ
    if spec.samples_collectives:
        settings += ("sample",)
    if plan.is_below_wrapper and spec.runs_python:
        settings += (f"wrapped={len(plan.command)}",)
    return with_hook(environ, *settings)


def start_program(
    plan: RankPlan, environ: Mapping[str, str], stdio: Stdio, keep: Collection[int] = ()
) -> int:
    cpus = plan.binding.cpus if plan.binding and not plan.numactl else None
    if TRACER in environ and plan.command[1:2] == ("-u",):
        plan = plan._replace(command=_traced(plan.command, json.loads(environ[TRACER])))
    return spawn(plan.argv, environ, stdio, cpus, keep)


def _traced(command: tuple[str, ...], forms: Mapping[str, list[str]]) -> tuple[str, ...]:
    is_module = command[2] == "-m"
    program, *arguments = command[2 + is_module :]
    if program.startswith("-"):  # options for Python, which have no place in the tool's command
        return command
    form = forms["module" if is_module else "script"]
    return (*(program if word == TRACED_PROGRAM else word for word in form), *arguments)
