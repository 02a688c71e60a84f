"""Finding the programs and scripts that a job will run, and asking a question of one, such as
squeue, git or nvidia-smi, that may be missing, failing or stuck.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import NOT_EXECUTABLE, NOT_FOUND, LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import interpreter
from nodelaunch.system.files import read_text
from nodelaunch.wording import quoted

NO_ANSWER = "no answer"
# In the top folder of a copy that --copy_code has made. It holds the path of the original.
COPY_MARK = ".nodelaunch-copy"


def which(name: str, environ: Mapping[str, str]) -> str | None:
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


class ProgramOutput(NamedTuple):
    out: str = ""
    err: str = ""
    problem: str = ""  # in one line; empty if it exited with 0


def ask(
    command: Sequence[str],
    environ: Mapping[str, str],
    timeout: float | None = 60,
    errors: str = "replace",
) -> ProgramOutput:
    """It blocks, and never raises."""
    try:
        done = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors=errors,
            timeout=timeout,
        )
    except OSError as error:
        return ProgramOutput(problem=str(error.strerror))
    except subprocess.TimeoutExpired:
        return ProgramOutput(problem=NO_ANSWER)
    said = done.stderr.strip().partition("\n")[0] or f"status {done.returncode}"
    return ProgramOutput(done.stdout, done.stderr, said if done.returncode else "")


def with_interpreter_on_path(environ: Mapping[str, str]) -> dict[str, str]:
    """So that ranks find the tools of an environment that was never activated."""
    folder, path = os.path.dirname(sys.executable), environ.get("PATH", os.defpath)
    return {**environ, "PATH": path if folder in path.split(":") else f"{folder}:{path}"}


def original_path(path: str) -> str:
    """Its absolute path; for a file in a copy, that of the file that was copied."""
    folder = path = os.path.realpath(path)
    while (folder := os.path.dirname(folder)) != "/":
        if root := read_text(f"{folder}/{COPY_MARK}"):
            return os.path.join(root, os.path.relpath(path, folder))
    return path


def find_repository(folder: str) -> str:
    """Its top folder; empty outside one, and in a copy, which may lie inside the original."""
    while not os.path.exists(f"{folder}/.git"):
        if folder == "/" or os.path.exists(f"{folder}/{COPY_MARK}"):
            return ""
        folder = os.path.dirname(folder)
    return folder


def read_commit(root: str, script: str, environ: Mapping[str, str]) -> tuple[str, bool] | None:
    """The commit, and whether a tracked file differs from it or the script is not in it."""
    options = ["--porcelain=v2", "--branch", "--untracked-files=no"]
    lines = ask(["git", "--no-optional-locks", "-C", root, "status", *options], environ).out
    if not lines.startswith("# branch.oid ") or lines.split()[2] == "(initial)":
        return None
    untracked = ["git", "--literal-pathspecs", "ls-files", "--others", "--", script]
    is_changed = any(line[0] != "#" for line in lines.splitlines())
    return lines.split()[2], is_changed or bool(ask(untracked, environ).out)
