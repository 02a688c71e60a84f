"""A rank can die after it has filled a buffer, and before it has checked the weights there. The
agent then looks at the bytes itself, with no torch. It errs on the safe side: a weight that is not
finite, or nearly so, costs that one save.
"""

from __future__ import annotations

import os

from nodelaunch.snapshot.header import Header

_AT_ONCE = 8 << 20
# For each dtype, its width, and the values of its last byte in which the exponent is at its top.
_SUSPECT = {
    "float16": (2, bytes([*range(0x7C, 0x80), *range(0xFC, 0x100)])),
    "bfloat16": (2, b"\x7f\xff"),
    "float32": (4, b"\x7f\xff"),
    "float64": (8, b"\x7f\xff"),
}


def looks_finite(fd: int, weights: int) -> bool:
    """`weights` has a bit for each tensor to be checked."""
    for number, (offset, size, dtype, *_) in enumerate(Header.read(fd).entries):
        if weights >> number & 1 and dtype in _SUSPECT:
            width, suspects = _SUSPECT[dtype]
            for start in range(offset, offset + size, _AT_ONCE):
                data = os.pread(fd, min(_AT_ONCE, offset + size - start), start)
                last_bytes = data[width - 1 :: width]
                if any(suspect in last_bytes for suspect in suspects):
                    return False
    return True
