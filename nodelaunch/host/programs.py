"""Finding the programs and scripts that a job will run."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nodelaunch.config.spec import Spec
from nodelaunch.errors import NOT_EXECUTABLE, NOT_FOUND, LaunchError
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.ranks import interpreter
from nodelaunch.wording import quoted


def which(name: str, environ: Mapping[str, str]) -> str | None:
    if "/" in name:  # as most starts are, which then need not import shutil
        return name if os.path.isfile(name) and os.access(name, os.X_OK) else None
    import shutil

    return shutil.which(name, path=environ.get("PATH", os.defpath))


def check_program(name: str, environ: Mapping[str, str]) -> None:
    if which(name, environ):
        return
    shown = quoted(name, 300)
    if "/" not in name:
        fix = f"write ./{name} for the file here" if os.path.isfile(name) else "check its name"
        raise LaunchError(f"there is no program {shown} on PATH; {fix}", NOT_FOUND)
    if os.path.exists(name):
        raise LaunchError(f"{shown} is not an executable file; try chmod +x", NOT_EXECUTABLE)
    raise LaunchError(f"the program {shown} does not exist; check its path", NOT_FOUND)


def check_script(path: str, environ: Mapping[str, str]) -> None:
    shown = quoted(path, 300)
    if not os.path.exists(path):
        fix = "check its path, or add --module for a module"
        if path and which(path, environ):
            fix = "add --no_python to run the program of that name"
        where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
        raise LaunchError(f"the script {shown} does not exist{where}; {fix}")
    if not os.access(path, os.R_OK):
        raise LaunchError(f"the script {shown} cannot be read; check its permissions")


def check_command(spec: Spec, script: str, machine: Machine) -> None:
    check_program(interpreter(machine) if spec.runs_python else script, machine.environ)
    if spec.runs_file:
        check_script(script, machine.environ)
