"""Decides, between attempts, what this node runs next."""

from __future__ import annotations

import time
from collections.abc import Callable

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.node.health import check_health
from nodelaunch.node.node import Node
from nodelaunch.plan import restarts
from nodelaunch.plan.ranks import Plan
from nodelaunch.plan.restarts import Failure
from nodelaunch.plan.variables import RESULT_FOLDER
from nodelaunch.report.outcome import Cause, Outcome


class Rounds:
    """For a node that decides alone. `elastic` has the kind that agrees with other nodes."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.cause: Cause | None = None  # why the job ended, once `next_plan` has said so
        self.verdict = ""  # why it did not start again
        self.agreed = True  # whether that cause is the whole job's, and not just this node's
        self.interruption: Cause | None = None  # another node's reason to end this attempt
        # Whether word of another node's failure can come at all. In a submitted job srun brings it.
        self.has_peers = node.job.world.nodes > 1 and RESULT_FOLDER in node.machine.environ
        self._failures: list[Failure] = []
        self._restarts, self._began = 0, 0.0
        self._restarting = False

    def next_plan(self, last: Outcome | None, as_spare: Callable[[], object]) -> Plan | None:
        """Waits until the next attempt may start. None means that the job is over.

        `as_spare` is called now and then while the job runs without this node.
        """
        node = self.node
        if last:
            self.cause = last.cause
            if not (self._restarting and last.cause) or last.survivors:
                return None
            self._restarts += 1
            self.pause_for_restart(self._restarts, restarts.delay(node.spec, self._failures))
        if problem := not node.orders.stop and check_health(node):
            raise LaunchError(problem, LAUNCH_FAILED)
        if node.orders.stop:
            self.cause = node.orders.stop
            return None
        self._began, self._restarting = time.monotonic(), False
        return node.job.plan(self._restarts)

    def ending(self, cause: Cause | None) -> None:
        """The attempt is about to be stopped for this reason, or has succeeded."""
        if cause and cause.is_failure and self.node.spec.restarts:
            spec, now = self.node.spec, time.monotonic()
            failure = Failure.of(now, now - self._began, cause.status, cause.error)
            self._failures = restarts.remember(spec, self._failures, failure)
            self.verdict = restarts.refusal(spec, self._failures, self._restarts) or ""
            self._restarting = not self.verdict

    def grace(self) -> float:
        """Before a restart it is short, as the survivors are mostly stuck in a collective."""
        spec = self.node.spec
        return spec.restart_grace if self._restarting and not self.node.orders.stop else spec.grace

    def pause_for_restart(self, number: int, pause: float) -> None:
        node = self.node
        if not node.orders.stop:
            budget = "" if node.spec.restart_window else f" of {node.spec.restarts}"
            node.console.warning(f"restart {number}{budget}")
            if pause:
                node.console.info(f"it keeps failing early in the same way: waiting {pause:g} s")
                node.loop.run_until(lambda: node.orders.stop, pause)

    def close(self) -> None:
        """Called once, after the last attempt, however the job ended."""
