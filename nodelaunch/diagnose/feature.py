"""Diagnosis as the agent sees it: checks of the node, and measurements of its ranks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.causes import Cause
from nodelaunch.control.evidence import Stack, Symptom, describe_fault
from nodelaunch.control.news import Work
from nodelaunch.control.stacks import needs_records
from nodelaunch.diagnose.gpumemory import GpuMemory
from nodelaunch.diagnose.hardware import Checkups, check_health
from nodelaunch.diagnose.progress import ProgressMeter
from nodelaunch.spec.plan import Plan
from nodelaunch.system.feature import Feature, NodeJob, RanksReplier, Reporter
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime

if TYPE_CHECKING:
    from nodelaunch.diagnose.queries import Queries

_CHECKUP_WAIT = 2.0  # Seconds to wait for a checkup, so that the cause can name a hardware fault.
_RECORDS_WAIT = 10.0
_FRESH = 30.0  # Seconds for which a check that was made ahead holds.
_NOT_CHECKED = (-math.inf, ("", ""))


class Diagnosis(Feature):
    def __init__(self, job: NodeJob, runtime: Runtime, report: Reporter) -> None:
        self._job, self._runtime, self._report = job, runtime, report
        self.needs_beats = job.spec.samples_collectives
        self._checkups = Checkups(job, runtime)
        self._gpu_memory = GpuMemory(job, runtime)
        self._checked_ahead = _NOT_CHECKED  # When, and with what result.
        self._meter: ProgressMeter | None = None  # None while an attempt's ranks are starting.
        self._ended: Outcome | None = None  # The last attempt, until the node has been checked.
        self._stacks_query = -1  # The number of the last query for stacks, as queries are repeated.
        # The last such query: attempt and rank.
        self._slowness_query: tuple[int, int] | None = None
        self._ranks_replier = RanksReplier(report)

    # Between attempts

    def check_node(self, unless: Callable[[], object]) -> tuple[str, str]:
        """Returns the node's hardware fault and why its --health_check fails, or empty texts."""
        (checked_at, result), self._checked_ahead = self._checked_ahead, _NOT_CHECKED
        return result if time.monotonic() - checked_at < _FRESH else self._check(unless)

    def check_ahead(self, unless: Callable[[], object]) -> None:
        """For a spare that may be needed in a moment. The next `check_node` takes the result."""
        if time.monotonic() - self._checked_ahead[0] >= _FRESH:
            result = self._check(unless)
            self._checked_ahead = time.monotonic(), result

    def _check(self, unless: Callable[[], object]) -> tuple[str, str]:
        job, runtime = self._job, self._runtime
        ended, self._ended = self._ended, None
        if ended:
            self._gpu_memory.begin(ended)
        # A failure has already begun a checkup.
        if not (ended and ended.cause and ended.cause.is_failure):
            self._checkups.begin()
        # Only where the coordinator has a choice of nodes is the result worth waiting for.
        patience = math.inf if job.rendezvous.assigns_ranks else 0
        fault = describe_fault(self._checkups.symptoms(unless, patience))
        if not self._checkups.is_stuck:
            self._gpu_memory.await_free(unless)
        problem = None if unless() else check_health(job.spec, job.machine, runtime, unless)
        return fault, problem or ""

    # While ranks run

    def begin_attempt(self, plan: Plan, start: do.Start, ranks: Sequence[Rank]) -> None:
        self._meter = None

    def watch(self, attempt: int, ranks: Sequence[Rank], first_output: Callable[[], float]) -> None:
        """Call it once the ranks have started. `first_output` gives the time of that, or 0."""
        self._meter = ProgressMeter(self._job, self._runtime, attempt, ranks, first_output)

    def beat(self) -> on.Beat:
        meter = self._meter
        return on.Beat(meter.read(), meter.attempt, meter.work()) if meter else on.Beat()

    def on_order(self, order: do.Order) -> None:
        meter = self._meter if self._meter and self._meter.attempt == order.attempt else None
        match order.command:
            case do.StacksQuery(number) if number != self._stacks_query:
                self._stacks_query = number
                self._reply_with_stacks(number, meter)
            case do.SlownessQuery(rank) if meter and self._slowness_query != (order.attempt, rank):
                self._slowness_query = order.attempt, rank
                self._queries(meter).find_slowness(rank, self._report)
            case do.RanksQuery(request) if meter and self._ranks_replier.is_new(request):
                self._queries(meter).measure(partial(self._ranks_replier.reply, request))

    def _reply_with_stacks(self, number: int, meter: ProgressMeter | None) -> None:
        if not meter:
            self._report(on.StacksReply(number, (), None))
            return

        def reply(stacks: tuple[Stack, ...]) -> None:
            meter.note_stacks(stacks)
            self._report(on.StacksReply(number, stacks, meter.read()))

        self._queries(meter).take_stacks(reply)

    def _queries(self, meter: ProgressMeter) -> Queries:
        from nodelaunch.diagnose.queries import Queries

        return Queries(self._runtime.tree, meter.ranks, self._job.machine.environ)

    # When ranks have failed

    def on_failure(self, own: Cause | None, told: Cause | None) -> tuple[Stack, ...]:
        """Call it before the ranks are stopped, with this node's cause and the coordinator's.
        Returns the ranks' stacks and records, if those may show that another rank is to blame.
        """
        self._checkups.begin(own.error if own else "")
        cause = next((cause for cause in (own, told) if cause and needs_records(cause)), None)
        if not (cause and self._meter):
            return ()
        taken: list[tuple[Stack, ...]] = []
        self._queries(self._meter).take_stacks(taken.append, cause)
        self._runtime.loop.run_until(lambda: taken or self._runtime.signals.stop, _RECORDS_WAIT)
        return taken[0] if taken else ()

    def end_attempt(self, outcome: Outcome) -> None:
        self._ended = outcome
        if outcome.cause and self._job.spec.recovers:  # Beside the checkup: both ask nvidia-smi.
            self._gpu_memory.begin(outcome)

    def symptoms(self, unless: Callable[[], object]) -> tuple[Symptom, ...]:
        """From the checkup that `on_failure` has begun."""
        return tuple(self._checkups.symptoms(unless, _CHECKUP_WAIT))

    def work(self, outcome: Outcome) -> Work:
        return self._meter.work(outcome) if self._meter else Work()
