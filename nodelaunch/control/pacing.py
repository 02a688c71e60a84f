"""Names the steps at which `snapshot.State` saves, so that all ranks agree with no collective.

Regular saves follow a `Pace`. It changes only when a snapshot is complete, and a rank reads it as
it begins the next save, which waits for that. So every rank reads the same one.

An extra save, as after a warning, takes two rounds. Each node holds its ranks at their next call
and says how far they have got. All then save at the first step that none has passed.
"""

from __future__ import annotations

import math
from collections import deque

from nodelaunch.control.snapshotmessages import ExtraSave, Pace, Saved

# A pace is in steps, which may turn out slower than those that were measured. A snapshot is overdue
# after so many times the expected wait, and no sooner than after so many seconds.
_OVERDUE_FACTOR, _LEAST_WAIT = 3, 10.0
_INSTALMENT = 30.0  # A debt may double an interval, or lengthen it by so many seconds.


class Pacer:
    def __init__(self, percent: float, term: int) -> None:
        self.pace: Pace | None = None  # None until a save has been measured.
        self.extra: ExtraSave | None = None
        self._price = 100 / percent - 1  # The seconds of training that pay for a second of saving.
        self._term, self._extras = term, 0
        self._owed = 0.0  # The seconds of training that the saves so far still need.
        self._stalls = deque[float](maxlen=5)  # The latest, so that one slow save is no measure.
        self._last_step, self._step_time = 0, 0.0
        self._overdue_at = math.inf
        self._answers: dict[str, int] = {}  # By agent: the last step that its ranks have passed.

    def begin_attempt(self) -> None:
        self.extra, self._overdue_at = None, math.inf

    def on_loaded(self, step: int, now: float, must_save_at_once: bool) -> None:
        """The pace of the last attempt goes on from the step that the ranks have loaded."""
        self._last_step, self._owed = step, 0.0
        if self.pace and not must_save_at_once:
            self.pace = self.pace._replace(first=step + self.pace.interval)
            self._expect(self.pace.interval, now)
        elif self.pace:
            self.pace = Pace(step + 1, 1)

    def on_complete(self, step: int, reports: list[Saved], now: float) -> None:
        """The ranks already know their next save, so this decides on the one after that."""
        if self.extra and self.extra.after is not None and step > self.extra.after:
            self.extra = None
        if not reports:  # The last coordinator has seen this save, and this one has not.
            return
        stall = max(report.cost.stall for report in reports)
        self._stalls.append(max(report.cost.stall - report.cost.setup for report in reports))
        step_time = max(report.cost.step_time for report in reports)
        trained, self._last_step = (step - self._last_step) * step_time, step
        # A credit of up to one step makes up for the rounding of intervals.
        self._owed = max(self._owed - trained, -step_time) + stall * self._price
        if not step_time:
            return
        upcoming = self.pace.next_after(step) if self.pace else step + 1
        still_owed = max(self._owed - (upcoming - step) * step_time, -step_time)
        # A debt, as for a slow first save, is paid off bit by bit, and not by one long gap.
        usual = sorted(self._stalls)[(len(self._stalls) - 1) // 2] * self._price
        steps = (usual + min(still_owed, max(usual, _INSTALMENT))) / step_time
        interval = math.ceil(round(steps, 6))  # An error in the last bit must not add a step.
        self.pace, self._step_time = Pace(upcoming, max(interval, 1)), step_time
        self._expect(upcoming - step, now)

    def ask_for_extra(self) -> None:
        if not self.extra:
            self._extras, self._answers = self._extras + 1, {}
            self.extra = ExtraSave(f"{self._term}.{self._extras}")

    def give_up_extra(self, now: float) -> None:
        self.extra = None
        self._expect(self.pace.interval if self.pace else 0, now)

    def on_saved(self, agent: str, saved: Saved, nodes: int) -> None:
        if self.extra and self.extra.after is None and saved.extra_save == self.extra.id:
            self._answers[agent] = saved.reached
            if len(self._answers) == nodes:
                self.extra = self.extra._replace(after=max(self._answers.values()))

    def advance(self, now: float) -> None:
        if now >= self._overdue_at:
            self._overdue_at = math.inf
            self.ask_for_extra()

    def _expect(self, steps: int, now: float) -> None:
        self._overdue_at = now + max(_OVERDUE_FACTOR * steps * self._step_time, _LEAST_WAIT)
