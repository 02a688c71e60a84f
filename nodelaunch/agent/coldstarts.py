"""How ranks start in a job with neither standbys nor --preload. agent/standbys.py extends it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from nodelaunch.host.memory import Memory
from nodelaunch.plan.ranks import Plan, RankPlan

if TYPE_CHECKING:
    from nodelaunch.agent.standby import Standby


class ColdStarts:
    enabled = False  # whether there are standbys

    def prepare(self, ranks: Sequence[RankPlan], unless: Callable[[], object]) -> None:
        pass

    def take(self, rank: RankPlan) -> Standby | None:
        return None

    def has_torch(self, standby: Standby) -> bool:
        return False

    def tend(self, plan: Plan, ended: Collection[int], unless: Callable[[], object]) -> float:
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
