"""Turns a command line into `Options`, with an argparse parser built from their table."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from nodelaunch.config.options import Option, Options
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError
from nodelaunch.host.defaults import apply_defaults
from nodelaunch.wording import closest, quoted

T = TypeVar("T", bound=Options)


class HelpWanted(Exception):
    def __init__(self, options: type[Options]) -> None:
        self.options = options


class _Parser(argparse.ArgumentParser):
    def __init__(self, kind: type[Options]) -> None:
        # With a width, argparse does not import shutil to measure the terminal.
        formatter = functools.partial(argparse.HelpFormatter, width=100)
        super().__init__("nodelaunch", formatter_class=formatter, add_help=False)
        self.add_argument("-h", "--help", action="store_const", const="", default=argparse.SUPPRESS)
        for name, option in kind.declared().items():
            self.add_argument(*option.spellings, dest=name, nargs="?", default=argparse.SUPPRESS)

    def error(self, message: str) -> Any:
        raise argparse.ArgumentError(None, message)


def parse(kind: type[T], argv: Sequence[str], environ: Mapping[str, str]) -> T:
    return apply_defaults(parse_as_typed(kind, argv), environ)


def parse_as_typed(kind: type[T], argv: Sequence[str]) -> T:
    """argparse gets one flag at a time. Given the whole line, it would take the script for the
    value of --tee, and refuse an argument of the script's that abbreviates two of our flags.
    """
    parser, declared = _Parser(kind), kind.declared()
    given: dict[str, list[str]] = {}
    words, passed = list(argv), []
    while words and (kind.interleaved or _is_flag(words[0])) and (word := words.pop(0)) != "--":
        if not _is_flag(word):
            passed.append(word)
            continue
        name, text = _read_flag(parser, word, kind)
        text = _take_value(declared[name], word, words) if text is None else text
        given.setdefault(name, []).append(text)
    return kind(given, [*passed, *words])


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _read_flag(parser: _Parser, word: str, kind: type[Options]) -> tuple[str, str | None]:
    """Its name, and the value that is attached to it."""
    typed, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
    flag = typed[:2] + typed[2:].replace("-", "_") if typed.startswith("--") else typed
    try:
        ((name, attached),) = vars(parser.parse_args([flag])).items()
    except argparse.ArgumentError:
        raise LaunchError(_describe_unknown(typed, flag, kind)) from None
    if name == "help":
        raise HelpWanted(kind)
    return name, value if equals else attached


def _describe_unknown(typed: str, flag: str, kind: type[Options]) -> str:
    from nodelaunch.config.runspec import RunSpec
    from nodelaunch.config.submitspec import SubmitSpec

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
