"""--help and --completion, both drawn from the declared flags."""

from __future__ import annotations

import textwrap
from typing import Any

from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import FLAGS
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.options import Option, Options
from nodelaunch.wording import amount

_SCRIPTS = {
    "bash": """\
_nodelaunch() {
    local flags typed=${COMP_WORDS[COMP_CWORD]}
    case ${COMP_WORDS[1]} in
CASES
    esac
    [[ $typed != --*-* ]] || flags=${flags//_/-}
    COMPREPLY=()
    if [[ $typed == -* ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$flags" -- "$typed")
    elif ((COMP_CWORD == 1)); then
        mapfile -t COMPREPLY < <(compgen -W "COMMANDS" -f -- "$typed")
    fi
}
complete -o default -o filenames -F _nodelaunch nodelaunch""",
    "zsh": """\
_nodelaunch() {
    local flags
    case $words[2] in
CASES
    esac
    [[ $PREFIX != --*-* ]] || flags=${flags//_/-}
    if [[ $PREFIX == -* ]]; then
        compadd -- ${=flags}
    else
        ((CURRENT != 2)) || compadd COMMANDS
        _files
    fi
}
(($+functions[compdef])) || { autoload -U compinit && compinit -i }
compdef _nodelaunch nodelaunch""",
}


def spell(option: Option[Any]) -> str:
    names = ", ".join(option.spellings)
    if not option.metavar:
        return names
    return f"{names} {option.metavar}" if option.bare is None else f"{names} [{option.metavar}]"


def explain(option: Option[Any]) -> str:
    default = option.default
    if isinstance(default, int) and option.metavar == "SIZE":
        default = amount(default)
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


def completion(shell: str) -> str:
    if shell not in _SCRIPTS:
        raise LaunchError("--completion: expected bash or zsh")
    cases = []
    commands: dict[str, type[Options]] = {**FLAGS, "*": Spec}
    for name, options in commands.items():
        flags = " ".join(f"--{flag}" for flag in (*options.declared(), "help"))
        cases.append(f'        {name}) flags="{flags}" ;;')
    return _SCRIPTS[shell].replace("CASES", "\n".join(cases)).replace("COMMANDS", " ".join(FLAGS))
