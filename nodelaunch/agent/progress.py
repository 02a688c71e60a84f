"""Measures the ranks' progress at their pipes. The coordinator judges whether it is a hang."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.rank import Rank
from nodelaunch.protocol.evidence import Progress, Stack
from nodelaunch.runtime.runtime import Runtime


class ProgressMeter:
    """Of one attempt. It goes on after the ranks here have ended, as those elsewhere may not."""

    def __init__(self, job: NodeJob, runtime: Runtime, attempt: int, ranks: Sequence[Rank]) -> None:
        self._job, self._runtime, self._attempt, self._ranks = job, runtime, attempt, ranks
        self._excused_at = time.monotonic()  # no silence before this counts
        self._progress_at, self._was_debugging = 0.0, False

    def read(self) -> Progress | None:
        if not self._job.spec.watches_for_hangs:
            return None
        ranks, timeout = self._ranks, self._job.spec.hang_timeout or math.inf
        excuses = [self._runtime.signals.suspended_at, *(rank.excused_at() for rank in ranks)]
        since = max([self._excused_at, *excuses])
        self._progress_at = max([self._progress_at, *(rank.progress_at() for rank in ranks)])
        beats = {rank.plan.rank: rank.last_beat() for rank in ranks if not rank.end}
        now = time.monotonic()
        late = tuple(rank for rank, at in beats.items() if at and max(at, since) + timeout <= now)
        quiet_for = now - max(self._progress_at, since)
        return Progress(self._attempt, quiet_for, now - since, bool(self._progress_at), late)

    def take_stacks(self, then: Callable[[tuple[Stack, ...]], object]) -> None:
        from nodelaunch.system.background import in_background

        def take() -> Sequence[Stack]:
            from nodelaunch.monitors.stacks import take_stacks

            return take_stacks([rank.live for rank in self._ranks], self._job.machine.environ)

        def on_taken(stacks: Sequence[Stack] | None) -> None:
            is_debugging = any(stack.in_debugger for stack in stacks or ())
            if is_debugging or self._was_debugging:  # nothing tells when it left the debugger
                self._excused_at = time.monotonic()
            self._was_debugging = is_debugging
            then(tuple(stacks or ()))

        in_background(self._runtime.tree, take, on_taken)
