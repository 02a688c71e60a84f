"""What an agent can tell about its ranks while they run."""

from __future__ import annotations

from typing import NamedTuple


class Progress(NamedTuple):
    """Lengths of time on the agent's own clock, measured at the ranks' pipes."""

    attempt: int
    quiet_for: float  # since any output or heartbeat, or an excuse
    unexcused_for: float  # since the start, a stalled reader, Ctrl-Z or a debugger
    has_shown_any: bool
    late_ranks: tuple[int, ...] = ()  # they call heartbeat(), and are overdue


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Stack(NamedTuple):
    rank: int
    state: str  # as ps shows it
    frames: tuple[Frame, ...]  # of the main thread, innermost first
    native: tuple[str, ...] = ()

    @property
    def in_debugger(self) -> bool:
        return any(frame.file.endswith(("/pdb.py", "/bdb.py")) for frame in self.frames)
