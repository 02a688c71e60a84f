"""Slurm's compressed forms: node lists such as box[01-04,09], and counts such as 2(x3),1."""

from __future__ import annotations

import itertools
import math
import re

from nodelaunch.config.limits import MAX_NODES

_FORM = "expected names such as boxa,box[01-04,09]"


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
