"""--completion: a script for the shell, drawn from every command's declared flags."""

from __future__ import annotations

from nodelaunch.cli import check, clean, jobs
from nodelaunch.errors import LaunchError
from nodelaunch.plan.options import Options
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.submitspec import SubmitSpec

FLAGS: dict[str, type[Options]] = {
    "run": RunSpec,
    "check": check.CheckSpec,
    "submit": SubmitSpec,
    "status": jobs.Flags,
    "wait": jobs.WaitFlags,
    "logs": jobs.LogsFlags,
    "stop": jobs.StopFlags,
    "stacks": Options,
    "clean": clean.Flags,
}


def completion(shell: str) -> str:
    if shell not in ("bash", "zsh"):
        raise LaunchError("--completion: expected bash or zsh")
    cases = []
    for name, options in (FLAGS | {"*": Spec}).items():
        flags = " ".join(f"--{flag}" for flag in (*options.declared(), "help"))
        cases.append(f'        {name}) words="{flags}" ;;')
    lines = [
        *(["autoload -U +X bashcompinit && bashcompinit"] if shell == "zsh" else []),
        "_nodelaunch() {",
        "    local words typed=${COMP_WORDS[COMP_CWORD]}",
        "    case ${COMP_WORDS[1]} in",
        *cases,
        "    esac",
        "    [[ $typed == -* ]] || words=",
        f'    [[ $words || $COMP_CWORD != 1 ]] || words="{" ".join(FLAGS)}"',
        '    COMPREPLY=($(compgen -W "$words" -- "$typed"))',
        '    [[ $typed == -* || ! $words ]] || COMPREPLY+=($(compgen -f -- "$typed"))',
        "}",
        "complete -o default -o filenames -F _nodelaunch nodelaunch",
    ]
    return "\n".join(lines)
