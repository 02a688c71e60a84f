"""Finds a rank's own error in the last of its output, and tells whether it only reports the
loss of a peer, by what torch, gloo and NCCL print in that case.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_LOST_PEER = "|".join(
    (
        # gloo
        r"(gloo|NCCL|nccl|c10d|TCPStore).*Connection (closed|reset) by|connectFullMesh failed",
        r"gloo/transport/\S+\] (Read error|writev|Timed out|Socket closed|connect )",
        r"failed to pass monitoredBarrier",
        # The store. Torch 1.x raises a bare RuntimeError, and misspells one text.
        r"Connection was likely closed|DistNetworkError(?!.*failed to listen)|DistStoreError",
        r"retr(ie|ei)ving ncclUniqueId|Timed out initializing process group|wait timeout after",
        r"RuntimeError: (Socket Timeout|Connection reset by peer|Broken pipe)",
        r"RuntimeError: connect\(\) timed out|Timed out after .* waiting for clients",
        r"The client socket has (timed out|failed to connect)",
        # NCCL
        r"ncclRemoteError|remote process exited|NCCL communicator was aborted",
        r"unhandled system error|ncclSystemError|Software caused connection abort",
        r"while polling for opId|Connection closed by remote peer|Got completion from peer",
        r"socket(Start|Poll)Connect.*(Connection refused|timed out|No route to host)",
        # Torch's watchdog over NCCL
        r"(Watchdog c|C)aught collective operation timeout|Some NCCL operations have failed",
        r"WorkNCCL\(.*before timing out|NCCL (timeout|operation timed out) in|Operation timed out!",
        r"Received a (global )?(dump|timeout) signal|Observed flight recorder dump signal",
        r"due to collective timeout or exception|remote error detected from rank",
    )
)
# NCCL wraps these in the words above, but they are this rank's own.
_OWN = (
    r"CUDA (error|failure)|HIP error|ncclUnhandledCudaError|Duplicate GPU detected"
    r"|No space left on device|creating shared memory segment|Too many open files"
    r"|no socket interface found|Cannot allocate memory|Call to ibv_(reg_mr|create|open)"
)
# A line from one of torch's own threads, which come between those of a traceback and after it.
C10D_LOG = (
    r"\[[IWEF]\d* (\S+ )*?(ProcessGroupNCCL|TCPStore|NCCLUtils|FlightRecorder)\w*\.[ch]pp:\d+\]"
)
# Once rank 0's store has gone, every other rank prints all of this each second.
_NOISE = (
    rb'(?m)^.*(Failed to check the "should dump" flag|Failed to check the signal'
    rb"|TCPStore\.cpp:\d+\] \[c10d\] \w+ failed on |Exception raised from (send|recv)Bytes"
    rb"|frame #\d+: ).*\n*"
)
_TRACEBACK = "Traceback (most recent call last):"
_OPENERS = (_TRACEBACK, "Fatal Python error:", "terminate called ")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
# What faulthandler adds would crowd out the Python stack. It stays in the rank's own output.
_NATIVE = ("Extension modules: ", "Current thread's C stack trace", '  Binary file "')
_DECORATION = r"\x1b\[[0-9;?]*[A-Za-z]|(?m:^\[rank\d+\]: ?)"
_MOST_LINES = 40
_PLAIN_LINES = 8


def tells_of_lost_peer(text: str) -> bool:
    return bool(re.search(_LOST_PEER, text)) and not re.search(_OWN, text)


def tells_of_timeout(text: str) -> bool:
    return bool(re.search("(?i)timeout|timed out", text))


def tells_of_wrong_size(text: str) -> bool:
    return bool(re.search(r"op\.preamble\.length <= op\.nbytes", text))


def without_noise(output: bytes) -> bytes:
    """Less the warnings that torch repeats, and its native frames. Quick when there are none."""
    if not any(sign in output for sign in (b"TCPStore", b"frame #", b"Exception raised from")):
        return output
    return re.sub(_NOISE, b"", output)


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
    if not (output := without_noise(output)):
        return LastWords("", False, False, False)
    text = re.sub(_DECORATION, "", output.decode(errors="replace"))
    # Of a line that was redrawn, only its last state was on the screen.
    lines = [line.rstrip().rpartition("\r")[2][:1000] for line in text.rstrip().split("\n")]
    starts = [n for n, line in enumerate(lines) if any(opener in line for opener in _OPENERS)]
    # Errors while the interpreter shuts down come after the one that made it do so.
    starts = [n for n in starts if not lines[n - 1].startswith("Exception ignored")] or starts
    if not starts or _lines_after_error(lines[starts[-1] :]) > _MOST_LINES:
        shown = "\n".join(lines[-_PLAIN_LINES:]).strip("\n")
        return LastWords(shown, False, False, tells_of_lost_peer(shown))

    last = first = starts.pop()
    while starts and _continues(lines, starts[-1], first):
        following, first = first, starts.pop()
        root = lines[first:following]
    if first == last:
        root = lines[first:]
    # The start of a chain is what happened; a lost peer in a later link is only clean-up failing.
    if _TRACEBACK in root[0]:
        root = [line for line in root if not re.search(C10D_LOG, line)]
    else:  # an abort, whose reason torch has logged before it
        logged = [n for n in range(first) if re.search(C10D_LOG, lines[n])][-_PLAIN_LINES:]
        logged = [n for n in logged if _lines_after_error(lines[n:first]) < _PLAIN_LINES]
        is_abort = "Aborted" in root[0] or "terminate called " in root[0]
        if logged and is_abort:
            root, first = [*lines[logged[0] : first], *root], logged[0]
    lost_peer = tells_of_lost_peer("\n".join(line for line in root if line[:4] != "    "))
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
        "Thread 0x",
        "Current thread",
        "Exception ignored",
        "Traceback",
    )
    own = (line for line in lines[1:] if line and not line.startswith(frames))
    return sum(1 for line in own if not re.search(C10D_LOG, line)) - 1


def _shortened(lines: list[str]) -> str:
    lines = [line for line in lines if not line.startswith(_NATIVE)]
    if len(lines) > _MOST_LINES:
        cut = len(lines) - _MOST_LINES
        lines = [*lines[:10], f"  ... {cut} lines left out ...", *lines[10 + cut :]]
    return "\n".join(lines).rstrip()
