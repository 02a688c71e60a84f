"""--fail_on: the first line of output that matches."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST = 4096  # of a line, as a pattern with .* takes time in the square of its length


class Match(NamedTuple):
    pattern: str
    line: str


def find_match(patterns: Sequence[re.Pattern[str]], output: bytes) -> Match | None:
    """Colours do not count, and each redrawing of a progress bar is a line."""
    text = output.decode(errors="replace")
    if "\x1b" in text:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    for line in text.splitlines():
        for pattern in patterns:
            if pattern.search(line, 0, _LONGEST):
                return Match(pattern.pattern, line[:_LONGEST].strip())
    return None
