"""Turns a command line into `Options`. Nothing after the script's name is looked at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.plan.options import Option, Options
from nodelaunch.plan.spec import Spec
from nodelaunch.wording import closest, quoted

T = TypeVar("T", bound=Options)
_OF_NODES = ("nnodes", "node_rank", "master_", "rdzv_")


class HelpWanted(Exception):
    def __init__(self, options: type[Options]) -> None:
        self.options = options


def parse(kind: type[T], argv: Sequence[str], environ: Mapping[str, str]) -> T:
    declared, spellings = kind.declared(), kind.spellings()
    given: dict[str, list[str]] = {}
    words, passed = list(argv), []
    while words and (kind.interleaved or _is_flag(words[0])):
        word = words.pop(0)
        if not _is_flag(word):
            passed.append(word)
            continue
        if word == "--":
            break
        if word in ("-h", "--help"):
            raise HelpWanted(kind)
        flag, value = (word, None) if word in spellings else _split(word)
        option = _find(flag, spellings, kind)
        text = _take_value(option, flag, words) if value is None else value
        given.setdefault(option.name, []).append(text)

    for name, option in declared.items():
        # An operator's PET_NNODES and the like must not contradict what the flags say.
        overruled = "world_info" in given or ("standalone" in given and name.startswith(_OF_NODES))
        wanted = [v for v in option.variables if not (overruled and v.startswith("PET_"))]
        variable = next((v for v in wanted if environ.get(v)), None)
        if variable and name not in given:
            option.read(environ[variable], source=variable)
            given[name] = [environ[variable]]
    return kind(given, [*passed, *words])


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return word[:2], word[2:].removeprefix("=") or None
    flag, equals, value = word.partition("=")
    return flag, value if equals else None


def _find(flag: str, spellings: Mapping[str, Option[Any]], kind: type[Options]) -> Option[Any]:
    wanted = flag[:2] + flag[2:].replace("-", "_")
    if wanted in spellings:
        return spellings[wanted]
    if kind is Spec and (command := _command_with(wanted)):
        raise LaunchError(f"{flag} is a flag of {command}; write: nodelaunch {command} {flag} ...")
    # No abbreviations: one that works today would break when a flag is added.
    close = sorted(known for known in spellings if known.startswith(wanted))[:4]
    close = close or closest(wanted, spellings)
    hint = f"did you mean {' or '.join(close)}?" if close else "see --help."
    more = " The script's own flags go after it" if issubclass(kind, Spec) else ""
    raise LaunchError(f"unknown flag {quoted(flag)}; {hint}{more}")


def _command_with(flag: str) -> str | None:
    from nodelaunch.plan.runspec import RunSpec
    from nodelaunch.plan.submitspec import SubmitSpec

    commands: dict[str, type[Options]] = {"run": RunSpec, "submit": SubmitSpec}
    return next((name for name, kind in commands.items() if flag in kind.spellings()), None)


def _take_value(option: Option[Any], flag: str, words: list[str]) -> str:
    if option.bare is not None:
        takes_next = option.metavar and words and _accepts(option, words[0])
        return words.pop(0) if takes_next else option.bare
    if not words:
        raise LaunchError(f"{flag} needs a value: {flag} {option.metavar}")
    if words[0].startswith("--") and " " not in words[0]:
        raise LaunchError(
            f"{flag} needs a value, but {quoted(words[0])} follows; "
            f"if that is the value, write {flag}={words[0]}"
        )
    return words.pop(0)


def _accepts(option: Option[Any], text: str) -> bool:
    try:
        option.parse(text)
    except ValueError:
        return False
    return True
