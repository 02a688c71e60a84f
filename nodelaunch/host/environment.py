"""The environment that ranks start from."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TypeVar

from nodelaunch.config.options import Options
from nodelaunch.host.files import read_text

T = TypeVar("T", bound=Options)
_PATHS = ("DIR", "FILE", "PATH", "IMAGE", "FROM")  # as the flags' help calls their values


def inherited_environment() -> dict[str, str]:
    """The environment as it was given to us: in the C locale, Python adds an LC_CTYPE."""
    environ = dict(os.environ)
    try:
        with open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
    except OSError:
        return environ
    environ.pop("LC_CTYPE", None)
    if given:
        environ["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return environ


def with_interpreter_on_path(environ: Mapping[str, str]) -> dict[str, str]:
    """So that ranks find the tools of an environment that was never activated."""
    folder, path = os.path.dirname(sys.executable), environ.get("PATH", os.defpath)
    return {**environ, "PATH": path if folder in path.split(":") else f"{folder}:{path}"}


def expand_home(options: T) -> T:
    """A shell leaves the ~ of --log_dir=~/logs alone, and a job file has no shell."""

    def expand(text: str) -> str:  # each side of FROM:TO too
        return ":".join(map(os.path.expanduser, text.split(":")))

    declared, given = options.declared(), {**options.given}
    for name, texts in given.items():
        if declared[name].metavar.startswith(_PATHS):
            given[name] = tuple(map(expand, texts))
    return type(options)(given, options.words, options.origins)


def dlts_variables(root: str) -> dict[str, str]:
    """On DLTS clusters, DeepSpeed's elastic mode passes these two on from the pod's file."""
    lines = read_text(f"{root}/dlts-runtime/env/pod.env").splitlines()
    pairs = (line.strip().removeprefix("export ").partition("=") for line in lines)
    return {
        name: value for name, _, value in pairs if name in ("FC_TASKROLE_NAME", "FC_TASK_INDEX")
    }
