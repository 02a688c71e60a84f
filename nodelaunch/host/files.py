"""Reads in which a missing file or folder is an empty one."""

from __future__ import annotations

import os


def read_text(path: str) -> str:
    """The file's stripped text; empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
