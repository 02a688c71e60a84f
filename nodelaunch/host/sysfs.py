"""Forgiving reads of /sys and /proc, or of a captured copy of them."""

from __future__ import annotations

from nodelaunch.config.ranges import parse_ranges
from nodelaunch.host.files import read_text


def read_list(path: str) -> frozenset[int]:
    """A set written as 0-3,8."""
    return as_set(read_text(path))


def as_set(text: str) -> frozenset[int]:
    try:
        return frozenset(parse_ranges(text))
    except ValueError:
        return frozenset()


def read_mask(path: str) -> frozenset[int]:
    """A set written as 00000000,0000ffff."""
    try:
        mask = int(read_text(path).replace(",", ""), 16)
    except ValueError:
        return frozenset()
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def read_fields(path: str) -> dict[str, str]:
    """A file of "Name: value" lines."""
    pairs = (line.partition(":") for line in read_text(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}
