"""Which snapshot is complete, which goes to disk, and from which an attempt resumes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from nodelaunch.protocol.snapshots import Commit, History, Offered, Resume, Saved

_STRIKES = 2


class Ledger:
    """Of one attempt. It follows from the agents' latest reports, so a successor can rebuild it."""

    def __init__(self, members: int, history: History, interval: float, now: float) -> None:
        self.commit = Commit()
        self.resume: Resume | None = None
        self._members, self._history, self._interval = members, history, interval
        self._write_due, self._urgency, self._furthest = now + interval, 0, -1
        self._held: dict[str, int] = {}
        self._holders: Counter[int] = Counter()
        self._offers: dict[str, Offered] = {}

    @property
    def standing(self) -> tuple[Resume | None, Commit | None]:
        return self.resume, self.commit if self.commit != Commit() else None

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
        if resume.copy and history.strikes and history.strikes % _STRIKES == 0:
            older = _choose(offers, event.turn, below=history.resumed)
            if older.copy and older.action != "refuse":
                why = f"{history.strikes} attempts have failed without passing step {history.best}"
                resume = older._replace(why_older=why)
        if self.resume and self.resume.action != "use" and self.resume.copy == resume.copy:
            resume = resume._replace(whence=self.resume.whence)
        if history.furthest >= 0:
            resume = resume._replace(
                lost=max(history.furthest - (resume.copy.step if resume.copy else 0), 0)
            )
        self.resume = resume
        return resume

    def close(self, has_failed: bool) -> History:
        history, copy = self._history, self.resume.copy if self.resume else None
        resumed = copy.step if copy else -1
        best = max(history.best, resumed)
        strikes = history.strikes + (has_failed and bool(copy))
        return History(
            furthest=self._furthest if self._furthest >= 0 else max(history.furthest, resumed),
            best=max(best, self.commit.complete),
            resumed=resumed if copy else history.resumed,
            strikes=0 if self.commit.complete > best else strikes,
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
