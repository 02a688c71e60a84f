"""--fail_on: the first line of output that matches."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nodelaunch.wording import quoted

# Longer lines are cut, as a pattern with .* takes time in the square of the length.
_LONGEST = 4096
_MOST_CPU = 2.0  # seconds, for one read of a rank's output


class Match(NamedTuple):
    pattern: str
    line: str


class FailOn:
    def __init__(self, patterns: Sequence[re.Pattern[str]], warn: Callable[[str], object]) -> None:
        self._patterns, self._warn = list(patterns), warn
        self._trying: re.Pattern[str] | None = None
        signal.signal(signal.SIGVTALRM, self._interrupt)

    def find(self, output: bytes) -> Match | None:
        """Colours do not count, and each redrawing of a progress bar is a line."""
        text = output.decode(errors="replace")
        if "\x1b" in text:
            text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
        while self._patterns:
            signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU)
            try:
                return self._search(text.splitlines())
            except _TooSlow as slow:
                self._patterns.remove(slow.args[0])
                self._warn(
                    f"--fail_on {quoted(slow.args[0].pattern)} has taken over {_MOST_CPU:g} s, and "
                    "is given up for this attempt; avoid a repeat within a repeat, as in (a+)+"
                )
            finally:
                self._trying = None
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return None

    def _search(self, lines: Sequence[str]) -> Match | None:
        for line in lines:
            for pattern in self._patterns:
                self._trying = pattern
                if pattern.search(line, 0, _LONGEST):
                    return Match(pattern.pattern, line[:_LONGEST].strip())
        return None

    def _interrupt(self, *_: object) -> None:
        """A pattern can backtrack for years, and the loop would see no signal meanwhile."""
        if self._trying:
            raise _TooSlow(self._trying)


class _TooSlow(Exception):
    pass
