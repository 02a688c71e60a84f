"""What agents write to the driver: marked lines, among whatever a remote shell may print.

    @nl@TOKEN KIND PAYLOAD

TOKEN tells the hosts apart where they share a pipe. KIND is 1 or 2 for the ranks' stdout or stderr
in base64, "." for a JSON message, and "+" for a piece of either. Lines are short, as srun passes
on no more than 1,024 bytes at a time. Messages from the driver are plain lines of JSON.
"""

from __future__ import annotations

import binascii
import json
from typing import NamedTuple

from nodelaunch.node.channel import Message

PROTOCOL = 1  # raise it when two installs could no longer work together
MARK = b"@nl@"
_PIECE = 900
_LONGEST_MESSAGE = 1 << 26


class Frame(NamedTuple):
    token: str
    message: Message | None = None
    fd: int = 0
    output: bytes = b""


def frame_message(token: str, message: Message) -> bytes:
    text = json.dumps(message, separators=(",", ":")).replace("@", "\\u0040")  # never a MARK
    return _frame(token, b".", text.encode())


def frame_output(token: str, fd: int, data: bytes) -> bytes:
    return _frame(token, b"%d" % fd, binascii.b2a_base64(data, newline=False))


def _frame(token: str, kind: bytes, text: bytes) -> bytes:
    *pieces, last = (text[start : start + _PIECE] for start in range(0, len(text) or 1, _PIECE))
    head = MARK + token.encode()
    return b"".join(
        [*(b"%s + %s\n" % (head, p) for p in pieces), b"%s %s %s\n" % (head, kind, last)]
    )


class Decoder:
    def __init__(self) -> None:
        self._pieces: dict[str, bytearray] = {}

    def feed(self, line: bytes) -> Frame | None:
        """None for a piece. Raises ValueError for a line that is no frame."""
        _, mark, rest = line.rpartition(MARK)
        if not mark:
            raise ValueError("no frame")
        name, kind, payload = rest.removesuffix(b"\r").split(b" ", 2)
        token = name.decode("ascii")
        text = self._pieces.pop(token, bytearray())
        text += payload
        if kind == b"+" and len(text) < _LONGEST_MESSAGE:
            self._pieces[token] = text
            return None
        if kind in (b"1", b"2"):
            return Frame(token, None, int(kind), binascii.a2b_base64(text))
        try:
            message = json.loads(text) if kind == b"." else None
        except RecursionError:
            message = None
        if not isinstance(message, dict) or not isinstance(message.get("is"), str):
            raise ValueError("not a message")
        return Frame(token, message)
