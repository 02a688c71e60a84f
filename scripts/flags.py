"""Prints docs/flags.md, from the declared flags."""

from collections.abc import Iterator

from nodelaunch.cli.help import by_group, explain, spell
from nodelaunch.spec.commandflags import FLAGS
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.options import Options

INTRODUCTION = """\
# Flags

Every flag may be spelled `--a_b` or `--a-b`. `run`, `check`, `submit` and `exec` also take the
agent's, and `check` takes those of `run`. Each can have a [default](defaults.md).
`python scripts/flags.py` prints this page."""


def section(command: str, options: type[Options]) -> Iterator[str]:
    inherited = {
        option
        for base in options.__mro__[1:]
        if issubclass(base, Spec)
        for option in base.declared().values()
    }
    heading = f"\n## {command}\n"
    for title, members in by_group(options).items():
        if own := [option for option in members if option not in inherited]:
            yield f"{heading}\n| {title} | |\n|---|---|"
            heading = ""
            for option in own:
                text = explain(option).replace("<", "\\<").replace("*", "\\*").replace("$", "\\$")
                variables = "".join(f" Or `{variable}`." for variable in option.variables)
                yield f"| `{spell(option)}` | {text}{variables} |"


if __name__ == "__main__":
    print(INTRODUCTION)
    for command, options in [("The agent", Spec), *FLAGS.items()]:
        if command == "exec":
            continue
        for line in section(command, options):
            print(line)
