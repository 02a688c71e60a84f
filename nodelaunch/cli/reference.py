"""Every command's flags at once: for shell completion, and for docs/flags.md."""

from __future__ import annotations

from nodelaunch.cli import check, clean, jobs
from nodelaunch.cli.help import by_group, explain, spell
from nodelaunch.errors import LaunchError
from nodelaunch.plan.options import Options
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.submitspec import SubmitSpec

_FLAGS: dict[str, type[Options]] = {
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
    for name, options in (_FLAGS | {"*": Spec}).items():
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
        f'    [[ $words || $COMP_CWORD != 1 ]] || words="{" ".join(_FLAGS)}"',
        '    COMPREPLY=($(compgen -W "$words" -- "$typed"))',
        '    [[ $typed == -* || ! $words ]] || COMPREPLY+=($(compgen -f -- "$typed"))',
        "}",
        "complete -o default -o filenames -F _nodelaunch nodelaunch",
    ]
    return "\n".join(lines)


def flag_reference() -> str:
    lines = [
        "# Flags",
        "",
        "Every flag may be spelled `--a_b` or `--a-b`. `run`, `check` and `submit` also take",
        "the agent's. `python -m nodelaunch.cli.reference` prints this page.",
    ]
    shown = set(Spec.declared().values())
    for name, options in [("The agent", Spec), *_FLAGS.items()]:
        known = set() if options is Spec else shown | set(RunSpec.declared().values())
        known = shown if options is RunSpec else known
        groups = {t: [o for o in group if o not in known] for t, group in by_group(options).items()}
        lines += ["", f"## {name}"] if any(groups.values()) else []
        for title, members in groups.items():
            lines += ["", f"| {title} | |", "|---|---|"] if members else []
            for option in members:
                variables = "".join(f" Or `{variable}`." for variable in option.variables)
                text = explain(option).replace("<", "\\<").replace("*", "\\*").replace("$", "\\$")
                lines.append(f"| `{spell(option)}` | {text}{variables} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(flag_reference())
