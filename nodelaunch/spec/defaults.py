"""Defaults for the flags that a command line leaves out: variables, then [tool.nodelaunch]."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import FLAGS
from nodelaunch.spec.options import Option, Options
from nodelaunch.wording import closest, quoted

T = TypeVar("T", bound=Options)
PREFIX = "NODELAUNCH_"
# Variables with this prefix that are no flag's. No flag may be given one of these names.
RESERVED = frozenset(
    (
        *("devices", "replica", "port", "seed", "state_dir", "sysroot"),
        *("rank_state", "result_folder", "job", "job_folder", "job_log", "batch_limits"),
        *("warning", "warning_lead"),
        *("hook", "had_pythonpath", "tracer", "exec", "call"),
    )
)


class Default(NamedTuple):
    name: str
    texts: tuple[str, ...]
    origin: str


def with_defaults(options: T, *sources: list[Default]) -> T:
    """A source yields to those before it: for the same flag, and for one that excludes it."""
    declared, given, origins = options.declared(), {**options.given}, {**options.origins}
    # --standalone overrules the layout that an operator has put beside it.
    parts = (
        [default for default in source if (default.name == "standalone") == is_first]
        for source in sources
        for is_first in (True, False)
    )
    for source in filter(None, parts):
        before = type(options)(given, options.words)
        for name, texts, origin in source:
            if name not in given and name not in options.turned_off and before.takes_default(name):
                for text in texts:
                    declared[name].read(text, source=origin)
                given[name], origins[name] = texts, origin
    return options.with_flags(given, origins)


def from_own_variables(kind: type[Options], environ: Mapping[str, str]) -> list[Default]:
    declared = kind.declared()
    found = ((variable[len(PREFIX) :].lower(), variable) for variable in _own_variables(environ))
    return [Default(name, (environ[v],), v) for name, v in found if name in declared]


def from_torchrun_variables(kind: type[Options], environ: Mapping[str, str]) -> list[Default]:
    """Those that torchrun reads."""
    return [
        Default(name, (environ[variable],), variable)
        for name, option in kind.declared().items()
        for variable in option.variables
        if environ.get(variable)
    ]


def mistyped_variables(kind: type[Options], environ: Mapping[str, str]) -> Iterator[str]:
    """Only those that are near a flag: the prefix may be in use for something of the user's."""
    declared = kind.declared()
    for variable in _own_variables(environ):
        name = variable[len(PREFIX) :].lower()
        if name not in declared and not name.endswith("_addrs") and name not in _every_flag():
            for close in closest(name, declared):
                yield f"{variable} is no flag's; did you mean {PREFIX}{close.upper()}?"


def from_project_file(kind: type[Options], text: str, path: str) -> list[Default] | None:
    """None if it has no table of ours."""
    tools = (document := parse_toml(text, path)).get("tool")
    if isinstance(document.get("nodelaunch"), dict):
        raise LaunchError(f"{path}: [nodelaunch] is not read; write [tool.nodelaunch]")
    if not isinstance(tools, dict) or "nodelaunch" not in tools:
        return None
    if not isinstance(table := tools["nodelaunch"], dict):
        raise LaunchError(f"{path}: expected [tool.nodelaunch], with a flag on each line below it")
    flags, found, keys = kind.spellings(), list[Default](), dict[str, str]()
    for key, value in table.items():
        name = key.lstrip("-").replace("-", "_")
        if not (option := flags.get(f"--{name}")):
            _check_is_a_flag(name, f"{path}: [tool.nodelaunch]: unknown key {quoted(key)}")
        elif keys.setdefault(option.name, key) != key:
            raise LaunchError(f"{path}: {keys[option.name]} and {key} are one flag; drop one")
        elif texts := option.texts_of(value):
            found.append(Default(option.name, _anchored(option, texts, path), f"{path}: {key}"))
    return found


def _own_variables(environ: Mapping[str, str]) -> list[str]:
    found = (name for name in environ if name.startswith(PREFIX) and name.isupper())
    return [name for name in found if environ[name] and name[len(PREFIX) :].lower() not in RESERVED]


def _every_flag() -> set[str]:
    return {flag.lstrip("-") for kind in FLAGS.values() for flag in kind.spellings()}


def _check_is_a_flag(name: str, problem: str) -> None:
    if name not in (known := _every_flag()):
        close = closest(name.lower(), known)
        fix = f"did you mean {close[0]}?" if close else "the keys are the flags of --help"
        raise LaunchError(f"{problem}; {fix}")


def _anchored(option: Option[Any], texts: tuple[str, ...], path: str) -> tuple[str, ...]:
    """A relative path in the file is relative to the file, from whichever folder it is found."""
    folder = path.rpartition("/")[0]
    if option.is_path and texts[0].startswith("$"):
        problem = f"{path}: {option.name}: no shell expands {quoted(texts[0])} here"
        raise LaunchError(f"{problem}; write ~ for your home, or set {PREFIX}{option.name.upper()}")
    if not (folder and option.is_path) or (option.name == "python" and "/" not in texts[0]):
        return texts
    return tuple(text if text[:1] in ("", "/", "~") else f"{folder}/{text}" for text in texts)


def parse_toml(text: str, source: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{source}: {error}; expected TOML, with text in quotes") from None
    return document
