"""Turns what the coordinator sees and decides into the job's events.

job.jsonl, --on_event, `report` and the summary at a job's end are all made from these events.
"""

from __future__ import annotations

from typing import Any

from nodelaunch.control.attempt import Attempt
from nodelaunch.control.causes import Cause, status_for
from nodelaunch.control.membership import Membership
from nodelaunch.control.news import JobEvent, Work
from nodelaunch.control.phases import Summary
from nodelaunch.wording import name_hosts

# Seconds between "progress" events. So much is unknown of a job that is killed outright.
_PROGRESS_EVERY = 60.0
_BASES = ("", "output", "step")  # The values of Work.basis, from the least telling to the most.
_FOR_THE_SUMMARY = ("attempt", "resume", "attempt_end", "end")


class JobRecord:
    """New events are left in `outbox`. `now` is on the job's clock, which began at `epoch`."""

    def __init__(self, membership: Membership, epoch: float, summary: Summary) -> None:
        self._membership, self._epoch, self._number = membership, epoch, summary.attempt
        self.outbox: list[JobEvent] = []
        # The events of the latest attempt, shortened. Agents get them with Prepare and Finish.
        self.recent = summary.events
        self.has_ended = summary.has_ended
        self.work = Work()  # Of the latest attempt, on all nodes together.
        self._stop_began: float | None = None
        self._progress_due = 0.0

    def note(self, name: str, now: float, summary: str, **fields: Any) -> None:
        if self.has_ended:
            return
        self.outbox.append(
            event := JobEvent(name, self._epoch + now, summary, self._number, **fields)
        )
        # A script may call load() any number of times, and only the first is its resumption.
        if name in _FOR_THE_SUMMARY and all(each.event != name for each in self.recent):
            cause = event.cause and event.cause._replace(error="", notes=())
            self.recent += (event._replace(cause=cause, hosts=(), versions=None),)

    def take_recent(self) -> tuple[JobEvent, ...]:
        recent, self.recent = self.recent, ()
        return recent

    def begin_attempt(self, attempt: Attempt, number: int, restarts_left: int) -> None:
        self._number, self.work, self._stop_began = number, Work(), None
        self._progress_due = attempt.began + _PROGRESS_EVERY
        joined = [self._membership.agents[agent] for agent in attempt.members]
        hosts = tuple(each.host for each in joined)
        self.note(
            "attempt",
            attempt.began,
            f"the ranks {'start again' if number else 'start'} on {name_hosts(hosts)}",
            hosts=hosts,
            versions=tuple(sorted({each.versions for each in joined})),
            restarts_left=restarts_left,
        )

    def note_work(self, work: Work, now: float) -> None:
        """Merge one node's report into the attempt's: the earliest start, and the latest step."""
        known, now = self.work, self._epoch + now
        if work.restored is not None:
            known = self.work = known._replace(
                restored=max(known.restored or 0, now + work.restored)
            )
        if not work.basis:
            return
        began = now + work.began
        if (_how_telling(work), -began) > (_how_telling(known), -known.began):
            known = known._replace(basis=work.basis, began=began, first_step=work.first_step)
            if self._number and self.work.first_step is None and work.first_step is not None:
                self._progress_due = 0.0  # The recovery is over, and its length is now known.
        if work.step is not None and (known.step is None or work.step > known.step):
            known = known._replace(step=work.step, stepped=now + work.stepped)
        self.work = known._replace(moved=max(known.moved, now + work.moved))

    def note_progress(self, now: float, at_once: bool = False) -> None:
        if at_once or now >= self._progress_due:
            self._progress_due = now + _PROGRESS_EVERY
            self.note("progress", now, "the attempt runs", work=self.work)

    def note_stop(self, now: float) -> None:
        self._stop_began = self._stop_began or now

    def end_attempt(self, attempt: Attempt, cause: Cause | None, now: float) -> None:
        noticed, work = self._epoch + (self._stop_began or now), self.work
        if not cause or cause.kind == "signal" or attempt.is_orderly:
            # Nothing was wrong with the ranks, and they may have saved a step while they stopped.
            stalled = noticed = max(noticed, work.stepped)
        elif cause.kind == "rank" and not cause.secondhand:
            stalled = self._epoch + attempt.failed_at
        else:  # A hang or a lost node, which is noticed some time after the last progress.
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

    def end(self, cause: Cause | None, now: float, saves_skipped: int, out_of_time: bool) -> None:
        self.note(
            "end",
            now,
            cause.summary if cause else "the job has succeeded",
            status=status_for(cause),
            cause=cause,
            saves_skipped=saves_skipped or None,
            out_of_time=out_of_time,
        )
        self.has_ended = True


def _how_telling(work: Work) -> tuple[int, bool]:
    """A heartbeat with no step may come long before the first step."""
    return _BASES.index(work.basis), work.first_step is not None
