"""Text files as people and their editors save them."""

from __future__ import annotations

import os

from nodelaunch.errors import LaunchError
from nodelaunch.wording import quoted

_LARGEST = 16 << 20


def read_typed_file(path: str, what: str, fix: str = "check its path") -> str:
    """With plain line ends. Bytes that are not UTF-8 are kept."""
    shown = f"the {what} {quoted(path, 300)}"
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {shown} ({error.strerror}); {fix}") from None
    if len(text) > _LARGEST:
        raise LaunchError(f"{shown} is over 16 MiB; check its path")
    if "\0" in text:
        raise LaunchError(f"{shown} has NUL bytes, as UTF-16 does; save it as UTF-8")
    # As arguments are read, so that its bytes reach a rank unchanged in any locale.
    return os.fsdecode(text.encode(errors="surrogateescape"))
