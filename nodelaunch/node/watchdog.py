"""--hang_timeout: notices that the ranks have stopped making progress."""

from __future__ import annotations

import time
from collections.abc import Callable

from nodelaunch.errors import HANG
from nodelaunch.node.node import Node
from nodelaunch.plan.ranges import name_ranks
from nodelaunch.report.hang import Stack, describe_stacks
from nodelaunch.report.outcome import Cause


class Watchdog:
    """Sleeps until a hang could be due, and only then looks at the ranks' progress."""

    def __init__(self, node: Node, on_hang: Callable[[Cause], object]) -> None:
        self._node, self._ranks, self._on_hang = node, node.ranks, on_hang
        self._timeout = node.spec.hang_timeout or float("inf")
        self._first_timeout = node.spec.first_progress_timeout or self._timeout
        self._began = self._excused_at = time.monotonic()  # no silence before this counts
        self._was_debugging = self._cancelled = False
        self._timer = node.loop.after(min(self._timeout, self._first_timeout), self._check)

    def cancel(self) -> None:
        self._cancelled = True
        self._timer.cancel()

    def _check(self) -> None:
        if self._overdue():
            self._node.take_stacks(self._judge)

    def _judge(self, stacks: list[Stack]) -> None:
        if self._cancelled:
            return
        debugging = any(stack.in_debugger for stack in stacks)
        if debugging or self._was_debugging:  # we cannot tell when it left the debugger
            self._excused_at = time.monotonic()
        self._was_debugging = debugging
        if why := self._overdue():  # still, now that taking the stacks has taken time
            cause = Cause.now("hang", HANG, f"hang, seen on {self._node.job.world.host}: {why}")
            self._on_hang(cause._replace(error=describe_stacks(stacks)))

    def _overdue(self) -> str | None:
        """Says what is overdue, or sets the timer for when something could be."""
        now = time.monotonic()
        since = max(self._excused_at, self._node.orders.suspended_at)
        since = max([since, *(rank.excused_at() for rank in self._ranks)])
        beats = {r.plan.rank: beat for r in self._ranks if not r.end and (beat := r.last_beat())}
        progress = self._node.progress_at()
        if self._node.progress_elsewhere > self._began:
            progress = max(progress, self._node.progress_elsewhere)

        if late := [
            rank for rank, beat in beats.items() if max(beat, since) + self._timeout <= now
        ]:
            return f"no heartbeat from {name_ranks(late)} for {self._timeout:g} s"
        limit = self._timeout if progress else self._first_timeout
        due = max(progress, since) + limit
        if due <= now:
            return f"no rank has shown {'' if progress else 'any '}progress for {limit:g} s"
        due = min(
            [due, now + self._timeout, *(max(b, since) + self._timeout for b in beats.values())]
        )
        self._timer = self._node.loop.after(due - now, self._check)
        return None


class ProgressNews:
    """For the watchdogs of other nodes, whose own ranks may be silent."""

    def __init__(self, node: Node) -> None:
        self._node, self._told = node, 0.0

    def take(self) -> int | None:
        """The attempt whose ranks have shown progress since the last call, if any."""
        before = self._told
        self._told = self._node.progress_at() if self._node.spec.watches_for_hangs else 0
        return self._node.attempt if self._told > before else None
