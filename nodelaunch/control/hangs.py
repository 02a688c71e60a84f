"""Decides whether the ranks have stopped making progress for so long that it is a hang."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from nodelaunch.control.evidence import Progress, Stack, place_of
from nodelaunch.control.phases import LearnedPauses
from nodelaunch.spec.flags import BUSY_FACTOR, Spec
from nodelaunch.wording import name_ranks

# Ranks that wait in a collective while another prints get so many times the timeout. The other
# may be evaluating, and printing how far it has come.
_PRINTING_FACTOR = 3
# Start-up is over after so many beats with progress, or after so many collectives.
_STEADY_BEATS, _STEADY_COLLECTIVES = 3, 10
_GROWTH = 4  # Under `auto`, the timeout is at least so many times the longest pause so far.
_MOST_STOPS = 16


class Overdue(NamedTuple):
    """A pause that is long enough for a warning, or for a stop."""

    why: str
    left: float  # Seconds until the pause counts as a hang; not positive once it does.
    limit: float
    is_wait: bool = False  # True if it counts only once the records confirm a wait in a collective.


class HangPolicy:
    """Of one attempt. A pause counts only as far as every node has measured it. So a late report
    can delay the finding of a hang, but never cause one.
    """

    def __init__(self, spec: Spec, learned: LearnedPauses) -> None:
        self._spec = spec
        self.longest_pause, self._stops = learned.longest_pause, dict(learned.stops)
        self._beats_with_progress = 0
        # The rest is about the present pause, and is reset when that ends.
        self._pause = 0.0
        self.has_warned = False
        self._longer_limit = 0.0  # Given because the ranks were once stopped at the same place.
        self._discounted = 0.0  # Seconds of apparent waiting that the records have not confirmed.

    @property
    def learned(self) -> LearnedPauses:
        return LearnedPauses(self.longest_pause, tuple(self._stops.items())[-_MOST_STOPS:])

    def may_stop(self, stacks: Collection[Stack], overdue: Overdue) -> bool:
        """Call it when the timeout has passed. Under `auto`, a pause at a place where the ranks
        were stopped before may be part of the script, and is given longer than it had then.
        """
        if not self._spec.learns_timeout:
            return True
        place = place_of(stacks)
        if (longer := _GROWTH * self._stops.get(place, 0)) > max(overdue.limit, self._longer_limit):
            self._longer_limit, self.has_warned = longer, False
            return False
        self._stops[place] = overdue.limit
        return True

    def learn(self, reports: Collection[Progress]) -> None:
        """Call it once a beat. A pause that has ended by itself was no hang."""
        pause = max(min(report.quiet_for for report in reports), _waited(reports))
        if pause < self._pause or pause < 1:
            if self._is_steady(reports):
                self.longest_pause = max(self.longest_pause, self._pause)
            self._beats_with_progress += any(report.has_shown_any for report in reports)
        if pause < self._pause:
            self.has_warned, self._discounted, self._longer_limit = False, 0.0, 0.0
        self._pause = pause

    def discount_wait(self, reports: Collection[Progress]) -> None:
        self._discounted = _waited(reports)

    def overdue(self, reports: Collection[Progress]) -> Overdue | None:
        return min(self._find_overdue(reports), key=lambda found: max(found.left, 0), default=None)

    def _is_steady(self, reports: Collection[Progress]) -> bool:
        """Whether start-up is over."""
        collectives = max(report.collectives for report in reports)
        return self._beats_with_progress >= _STEADY_BEATS or collectives >= _STEADY_COLLECTIVES

    def _limits(self, reports: Collection[Progress]) -> tuple[float, float]:
        """How long a pause may be before the user is warned, and before the ranks are stopped."""
        timeout = self._spec.hang_timeout or math.inf
        if not self._spec.learns_timeout:
            return timeout, timeout
        is_idle = min(report.idle_for for report in reports) >= min(timeout, self._pause / 2)
        least = timeout * (1 if is_idle and self._is_steady(reports) else BUSY_FACTOR)
        return max(least / 4, 2 * self.longest_pause), max(
            least, _GROWTH * self.longest_pause, self._longer_limit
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
            most = limit * _PRINTING_FACTOR
            why = f"no collective has finished for {_shown(waited, most)}, while ranks wait in one"
            yield Overdue(why, most - waited, limit, is_wait=True)


def _waited(reports: Collection[Progress]) -> float:
    """For how long some rank has waited in a collective, while no rank has done more than print."""
    return min(max(r.waited_for for r in reports), *(r.stalled_for for r in reports))


def _shown(pause: float, limit: float) -> str:
    return f"{round(min(pause, limit), 0 if pause < limit else 2):g} s"
