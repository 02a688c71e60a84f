"""The command that starts this very nodelaunch in the interpreter of the program that calls it."""

from __future__ import annotations

from nodelaunch.system.interpreter import own_command

CALL = "NODELAUNCH_CALL"  # from launch() to its launcher


def launcher_command(entry: str) -> list[str]:
    """`entry` is for cli/main.py."""
    return own_command(f"from nodelaunch.cli.main import main; main({entry!r})", is_this_copy=True)
