"""Turns what the coordinator sees and decides into the events of the job record."""

from __future__ import annotations

from typing import Any

from nodelaunch.control.attempt import Attempt
from nodelaunch.control.roster import Roster
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.operating import JobEvent, Work
from nodelaunch.report.hosts import name_hosts

_PROGRESS_EVERY = 60.0  # so much is unknown of a job that is killed outright
_BASES = ("", "output", "step")


class Chronicle:
    """It leaves its events in `outbox`. `now` is on the job's clock, which began at `epoch`."""

    def __init__(self, roster: Roster, epoch: float, number: int, has_ended: bool) -> None:
        self._roster, self._epoch, self._number = roster, epoch, number
        self.outbox: list[JobEvent] = []
        self.has_ended = has_ended
        self.work = Work()
        self._noticed: float | None = None
        self._progress_due = 0.0

    def note(self, event: str, now: float, summary: str, **fields: Any) -> None:
        if not self.has_ended:
            self.outbox.append(JobEvent(event, self._epoch + now, summary, self._number, **fields))

    def begin(self, attempt: Attempt, number: int, restarts_left: int) -> None:
        self._number, self.work, self._noticed = number, Work(), None
        self._progress_due = attempt.began + _PROGRESS_EVERY
        joined = [self._roster.agents[agent] for agent in attempt.members]
        hosts = tuple(each.host for each in joined)
        self.note(
            "attempt",
            attempt.began,
            f"the ranks start{' again' * bool(number)} on {name_hosts(hosts)}",
            hosts=hosts,
            versions=tuple(sorted({each.versions for each in joined})),
            restarts_left=restarts_left,
        )

    def note_work(self, work: Work, now: float) -> None:
        """One node's, merged with the others'."""
        if not work.basis:
            return
        known, now = self.work, self._epoch + now
        began, is_better = now + work.began, _BASES.index(work.basis) > _BASES.index(known.basis)
        if is_better or (work.basis == known.basis and began < known.began):
            known = known._replace(basis=work.basis, began=began, first_step=work.first_step)
        if work.step is not None and (known.step is None or work.step > known.step):
            known = known._replace(step=work.step, stepped=now + work.stepped)
        self.work = known._replace(moved=max(known.moved, now + work.moved))

    def note_progress(self, now: float, is_wanted: bool = False) -> None:
        if is_wanted or now >= self._progress_due:
            self._progress_due = now + _PROGRESS_EVERY
            self.note("progress", now, "the attempt runs", work=self.work)

    def note_stop(self, now: float) -> None:
        self._noticed = self._noticed or now

    def end_attempt(self, attempt: Attempt, cause: Cause | None, now: float) -> None:
        noticed, work = self._epoch + (self._noticed or now), self.work
        if not cause or cause.kind == "signal" or attempt.is_orderly:
            stalled = noticed = max(noticed, work.stepped)  # it may have saved in its grace
        elif cause.kind == "rank" and not cause.secondhand:
            stalled = self._epoch + attempt.failed_at
        else:
            stalled = work.moved or noticed
        self.note(
            "attempt_end",
            now,
            cause.summary if cause else "every rank has succeeded",
            host=cause and cause.host,
            rank=cause and cause.rank,
            cause=cause,
            work=work,
            stalled=max(min(stalled, noticed), self._epoch + attempt.began),
            noticed=noticed,
        )

    def end(self, cause: Cause | None, now: float, saves_skipped: int) -> None:
        status, summary = (cause.status, cause.summary) if cause else (0, "the job has succeeded")
        self.note(
            "end", now, summary, status=status, cause=cause, saves_skipped=saves_skipped or None
        )
        self.has_ended = True
