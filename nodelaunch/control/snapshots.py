"""Which snapshot is complete, which goes to disk, and from which an attempt resumes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from nodelaunch.protocol.snapshots import Commit, Offered, Resume, Saved, SnapshotHistory

_STRIKES = 2


class Ledger:
    """Of one attempt. It follows from the agents' latest reports, so a successor can rebuild it."""

    def __init__(self, members: int, history: SnapshotHistory, interval: float, now: float) -> None:
        self.commit = Commit()
        self.resume: Resume | None = None
        self._members, self._history, self._interval = members, history, interval
        self._write_due = now + interval if history.write_due is None else history.write_due
        self._urgency, self._furthest = 0, -1
        self._held: dict[str, int] = {}
        self._holders: Counter[int] = Counter()
        self._offers: dict[str, Offered] = {}

    @property
    def standing(self) -> tuple[Resume | None, Commit | None]:
        return self.resume, self.commit if self.commit != Commit() else None

    @property
    def resumed_step(self) -> int:
        return self.resume.copy.step if self.resume and self.resume.copy else -1

    def saved(self, agent: str, event: Saved, now: float) -> Commit | None:
        """The new state, if it has changed."""
        if (before := self._held.pop(agent, None)) is not None:
            self._holders -= Counter([before])
        self._held[agent], self._furthest = event.held, max(self._furthest, event.furthest)
        self._holders[event.held] += 1
        old = self.commit
        complete, void = max(old.complete, event.complete), max(old.void, event.void)
        if self._holders[event.held] == self._members and event.held > void:
            complete = max(complete, event.held)
        write, is_urgent = old.write, event.urgency > self._urgency
        if is_urgent or (complete > old.complete and now >= self._write_due):
            write, self._urgency = complete, max(self._urgency, event.urgency)
            # A script may answer the warning with one more save.
            self._write_due = now + self._interval * (not is_urgent)
        self.commit = Commit(complete, void, write)
        return self.commit if self.commit != old else None

    def offered(self, agent: str, event: Offered) -> Resume | None:
        if self.resume and event.turn <= self.resume.turn:
            return None
        self._offers[agent] = event
        if len(self._offers) < self._members:
            return None
        offers, self._offers, history = list(self._offers.values()), {}, self._history
        resume = _choose(offers, event.turn)
        if resume.copy and history.strikes >= _STRIKES:
            below = history.resumed if history.trap < 0 else min(history.resumed, history.floor)
            older = _choose(offers, event.turn, below)
            if older.copy and older.action != "refuse":
                why = (
                    f"{history.strikes} attempts have failed without passing step {history.resumed}"
                )
                resume = older._replace(why_older=why)
        if self.resume and self.resume.action != "use" and self.resume.copy == resume.copy:
            resume = resume._replace(whence=self.resume.whence)
        if history.furthest >= 0:
            resume = resume._replace(
                lost=max(history.furthest - (resume.copy.step if resume.copy else 0), 0)
            )
        self.resume = resume
        return resume

    def close(self, has_failed: bool) -> SnapshotHistory:
        old, resume, complete = self._history, self.resume, self.commit.complete
        new = old._replace(write_due=self._write_due)
        if resume and resume.copy and resume.action == "use":
            step = resume.copy.step
            if resume.why_older:
                new = new._replace(strikes=0, trap=max(old.trap, old.resumed), floor=step)
            new = new._replace(resumed=step, strikes=new.strikes + has_failed)
        return new._replace(
            furthest=self._furthest if self._furthest >= 0 else max(old.furthest, new.resumed),
            strikes=0 if complete >= 0 else new.strikes,
            trap=-1 if complete > new.trap else new.trap,
        )


def _choose(offers: Collection[Offered], turn: int, below: float = float("inf")) -> Resume:
    """The newest that every node can have."""
    known = {copy for o in offers for copy in (*o.in_memory, *o.on_disk, *o.misfits)}
    for copy in sorted((copy for copy in known if copy.step < below), reverse=True):
        holders = [offer.first_rank for offer in offers if copy in offer.in_memory]
        if len(holders) == len(offers):
            return Resume(turn, "use", copy)
        can_fetch = holders and not copy.world
        if can_fetch and all(offer.has_group for offer in offers):
            return Resume(turn, "fetch", copy, min(holders), f"rank {min(holders)}")
        can_read = [copy in offer.in_memory or copy in offer.on_disk for offer in offers]
        if all(can_read) or not (copy.world or holders):
            return Resume(turn, "read", copy, whence="disk")
        if can_fetch or copy.world != next(iter(offers)).size:
            return Resume(turn, "refuse", copy)
    return Resume(turn, "use")
