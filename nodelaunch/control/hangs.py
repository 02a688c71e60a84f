"""Whether the ranks have stopped making progress, and the stacks that show where."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from nodelaunch.config.ranges import name_ranks
from nodelaunch.config.spec import BUSY_FACTOR, Spec
from nodelaunch.protocol.commands import Patience
from nodelaunch.protocol.evidence import Progress, Stack
from nodelaunch.report.places import place_of

_STACKS_WAIT = 25.0
_CHATTER_FACTOR = 3  # ranks also wait for one that evaluates, and prints how far it has come
_STEADY_BEATS, _STEADY_COLLECTIVES = 3, 10
_GROWTH, _MOST_STOPS = 4, 16


class Overdue(NamedTuple):
    why: str
    left: float  # until it is a hang. Before that it is worth a warning
    limit: float
    is_wait: bool = False  # it holds only if the records show a rank in a collective


class HangPolicy:
    """Of one attempt. Only what every node has measured counts, so late news can delay a verdict,
    and never bring one about.
    """

    def __init__(self, spec: Spec, patience: Patience) -> None:
        """`patience` comes from the earlier attempts."""
        self._spec = spec
        self.longest_pause, self._stops = patience.longest_pause, dict(patience.stops)
        self._granted = 0.0  # to this pause, as the ranks have been stopped at its place before
        self.has_warned = False  # of this pause
        self._discounted = 0.0  # of this pause, in which the records have shown no wait
        self._pause, self._fresh_beats = 0.0, 0

    @property
    def patience(self) -> Patience:
        return Patience(self.longest_pause, tuple(self._stops.items())[-_MOST_STOPS:])

    def may_stop(self, stacks: Collection[Stack], overdue: Overdue) -> bool:
        """Call it when the time is up. A pause that comes again at the same place may be part of
        the script, and is given longer than the last time.
        """
        if not self._spec.learns_timeout:
            return True
        place = place_of(stacks)
        if (granted := _GROWTH * self._stops.get(place, 0)) > max(overdue.limit, self._granted):
            self._granted, self.has_warned = granted, False
            return False
        self._stops[place] = overdue.limit
        return True

    def learn(self, reports: Collection[Progress]) -> None:
        """Once a beat."""
        pause = max(min(report.quiet_for for report in reports), _waited(reports))
        if pause < self._pause or pause < 1:
            if self._is_steady(reports):
                self.longest_pause = max(self.longest_pause, self._pause)
            self._fresh_beats += any(report.has_shown_any for report in reports)
        if pause < self._pause:
            self.has_warned, self._discounted, self._granted = False, 0.0, 0.0
        self._pause = pause

    def discount_wait(self, reports: Collection[Progress]) -> None:
        self._discounted = _waited(reports)

    def overdue(self, reports: Collection[Progress]) -> Overdue | None:
        return min(self._find_overdue(reports), key=lambda found: max(found.left, 0), default=None)

    def _is_steady(self, reports: Collection[Progress]) -> bool:
        """Whether start-up is over."""
        collectives = max(report.collectives for report in reports)
        return self._fresh_beats >= _STEADY_BEATS or collectives >= _STEADY_COLLECTIVES

    def _limits(self, reports: Collection[Progress]) -> tuple[float, float]:
        """The pauses that call for a warning, and for a stop."""
        timeout = self._spec.hang_timeout or math.inf
        if not self._spec.learns_timeout:
            return timeout, timeout
        is_idle = min(report.idle_for for report in reports) >= min(timeout, self._pause / 2)
        least = timeout * (1 if is_idle and self._is_steady(reports) else BUSY_FACTOR)
        return max(least / 4, 2 * self.longest_pause), max(
            least, _GROWTH * self.longest_pause, self._granted
        )

    def _find_overdue(self, reports: Collection[Progress]) -> Iterator[Overdue]:
        warning, limit = self._limits(reports)
        if late := [rank for report in reports for rank in report.late_ranks]:
            unexcused = min(report.unexcused_for for report in reports)
            if (silence := min(max(report.late_for for report in reports), unexcused)) >= warning:
                why = f"no heartbeat from {name_ranks(late)} for {_shown(silence, limit)}"
                yield Overdue(why, limit - silence, limit)
        waited = _waited(reports) - self._discounted
        quiet = min(report.quiet_for for report in reports)
        has_shown_any = any(report.has_shown_any for report in reports)
        if not has_shown_any and self._spec.first_progress_timeout:
            warning = limit = self._spec.first_progress_timeout
        if quiet >= warning:
            progress = "progress" if has_shown_any else "any progress"
            why = f"no rank has shown {progress} for {_shown(quiet, limit)}"
            yield Overdue(why, limit - quiet, limit)
        if waited >= warning:
            most = limit * _CHATTER_FACTOR
            why = f"no collective has finished for {_shown(waited, most)}, while ranks wait in one"
            yield Overdue(why, most - waited, limit, is_wait=True)


def _waited(reports: Collection[Progress]) -> float:
    """For how long a rank has been in a collective, with nothing but output from any other."""
    return min(max(r.waited_for for r in reports), *(r.stalled_for for r in reports))


def _shown(pause: float, limit: float) -> str:
    return f"{round(min(pause, limit), 0 if pause < limit else 2):g} s"


class Inquiry:
    """A request to the running nodes for their ranks' stacks."""

    def __init__(self, number: int, agents: Iterable[str], now: float) -> None:
        self.number, self.awaited = number, set(agents)
        self.stacks: list[Stack] = []
        self.askers: set[str] = set()  # the agents that want the report; "" for the driver
        self.requests: set[str] = set()  # and the owner's requests that do, by id
        self._deadline = now + _STACKS_WAIT

    def answer(self, agent: str, stacks: Iterable[Stack] = ()) -> None:
        if agent in self.awaited:
            self.awaited.remove(agent)
            self.stacks += stacks

    def is_over(self, now: float) -> bool:
        return not self.awaited or now >= self._deadline
