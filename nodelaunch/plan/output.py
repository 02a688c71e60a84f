"""Where each of a rank's two streams goes."""

from typing import NamedTuple

from nodelaunch.config.spec import Spec
from nodelaunch.config.values import EVERY_RANK, LAST
from nodelaunch.plan.world import World

TIME = "${time}"  # stays in a prefix, to be filled in for each block of lines
_TEE_PREFIX = "[${role_name}${local_rank}]:"


class Route(NamedTuple):
    console: bool = True
    prefix: str = ""
    files: tuple[str, ...] = ()
    matches_file: str | None = None  # gets the lines that hold one of `needles`
    needles: tuple[str, ...] = ()


def route_output(
    spec: Spec, world: World, rank: int, local_rank: int, attempt_folder: str | None, stamp: str
) -> tuple[Route, Route]:
    """For stdout and stderr. `attempt_folder` is None when there is no log folder."""

    def bits(choice: dict[int, int] | None) -> int:
        return choice.get(local_rank, choice.get(EVERY_RANK, 0)) if choice else 0

    teed, redirected = bits(spec.tee), bits(spec.redirects)
    logged = teed | redirected if spec.splits_streams else 3
    hidden = (3 if spec.enable_each_rank_log else redirected) & ~teed
    if not (
        is_chosen(spec.ranks_filter, rank, world.size)
        and is_chosen(spec.local_ranks_filter, local_rank, world.local_size)
    ):
        hidden = 3

    def route(bit: int, name: str, needles: tuple[str, ...]) -> Route:
        files = []
        if spec.enable_each_rank_log:
            files.append(f"{spec.enable_each_rank_log}/{stamp}_rank{rank}.log")
        if attempt_folder and logged & bit:
            files.append(f"{attempt_folder}/{local_rank}/{name}.log")
        prefix = spec.log_prefix
        if prefix is None:
            prefix = _TEE_PREFIX if teed & bit else ""
        fields = {
            "host": world.host,
            "rank": rank,
            "local_rank": local_rank,
            "role_name": spec.role_name,
        }
        for field, value in fields.items():
            prefix = prefix.replace(f"${{{field}}}", str(value))
        matches = f"{attempt_folder}/filtered_{name}.log" if attempt_folder and needles else None
        return Route(not hidden & bit, prefix, tuple(files), matches, needles)

    return (
        route(1, "stdout", spec.duplicate_stdout_filters or ()),
        route(2, "stderr", spec.duplicate_stderr_filters or ()),
    )


def is_chosen(chosen: frozenset[int] | None, rank: int, size: int) -> bool:
    return not chosen or rank in chosen or (LAST in chosen and rank == size - 1)
