"""What git says of the user's code."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nodelaunch.system.files import read_text
from nodelaunch.system.programs import ask

# In the top folder of a copy that --copy_code has made. It holds the path of the original.
COPY_MARK = ".nodelaunch-copy"


def original_path(path: str) -> str:
    """Its absolute path; for a file in a copy, that of the file that was copied."""
    folder = path = os.path.realpath(path)
    while (folder := os.path.dirname(folder)) != "/":
        if root := read_text(f"{folder}/{COPY_MARK}"):
            return os.path.join(root, os.path.relpath(path, folder))
    return path


def find_repository(folder: str) -> str:
    """Its top folder; empty outside one, and in a copy, which may lie inside the original."""
    while not os.path.exists(f"{folder}/.git"):
        if folder == "/" or os.path.exists(f"{folder}/{COPY_MARK}"):
            return ""
        folder = os.path.dirname(folder)
    return folder


def read_commit(root: str, script: str, environ: Mapping[str, str]) -> tuple[str, bool] | None:
    """The commit, and whether a tracked file differs from it or the script is not in it."""
    options = ["--porcelain=v2", "--branch", "--untracked-files=no"]
    lines = ask(["git", "--no-optional-locks", "-C", root, "status", *options], environ).out
    if not lines.startswith("# branch.oid ") or lines.split()[2] == "(initial)":
        return None
    untracked = ["git", "--literal-pathspecs", "ls-files", "--others", "--", script]
    is_changed = any(line[0] != "#" for line in lines.splitlines())
    return lines.split()[2], is_changed or bool(ask(untracked, environ).out)
