"""The hosts that a hostfile, --host or a Slurm node list such as box[01-04,09] names."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec.values import MAX_LOCAL_RANKS, MAX_NODES
from nodelaunch.wording import quoted

_FORM = "expected names such as boxa,box[01-04,09]"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,254}"
_IPV6 = r"[0-9A-Fa-f]{0,4}:[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]{1,40}"


def expand_nodes(text: str) -> list[str]:
    """The names in the order that `scontrol show hostnames` gives. Raises ValueError."""
    names: list[str] = []
    if re.search(r"[][]", re.sub(r"\[[^][]*\]", "", text)):
        raise ValueError(f"{_FORM}, with each [ closed")
    for entry in re.findall(r"(?:[^][,\s]|\[[^][]*\])+", text):
        names += _expand_entry(entry, room=MAX_NODES - len(names))
    return names


def _expand_entry(entry: str, room: int) -> list[str]:
    pieces = re.split(r"[][]", entry)
    if sum(map(len, pieces[::2])) + len(pieces) > 300:
        raise ValueError("expected names of at most 255 characters")
    groups = [_spans(piece) for piece in pieces[1::2]]
    if math.prod(sum(len(span) for span, _ in group) for group in groups) > room:
        raise ValueError(f"expected at most {MAX_NODES:,} names")
    if not groups:
        return [entry]
    *outer, last = [[f"{n:0{width}}" for span, width in group for n in span] for group in groups]
    names = []
    # Slurm turns the last group fastest, and then the others from left to right.
    for *backwards, number in itertools.product(*reversed(outer), last):
        pieces[1::2] = [*reversed(backwards), number]
        names.append("".join(pieces))
    return names


def _spans(group: str) -> list[tuple[range, int]]:
    spans = []
    for part in group.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{_FORM}, with rising ranges")
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


def expand_counts(text: str) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", part.strip())
        if not match or len(counts) + int(match[2] or 1) > MAX_NODES:
            raise ValueError(f"expected counts such as 2(x3),1 for at most {MAX_NODES:,} nodes")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


class Host(NamedTuple):
    name: str
    user: str | None = None
    slots: int | None = None  # None if the host must be asked how many GPUs it has.
    # How often the file names the host, as $PBS_NODEFILE does once for each slot.
    mentions: int = 1
    only: tuple[str, ...] = ()  # devices, from the filters
    without: tuple[str, ...] = ()

    @property
    def target(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def parse_hostfile(text: str, source: str) -> list[Host]:
    lines = (line.partition("#")[0].strip() for line in text.split("\n"))
    entries = [(f"{source}:{number}", line) for number, line in enumerate(lines, 1) if line]
    if not entries:
        raise LaunchError(f'{source}: it names no host; expected lines of "NAME slots=N"')
    return _collect(entries, '"NAME slots=N"')


def parse_host_list(text: str, source: str = "--host") -> list[Host]:
    entries = _split_outside_brackets(text)
    if not entries:
        raise LaunchError(f"{source}: it names no host; expected NAME,NAME")
    return _collect(((source, entry) for entry in entries), "NAME, NAME:SLOTS or NAME[1-4]")


def _split_outside_brackets(text: str) -> list[str]:
    entries, depth = [""], 0
    for piece in re.split(r"([][,])", text):
        depth += (piece == "[") - (piece == "]")
        if piece == "," and not depth:
            entries.append("")
        else:
            entries[-1] += piece
    return [entry.strip() for entry in entries if entry.strip()]


def _collect(entries: Iterable[tuple[str, str]], form: str) -> list[Host]:
    hosts: dict[str, Host] = {}
    named = 0
    for where, text in entries:
        try:
            found = _parse_entry(text)
        except ValueError as error:
            raise LaunchError(
                f"{where}: {str(error) or f'expected {form}'}, got {quoted(text)}"
            ) from None
        for host in found:
            known = hosts.get(host.name)
            if known and (known.slots or host.slots or known.user != host.user):
                raise LaunchError(f"{where}: {host.name} is named twice; give it one line")
            hosts[host.name] = known._replace(mentions=known.mentions + 1) if known else host
        named += len(found)
        if len(hosts) > MAX_NODES or named > 32 * MAX_NODES:
            raise LaunchError(f"{where}: too many hosts; the limit is {MAX_NODES:,}")
    return list(hosts.values())


def _parse_entry(text: str) -> list[Host]:
    target, *settings = " ".join(text.split()).replace(" =", "=").replace("= ", "=").split(" ")
    user, _, name = target.rpartition("@")
    if target.startswith("-") or name.startswith("-"):
        raise ValueError("a host's name cannot start with -, as ssh would take it for an option")
    count = None
    if address := re.fullmatch(rf"({_IPV6})|\[({_IPV6})\](?::(.*))?", name):
        names, count = [address[1] or address[2]], address[3]
    else:
        name, colon, after = name.partition(":")
        names, count = expand_nodes(name), after if colon else None
        if not names or not all(re.fullmatch(_NAME, each) for each in names):
            raise ValueError
    for setting in settings:
        key, equals, value = setting.lower().partition("=")
        if key == "slots" and count is None:
            count = value
        elif not (equals and key in ("max-slots", "max_slots")):
            raise ValueError
    if "@" in target and not re.fullmatch(_NAME, user):
        raise ValueError
    if count is not None and not re.fullmatch("[0-9]{1,9}", count):
        raise ValueError
    if count is not None and not 0 < int(count) <= MAX_LOCAL_RANKS:
        raise ValueError(f"expected 1 to {MAX_LOCAL_RANKS:,} slots")
    return [Host(name, user or None, None if count is None else int(count)) for name in names]
