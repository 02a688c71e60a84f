"""--help, drawn from the declared flags."""

from __future__ import annotations

import textwrap
from typing import Any

from nodelaunch.config.options import Option, Options


def spell(option: Option[Any]) -> str:
    names = ", ".join(option.spellings)
    if not option.metavar:
        return names
    return f"{names} {option.metavar}" if option.bare is None else f"{names} [{option.metavar}]"


def explain(option: Option[Any]) -> str:
    default = option.default
    if default and isinstance(default, str | int | float):
        return f"{option.help} Default: {f'{default:g}' if type(default) is float else default}."
    return option.help


def by_group(options: type[Options]) -> dict[str, list[Option[Any]]]:
    groups: dict[str, list[Option[Any]]] = {}
    for option in options.declared().values():
        groups.setdefault(option.group, []).append(option)
    return groups


def render_help(introduction: str, options: type[Options]) -> str:
    lines = [introduction.strip("\n")]
    for title, members in by_group(options).items():
        lines += ["", f"{title}:"]
        for option in members:
            name, text = f"  {spell(option)}", textwrap.wrap(explain(option), 66)
            if len(name) < 32:
                name = name.ljust(33) + text.pop(0)
            lines += [name, *(" " * 33 + line for line in text)]
    return "\n".join([*lines, "", "Every flag may be spelled --a_b or --a-b."])
