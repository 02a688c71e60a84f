"""What agents write to the driver: marked lines, among whatever a remote shell may print.

    @nl@TOKEN KIND PAYLOAD

TOKEN tells the hosts apart where they share a pipe. KIND is 1 or 2 for the ranks' stdout or stderr
in base64, "." for a JSON message, and "+" for a piece of either. Lines are short, as srun passes
on no more than 1,024 bytes at a time. Messages from the driver are plain lines of JSON.
"""

from __future__ import annotations

import binascii
from typing import NamedTuple

from nodelaunch.control.codec import Decoder, encode
from nodelaunch.transport import messages

MARK = b"@nl@"
_PIECE = 900
_LONGEST_MESSAGE = 1 << 26

decoder = Decoder(messages)


class Output(NamedTuple):
    fd: int
    data: bytes


def frame(token: str, message: object) -> bytes:
    if isinstance(message, Output):
        kind, text = b"%d" % message.fd, binascii.b2a_base64(message.data, newline=False)
    else:
        kind, text = b".", encode(message)
    *pieces, last = (text[start : start + _PIECE] for start in range(0, len(text) or 1, _PIECE))
    head = MARK + token.encode()
    return b"".join(
        [*(b"%s + %s\n" % (head, p) for p in pieces), b"%s %s %s\n" % (head, kind, last)]
    )


class FrameReader:
    def __init__(self) -> None:
        self._pieces: dict[str, bytearray] = {}

    def feed(self, line: bytes) -> tuple[str, object] | None:
        """A token and its message; None for a piece. Raises ValueError for what is no frame."""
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
            return token, Output(int(kind), binascii.a2b_base64(text))
        if kind != b"." or not hasattr(message := decoder.decode(text), "_fields"):
            raise ValueError("not a message")
        return token, message
