"""Finds a rank's own error in the last of its output."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_TRACEBACK = "Traceback (most recent call last):"
_OPENERS = (_TRACEBACK, "Fatal Python error:", "terminate called ")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
_DECORATION = r"\x1b\[[0-9;?]*[A-Za-z]|(?m:^\[rank\d+\]: ?)"
_MOST_LINES = 40
_PLAIN_LINES = 8

# What gloo, NCCL and the store say when a peer has gone or never came.
_LOST_PEER = (
    r"(gloo|NCCL|nccl|c10d|TCPStore).*Connection (closed|reset) by|Connection was likely closed"
    r"|gloo/transport/\S+\] (Read error|writev|Timed out|Socket closed|connect )"
    r"|connectFullMesh failed|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout|DistNetworkError(?!.*failed to listen)"
    r"|DistStoreError|failed to pass monitoredBarrier"
)


class LastWords(NamedTuple):
    text: str
    is_traceback: bool  # or a crash's stack
    is_final: bool  # the rank said next to nothing after it
    lost_peer: bool

    @property
    def last_line(self) -> str:
        return self.text.rpartition("\n")[2]


@functools.lru_cache(maxsize=256)
def last_words(output: bytes) -> LastWords:
    if not output:
        return LastWords("", False, False, False)
    text = re.sub(_DECORATION, "", output.decode(errors="replace"))
    # Of a line that was redrawn, only its last state was on the screen.
    lines = [line.rstrip().rpartition("\r")[2][:1000] for line in text.rstrip().split("\n")]
    starts = [n for n, line in enumerate(lines) if any(opener in line for opener in _OPENERS)]
    # Errors while the interpreter shuts down come after the one that made it do so.
    starts = [n for n in starts if not lines[n - 1].startswith("Exception ignored")] or starts
    if not starts or _lines_after_error(lines[starts[-1] :]) > _MOST_LINES:
        shown = "\n".join(lines[-_PLAIN_LINES:]).strip("\n")
        return LastWords(shown, False, False, bool(re.search(_LOST_PEER, shown)))

    last = first = starts.pop()
    while starts and _continues(lines, starts[-1], first):
        following, first = first, starts.pop()
        root = lines[first:following]
    if first == last:
        root = lines[first:]
    # The start of a chain is what happened; a lost peer in a later link is only clean-up failing.
    lost_peer = bool(re.search(_LOST_PEER, "\n".join(ln for ln in root if ln[:4] != "    ")))
    is_final = _lines_after_error(lines[last:]) <= _PLAIN_LINES
    return LastWords(_shortened(lines[first:]), True, is_final, lost_peer)


def _continues(lines: list[str], earlier: int, later: int) -> bool:
    if _TRACEBACK not in lines[later]:  # an abort that follows an error closely belongs to it
        return _lines_after_error(lines[earlier:later]) <= _PLAIN_LINES or (
            "terminate called " in lines[earlier]
        )
    return any(line.startswith(_CHAINS) for line in lines[max(later - 3, 0) : later])


def _lines_after_error(lines: list[str]) -> int:
    frames = (
        "  ",
        "\t",
        "frame #",
        "Thread 0x",
        "Current thread",
        "Exception ignored",
        "Traceback",
    )
    return sum(1 for line in lines[1:] if line and not line.startswith(frames)) - 1


def _shortened(lines: list[str]) -> str:
    lines = [ln for ln in lines if not ln.startswith(("Extension modules: ", "frame #"))]
    if len(lines) > _MOST_LINES:
        cut = len(lines) - _MOST_LINES
        lines = [*lines[:10], f"  ... {cut} lines left out ...", *lines[10 + cut :]]
    return "\n".join(lines).rstrip()
