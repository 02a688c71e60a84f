"""--completion: a script for the shell, drawn from every command's declared flags."""

from __future__ import annotations

from nodelaunch.config.commandflags import FLAGS
from nodelaunch.config.options import Options
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError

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


def completion(shell: str) -> str:
    if shell not in _SCRIPTS:
        raise LaunchError("--completion: expected bash or zsh")
    cases = []
    commands: dict[str, type[Options]] = {**FLAGS, "*": Spec}
    for name, options in commands.items():
        flags = " ".join(f"--{flag}" for flag in (*options.declared(), "help"))
        cases.append(f'        {name}) flags="{flags}" ;;')
    return _SCRIPTS[shell].replace("CASES", "\n".join(cases)).replace("COMMANDS", " ".join(FLAGS))
