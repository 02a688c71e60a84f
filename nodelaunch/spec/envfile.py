"""The variables that `run` takes to each host: forwarded ones, .deepspeed_env, and --env."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.variables import OF_A_RANK

PREFIXES = ("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW")
_LONGEST = 128 << 10  # Linux's limit for one variable
_REFERENCE = r"\$(?:\{([A-Za-z_][A-Za-z0-9_]*)\}|([A-Za-z_][A-Za-z0-9_]*))"
# A dump of a whole environment holds those of a rank, and these of one login.
_OF_A_LOGIN = r"(SSH|XDG_SESSION)_\w+|_|PWD|OLDPWD|HOME|HOSTNAME|SHLVL|USER|LOGNAME|TERM|DISPLAY"


class Setting(NamedTuple):
    name: str
    value: str
    expands: str = ""  # "$" for variables, "~$" for those and a tilde


def parse_env_file(text: str, source: str) -> list[Setting]:
    """Errors give the line's number but never its text, which may be a secret."""
    settings = []
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        line = line.lstrip()
        if not line or line.startswith("#"):
            continue
        name, equals, value = re.sub(r"^export\s+", "", line).partition("=")
        name, value = name.rstrip(), value.lstrip(" \t")
        if name.startswith("BASH_FUNC_"):  # a shell function in a dump, up to its closing brace
            next((rest for _, rest in lines if rest == "}"), None)
            continue
        if not (equals and name.isascii() and name.isidentifier()) or "\0" in line:
            raise LaunchError(
                f"{source}:{number}: expected NAME=VALUE; a value of several lines needs quotes"
            )
        quote = value[:1] if value[:1] in ("'", '"') else ""
        pieces = [value[len(quote) :]]
        while quote and quote not in pieces[-1]:
            number_and_line = next(lines, None)
            if not number_and_line or "\0" in number_and_line[1]:
                raise LaunchError(
                    f"{source}:{number}: the value of {name} lacks its closing {quote}"
                )
            pieces.append(number_and_line[1])
        settings.append(_setting(name, quote, "\n".join(pieces)))
    return [s for s in settings if not re.fullmatch(f"{OF_A_RANK}|{_OF_A_LOGIN}", s.name)]


def _setting(name: str, quote: str, text: str) -> Setting:
    if quote:
        if closing := re.search(rf"(?<!\\){quote}(?=[ \t]*$|[ \t]+#)", text):
            inside = text[: closing.start()]
            if quote == "'":
                return Setting(name, inside)
            return Setting(name, inside.replace('\\"', '"'), "$")
        text = quote + text  # The quotes are part of the value.
    return Setting(name, re.split(r"[ \t]#", text)[0].rstrip(), "~$")


def gather_settings(
    spec: RunSpec, environ: Mapping[str, str], from_files: Iterable[Setting]
) -> tuple[list[Setting], list[str]]:
    """In the order in which they apply, and any warnings."""

    def wanted(name: str) -> bool:
        return not any(fnmatchcase(name, pattern) for pattern in spec.exclude_env)

    settings = [Setting(n, v) for n, v in environ.items() if n.startswith(PREFIXES) and wanted(n)]
    from_files = [setting for setting in from_files if wanted(setting.name)]
    settings += from_files
    named = match_patterns(spec.env, environ)
    for name, value in named:
        if value is None and name not in environ:
            raise LaunchError(f"--env {name}: it is not set here; write --env {name}=VALUE")
        settings.append(Setting(name, environ[name] if value is None else value))
    overridden = [
        name
        for name, value, _ in {setting.name: setting for setting in from_files}.values()
        if environ.get(name, value) != value and name not in value and name not in dict(named)
    ]
    warning = f"the env file overrides the current value of {', '.join(overridden[:10])}"
    idle = [name for name, _ in spec.env if not match_patterns([(name, None)], environ)]
    unmatched = [f"--env {pattern} matches no variable" for pattern in idle]
    return settings, [warning, *unmatched] if overridden else unmatched


def match_patterns(
    given: Iterable[tuple[str, str | None]], environ: Mapping[str, str]
) -> list[tuple[str, str | None]]:
    """--env's values, with the names that each pattern matches in its place."""
    unfit = f"{OF_A_RANK}|{_OF_A_LOGIN}"
    fit = [
        n
        for n in sorted(environ)
        if n.isascii() and n.isidentifier() and not re.fullmatch(unfit, n)
    ]
    return [
        (name, value)
        for wanted, value in given
        for name in (
            [wanted] if wanted.isidentifier() else (n for n in fit if fnmatchcase(n, wanted))
        )
    ]


def apply_settings(environ: Mapping[str, str], settings: Iterable[Setting]) -> dict[str, str]:
    """On the target: each setting sees that host's variables, and the settings before it."""
    result = dict(environ)
    for name, value, expands in settings:
        if "~" in expands and "HOME" in result:
            value = re.sub(r"(^|:)~(?=/|:|$)", r"\1${HOME}", value)
        size = len(name) + len(value)
        if expands:
            size += sum(len(result.get(a or b, "")) for a, b in re.findall(_REFERENCE, value))
        if size >= _LONGEST:
            raise LaunchError(f"the value of {name} is over Linux's limit of 128 KiB; shorten it")
        if expands:
            value = re.sub(_REFERENCE, lambda match: result.get(match[1] or match[2], ""), value)
        result[name] = value
    return result
