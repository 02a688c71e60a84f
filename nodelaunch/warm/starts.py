"""How an agent's ranks start. `ColdStarts` is all that the agent knows of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from nodelaunch.spec.plan import Plan, RankPlan
from nodelaunch.system.feature import NodeJob, Note
from nodelaunch.system.memory import Memory
from nodelaunch.system.rank import Rank
from nodelaunch.system.runtime import Runtime

if TYPE_CHECKING:
    from nodelaunch.warm.standby import Standby


def choose_starts(job: NodeJob, runtime: Runtime, note: Note) -> ColdStarts:
    if not (job.spec.wants_standbys or job.spec.preload):
        return ColdStarts()
    from nodelaunch.warm.standbys import Standbys

    return Standbys(job, runtime, note)


class ColdStarts:
    """For a job with neither standbys nor --preload. `Standbys` extends it, and says what each
    method is for.
    """

    enabled = False  # whether there are standbys

    def prepare(self, ranks: Sequence[RankPlan], unless: Callable[[], object]) -> None:
        pass

    def take(self, rank: RankPlan) -> Standby | None:
        return None

    def expect_compiling(self, kinds: Collection[str]) -> None:
        """The job's ranks compile such code, as worker/compiling.py names it."""

    def tend(self, plan: Plan, ranks: Sequence[Rank], unless: Callable[[], object]) -> float:
        return math.inf

    def tend_as_spare(self) -> None:
        pass

    def catch_up(self) -> None:
        pass

    def leave_room_for(self, promised: Callable[[], float]) -> None:
        """`promised` gives the bytes that snapshots will take, beyond what they have."""

    def make_room(self) -> int:
        """Returns the bytes that will be free in a moment."""
        return 0

    def without_own_kills(self, before: Memory) -> Memory:
        return before

    def close(self) -> None:
        pass
