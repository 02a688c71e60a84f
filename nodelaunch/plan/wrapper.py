"""--wrap: the words that stand before a rank's command."""

from __future__ import annotations

import re

from nodelaunch.config.spec import Spec
from nodelaunch.config.values import WRAPPER_FIELD
from nodelaunch.plan.output import is_chosen
from nodelaunch.plan.world import World

# These take a script, where others take a command: they stand in the place of the interpreter.
_SCRIPT_RUNNERS = r"coverage[0-9.-]*|viztracer|pyinstrument|memray|scalene|kernprof"


def wrapper_of(
    spec: Spec, world: World, rank: int, local_rank: int, attempt: int
) -> tuple[str, ...]:
    if not is_chosen(spec.wrap_ranks, rank, world.size):
        return ()
    fields = {"rank": rank, "local_rank": local_rank, "host": world.host, "attempt": attempt}
    return tuple(
        re.sub(WRAPPER_FIELD, lambda field: str(fields[field[1]]), word) for word in spec.wrap or ()
    )


def runs_script(wrapper: tuple[str, ...]) -> bool:
    """Also behind another wrapper, as in: timeout 60 coverage run."""
    line = " ".join(word.rpartition("/")[2].replace(" ", "") for word in wrapper)
    runner = rf"^({_SCRIPT_RUNNERS})( |$)| ({_SCRIPT_RUNNERS}) run( |$)"
    python = r"(^| )python[0-9.]*( -[XW] \S+| -[^m ]\S*)*( -m |$)"
    return bool(re.search(f"{runner}|{python}", line))
