"""TOML that people have typed."""

from __future__ import annotations

import sys
from typing import Any

from nodelaunch.errors import LaunchError


def parse_toml(text: str, source: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{source}: {error}; expected TOML, with text in quotes") from None
    return document
