"""Starting one rank as a program, with the hook that runs before its script."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Mapping

from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import RankPlan, interpreter
from nodelaunch.spec.variables import TRACED_PROGRAM, TRACER
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.keptpackage import is_installed_one, package_home
from nodelaunch.system.programs import which
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import Stdio, spawn
from nodelaunch.system.terminal import open_pty, size_of

_OF_AN_ATTEMPT = (
    *("imports", "compiles", "beat", "exit"),
    *("ask", "answer", "records", "final", "sample"),
)


def with_hook(environ: Mapping[str, str], *settings: str) -> dict[str, str]:
    """worker/hook/sitecustomize.py restores the environment before the script can see it."""
    hook = f"{package_home()}/nodelaunch/worker/hook"
    hooked = {**environ, "PYTHONPATH": ":".join(filter(None, (hook, environ.get("PYTHONPATH"))))}
    if "PYTHONPATH" in environ:
        hooked["NODELAUNCH_HAD_PYTHONPATH"] = "1"
    if settings:
        hooked["NODELAUNCH_HOOK"] = " ".join(settings)
    return hooked


def hook_settings(spec: Spec) -> tuple[str, ...]:
    """What the flags ask of the hook in each rank, however that is started."""
    wanted = {"sample": spec.samples_collectives, "auto_snapshot": spec.auto_snapshot}
    return tuple(name for name, is_wanted in wanted.items() if is_wanted)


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
    wanted = hook_settings(spec)
    if spec.no_stack_hook or not (spec.runs_python or wanted):
        return environ
    settings += wanted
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


def is_typed_at(job: NodeJob, runtime: Runtime, plan: RankPlan) -> bool:
    """Line editing needs stdout to be a terminal too. That invites colour codes, so where it is
    also logged, the user has to ask.
    """
    spec = job.spec
    at_terminal = plan.rank == spec.stdin_rank and runtime.console.out.is_terminal and os.isatty(0)
    return at_terminal and ("stdin_rank" in spec.given or not plan.routes[0].files)


class Outputs:
    """A rank's stdout and stderr. A standby has them early, and what it prints waits in them."""

    def __init__(self, job: NodeJob, runtime: Runtime, plan: RankPlan) -> None:
        self.is_terminal = is_typed_at(job, runtime, plan)
        self._open: list[int] = []
        try:
            self._open += open_pty(size_of(1)) if self.is_terminal else os.pipe()
            # tqdm and wandb ask whether stderr is a terminal.
            size = runtime.console.stderr_size if plan.routes[1].console else None
            self._open += open_pty(size) if size else os.pipe()
        except OSError:
            self.close()
            raise
        self.writers = (self._open[1], self._open[3])
        self._readers = self._open[::2]

    def take_readers(self) -> list[int]:
        readers, self._readers, self._open = self._readers, [], list(self.writers)
        return readers

    def close(self) -> None:
        self._readers = []
        while self._open:
            os.close(self._open.pop())
