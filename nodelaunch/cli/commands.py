"""Each command, with its module and function. A command's code is imported once it is chosen."""

from __future__ import annotations

import os
from collections.abc import Sequence

_NEWER = {
    **{name: (name, "main") for name in ("report", "exec")},
    **{name: ("steer", name) for name in ("signal", "restart", "drain")},
}
COMMANDS = {
    **{name: (name, "main") for name in ("run", "check", "stacks", "clean", "submit")},
    **{name: (name, "main") for name in ("status", "logs")},
    **{name: ("jobs", name) for name in ("wait", "stop")},
    **_NEWER,
}


def command_in(argv: Sequence[str]) -> str:
    """Empty for the agent. A script that has the name of a newer command still runs."""
    word = argv[0] if argv and argv[0] in COMMANDS else ""
    is_script = word in _NEWER and (os.path.isfile(word) or os.path.isfile(f"{word}/__main__.py"))
    return "" if is_script else word
