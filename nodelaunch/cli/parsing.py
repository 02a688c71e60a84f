"""Turns a command line into `Options`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import RunSpec, SubmitSpec
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.options import Option, Options
from nodelaunch.system.defaults import apply_defaults
from nodelaunch.wording import closest, quoted

T = TypeVar("T", bound=Options)


class HelpWanted(Exception):
    def __init__(self, options: type[Options]) -> None:
        self.options = options


def parse(kind: type[T], argv: Sequence[str], environ: Mapping[str, str]) -> T:
    return apply_defaults(parse_as_typed(kind, argv), environ)


def parse_as_typed(kind: type[T], argv: Sequence[str]) -> T:
    """With no defaults. argparse would take the script for the value of --tee, and refuse an
    argument of the script's that abbreviates two of our flags.
    """
    declared = kind.declared()
    names = {spelling: option.name for spelling, option in kind.spellings().items()}
    names |= dict.fromkeys(("-h", "--help"), "help")
    given: dict[str, list[str]] = {}
    words, passed = list(argv), []
    word = ""
    while words and (kind.interleaved or _is_flag(words[0])) and (word := words.pop(0)) != "--":
        if not _is_flag(word):
            passed.append(word)
            continue
        name, text = _read_flag(word, names, kind)
        text = _take_value(declared[name], word, words) if text is None else text
        given.setdefault(name, []).append(text)
    if kind.runs_a_script and word != "--" and words[1:2] == ["--"]:
        del words[1]  # as argparse does for torchrun and deepspeed
    return kind(given, [*passed, *words])


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _read_flag(word: str, names: Mapping[str, str], kind: type[Options]) -> tuple[str, str | None]:
    """Its name, and the value that is attached to it."""
    typed, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
    flag = typed[:2] + typed[2:].replace("-", "_") if typed.startswith("--") else typed
    attached = value if equals else None
    if flag not in names and not flag.startswith("--"):  # as in -t3, -t=3 or -host=a
        short, equals, value = flag.partition("=")
        is_whole = any(known.startswith(short) for known in names)
        flag, attached = (short, value if equals else None) if is_whole else (flag[:2], flag[2:])
    found = {names[flag]} if flag in names else {n for s, n in names.items() if s.startswith(flag)}
    if len(found) != 1:
        raise LaunchError(_describe_unknown(typed, flag if typed[1] == "-" else typed, kind))
    if found == {"help"}:
        raise HelpWanted(kind)
    return found.pop(), attached


def _describe_unknown(typed: str, flag: str, kind: type[Options]) -> str:
    others: dict[str, type[Options]] = {"run": RunSpec, "submit": SubmitSpec}
    for command, other in others.items():
        if kind is Spec and flag in other.spellings():
            return f"{typed} is a flag of {command}; write: nodelaunch {command} {typed} ..."
    longer = sorted(known for known in kind.spellings() if known.startswith(flag))[:4]
    close = longer or closest(flag, kind.spellings())
    hint = f"did you mean {' or '.join(close)}?" if close else "see --help."
    more = " The script's own flags go after it" if issubclass(kind, Spec) else ""
    return f"{'ambiguous' if longer else 'unknown'} flag {quoted(typed)}; {hint}{more}"


def _take_value(option: Option[Any], flag: str, words: list[str]) -> str:
    if option.bare is not None:
        takes_next = option.metavar and words and option.accepts(words[0])
        return words.pop(0) if takes_next else option.bare
    if not words:
        raise LaunchError(f"{flag} needs a value: {flag} {option.metavar}")
    if words[0].startswith("--") and " " not in words[0]:
        raise LaunchError(
            f"{flag} needs a value, but {quoted(words[0])} follows; "
            f"if that is the value, write {flag}={words[0]}"
        )
    return words.pop(0)
