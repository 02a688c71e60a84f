"""Whether the ranks have stopped making progress, and the stacks that show where."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from nodelaunch.config.ranges import name_ranks
from nodelaunch.config.spec import Spec
from nodelaunch.protocol.evidence import Progress, Stack

_STACKS_WAIT = 25.0


def overdue(spec: Spec, reports: Collection[Progress]) -> str:
    """Only what every node has measured counts. So late news can delay a verdict, and never
    bring one about.
    """
    timeout = spec.hang_timeout or math.inf
    late = [rank for report in reports for rank in report.late_ranks]
    if late and all(report.unexcused_for >= timeout for report in reports):
        return f"no heartbeat from {name_ranks(late)} for {timeout:g} s"
    has_shown_any = any(report.has_shown_any for report in reports)
    limit = timeout if has_shown_any else spec.first_progress_timeout or timeout
    if reports and all(report.quiet_for >= limit for report in reports):
        return f"no rank has shown {'' if has_shown_any else 'any '}progress for {limit:g} s"
    return ""


class Inquiry:
    """A request to the running nodes for their ranks' stacks."""

    def __init__(self, number: int, agents: Iterable[str], now: float) -> None:
        self.number, self.awaited = number, set(agents)
        self.stacks: list[Stack] = []
        self.is_for_user = False
        self._deadline = now + _STACKS_WAIT

    def is_over(self, now: float) -> bool:
        return not self.awaited or now >= self._deadline
