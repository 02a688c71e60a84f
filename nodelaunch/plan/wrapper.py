"""--wrap: the words that stand before a rank's command."""

from __future__ import annotations

import re

from nodelaunch.config.spec import Spec
from nodelaunch.config.values import LAST, WRAPPER_FIELD
from nodelaunch.plan.world import World

# These take a script, where others take a command: they stand in the place of the interpreter.
_SCRIPT_RUNNERS = r"coverage[0-9.-]*|viztracer|pyinstrument|memray|scalene|kernprof"


def wrapper_of(
    spec: Spec, world: World, rank: int, local_rank: int, attempt: int
) -> tuple[str, ...]:
    chosen = spec.wrap_ranks
    if chosen and not (rank in chosen or (LAST in chosen and rank == world.size - 1)):
        return ()
    fields = {"rank": rank, "local_rank": local_rank, "host": world.host, "attempt": attempt}
    return tuple(
        re.sub(WRAPPER_FIELD, lambda field: str(fields[field[1]]), word) for word in spec.wrap or ()
    )


def runs_script(wrapper: tuple[str, ...]) -> bool:
    program = wrapper[0].rpartition("/")[2]
    is_python = re.fullmatch("python[0-9.]*", program)
    return bool(re.fullmatch(_SCRIPT_RUNNERS, program) or (is_python and "-m" in wrapper[1:3]))
