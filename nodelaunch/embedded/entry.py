"""The command that starts this very nodelaunch in the interpreter of the program that calls it."""

from __future__ import annotations

import os
import sys

CALL = "NODELAUNCH_CALL"  # from launch() to its launcher


def launcher_command(entry: str) -> list[str]:
    """`entry` is for cli/main.py. The interpreter may lack nodelaunch, or have another version;
    all else must be its own, as the ranks' torch is.
    """
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = (
        f"import sys; sys.path[:] = [{home!r}, *filter(None, sys.path)]; import nodelaunch; "
        "sys.path.append(sys.path.pop(0)); "
        f"from nodelaunch.cli.main import main; main({entry!r})"
    )
    return [sys.executable, "-c", code]
