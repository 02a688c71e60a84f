"""Text files as people and their editors save them."""

from __future__ import annotations

import codecs
import os
import re

from nodelaunch.errors import LaunchError
from nodelaunch.wording import quoted

_LARGEST = 16 << 20


def read_typed_file(path: str, what: str, fix: str = "check its path") -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        problem = f"cannot read the {what} {quoted(path, 300)} ({error.strerror})"
        raise LaunchError(f"{problem}; {fix}") from None
    if len(data) > _LARGEST:
        raise LaunchError(f"the {what} {quoted(path, 300)} is over 16 MiB; check its path")
    # As arguments are read, so that its bytes reach a rank unchanged in any locale.
    return os.fsdecode(decode(data).encode("utf-8", errors="surrogateescape"))


def decode(data: bytes) -> str:
    """With no byte-order mark, and with plain line ends. Bytes that are not UTF-8 are kept."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = data.decode("utf-8", errors="surrogateescape")
    # A mark can also begin a later line, where files were joined.
    return re.sub("(?m)^\ufeff+", "", re.sub("\r+\n|\r", "\n", text)).rstrip("\x1a")
