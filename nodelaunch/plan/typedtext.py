"""Text files as people and their editors save them."""

from __future__ import annotations

import codecs
import re


def decode(data: bytes) -> str:
    """With no byte-order mark, and with plain line ends. Bytes that are not UTF-8 are kept."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = data.decode("utf-8", errors="surrogateescape")
    # A mark can also begin a later line, where files were joined.
    return re.sub("(?m)^\ufeff+", "", re.sub("\r+\n|\r", "\n", text)).rstrip("\x1a")
