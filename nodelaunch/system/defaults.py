"""Finds the defaults that apply here: in the environment, and in the nearest pyproject.toml."""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec import defaults
from nodelaunch.spec.defaults import Default
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.options import Options
from nodelaunch.spec.tasks import is_inside_rank, is_submitted
from nodelaunch.system.files import read_text, read_typed_file
from nodelaunch.wording import printable

T = TypeVar("T", bound=Options)
_NAMES_OUR_TABLE = (
    r"""(?m)^[^#\n]*?(tool\W+|^\[)nodelaunch|^[ \t]*["']?nodelaunch["']?\s*(\.|=\s*\{)"""
)
# The metavars of the flags whose values are paths.
_PATHS = ("DIR", "FILE", "PATH", "IMAGE", "FROM")


def apply_defaults(
    options: T,
    environ: Mapping[str, str],
    reads_torchrun: bool = True,
) -> T:
    kind, is_launch = type(options), isinstance(options, Spec)
    is_nested = is_launch and is_inside_rank(environ)
    own, in_file = list[Default](), list[Default]()
    # A submitted job's agents were given the defaults of the day of the submission, as flags.
    if not ((kind is Spec and is_submitted(environ)) or _has_no_defaults(options, environ)):
        own, in_file = defaults.from_own_variables(kind, environ), _read_project_file(kind)
        for warning in defaults.mistyped_variables(kind, environ):
            print(f"nodelaunch: warning: {warning}", file=sys.stderr)
    of_torchrun = defaults.from_torchrun_variables(kind, environ) if reads_torchrun else []
    if "world_info" in options.given:  # an operator's PET_NNODES and the like would contradict it
        of_torchrun = [default for default in of_torchrun if not default.origin.startswith("PET_")]
    sources = [own, of_torchrun, in_file]
    if is_nested:
        sources = [[d for d in source if Spec.is_inherited(d.name)] for source in sources]
    return expand_home(defaults.with_defaults(options, *sources))


def _has_no_defaults(options: Options, environ: Mapping[str, str]) -> bool:
    if "no_defaults" in options.turned_off:
        return False
    variable = f"{defaults.PREFIX}NO_DEFAULTS"
    by_variable = Spec.declared()["no_defaults"].read(environ.get(variable, ""), variable)
    return bool(options.parsed.get("no_defaults", by_variable))


def _read_project_file(kind: type[Options]) -> list[Default]:
    for path in _project_files():
        # Most have no table of ours, and then cost no parser, however broken they are.
        text = read_text(path).replace("\0", "")
        if "nodelaunch" in text and re.search(_NAMES_OUR_TABLE, text):
            _check_owner(path)
            found = defaults.from_project_file(kind, read_typed_file(path, "file"), path)
            if found is not None:
                return found
    return []


def _project_files() -> Iterator[str]:
    """From this folder up to the top of its repository."""
    try:
        here = folder = os.getcwd()
    except OSError:
        return
    while True:
        if os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
            yield "pyproject.toml" if folder == here else path
        if folder == "/" or os.path.exists(f"{folder}/.git"):
            return
        folder = os.path.dirname(folder)


def _check_owner(path: str) -> None:
    """The file can name commands to run, and anyone can leave one in /tmp."""
    is_open_to_all = os.stat(os.path.dirname(path) or ".").st_mode & stat.S_IWOTH
    if is_open_to_all and os.lstat(path).st_uid not in (0, os.geteuid()):
        raise LaunchError(
            f"{path} belongs to another user, in a folder where anyone can write, so its "
            "defaults are not trusted; add --no_defaults, or work in another folder"
        )


def expand_home(options: T) -> T:
    """A shell leaves the ~ of --log_dir=~/logs alone, and a job file has no shell."""

    def expand(text: str) -> str:  # It also expands each side of FROM:TO.
        return ":".join(map(os.path.expanduser, text.split(":")))

    declared, given = options.declared(), {**options.given}
    for name, texts in given.items():
        if declared[name].metavar.startswith(_PATHS):
            given[name] = tuple(map(expand, texts))
    return options.with_flags(given, options.origins)


def tell_origins(spec: Spec) -> None:
    """In a dry run, unless every flag was typed."""
    is_wanted = spec.dry_run or spec.parsed.get("script_only") or spec.verbosity == "debug"
    for name, texts in spec.given.items() if is_wanted and spec.origins else ():
        shown = [text.partition("=")[0] if name == "env" else text for text in texts]
        is_bare = not spec.declared()[name].metavar and spec.parsed[name]
        flag = f"--{name}" if is_bare else " ".join(f"--{name}={text}" for text in shown)
        origin = spec.origins.get(name, "the command line")
        print(f"nodelaunch: {printable(flag)} is from {origin}", file=sys.stderr)
