"""Sets of small numbers in the kernel's list form: 0-3,8."""

from __future__ import annotations

from collections.abc import Iterable

LARGEST = 65_535


def parse_ranges(text: str) -> tuple[int, ...]:
    spans = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(e.isascii() and e.isdigit() and len(e) < 10 for e in ends):
            raise ValueError("expected numbers and ranges, such as 0-3,8")
        first, last = int(ends[0]), int(ends[-1])
        if first > last or last > LARGEST:
            raise ValueError(f"expected rising ranges of numbers up to {LARGEST:,}")
        spans.append((first, last))
    numbers: list[int] = []
    for first, last in sorted(spans):
        if numbers and first <= numbers[-1]:
            raise ValueError(f"expected each number once ({first} is repeated)")
        numbers.extend(range(first, last + 1))
    return tuple(numbers)


def format_ranges(numbers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)


def name_ranks(ranks: Iterable[int]) -> str:
    """For a message, as in: rank 2, or ranks 0-1,3."""
    numbers = set(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {format_ranges(numbers)}"
