"""Where each flag of a launch has come from."""

from __future__ import annotations

import sys

from nodelaunch.config.spec import Spec
from nodelaunch.wording import printable


def tell_origins(spec: Spec) -> None:
    """In a dry run, unless every flag was typed."""
    is_wanted = spec.dry_run or spec.parsed.get("script_only") or spec.verbosity == "debug"
    for name, texts in spec.given.items() if is_wanted and spec.origins else ():
        shown = [text.partition("=")[0] if name == "env" else text for text in texts]
        is_bare = not spec.declared()[name].metavar and spec.parsed[name]
        flag = f"--{name}" if is_bare else " ".join(f"--{name}={text}" for text in shown)
        origin = spec.origins.get(name, "the command line")
        print(f"nodelaunch: {printable(flag)} is from {origin}", file=sys.stderr)
