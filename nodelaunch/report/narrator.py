"""Tells the user how the job goes, from its events and commands. One voice for every transport."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from nodelaunch.config.ranges import name_ranks
from nodelaunch.config.spec import Spec
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.commands import Dropped, Finish, Notice, Prepare
from nodelaunch.protocol.events import Stopped, Timing
from nodelaunch.protocol.snapshots import Prune, Resume
from nodelaunch.report.hosts import describe_hosts
from nodelaunch.report.snapshots import describe_account
from nodelaunch.report.text import describe_cause
from nodelaunch.wording import counted

_FIRST_LINES = 4


class _Past(NamedTuple):
    attempt: int
    timing: Timing
    cause: Cause | None = None
    resume: Resume | None = None


class Narrator:
    def __init__(self, spec: Spec, typed: Spec | None) -> None:
        """`typed` is the user's own command line, where that is known."""
        self._spec, self._typed, self._writes = spec, typed, 0
        self._past: list[_Past] = []
        self._latest: _Past | None = None  # until its cause is settled
        self._stopped: dict[str, Stopped] = {}  # in that attempt, by host
        self._resume: Resume | None = None  # likewise
        self._first_failure: Cause | None = None  # with an error of its own

    def stopped(self, host: str, event: Stopped, now: float) -> None:
        if not event.timing or (self._past and event.attempt <= self._past[-1].attempt):
            return
        shift = now - event.timing.ended  # from that host's clock to ours
        timing = Timing(*(when and when + shift for when in event.timing))
        merged = _merged(self._latest.timing, timing) if self._latest else timing
        self._latest, self._stopped[host] = _Past(event.attempt, merged), event

    def resumed(self, resume: Resume) -> Iterator[Notice]:
        if resume.action != "use" or self._resume:
            return
        self._resume = resume
        yield from (Notice("warning", text) for text in resume.passed_over)
        if copy := resume.snapshot.copy:
            lost = "" if resume.lost is None else f"; {counted(resume.lost, 'step')} lost"
            whence = f"step {copy.step}, from {resume.whence}"
            yield Notice("info", f"resuming from the snapshot of {whence}{lost}")

    def written(self, prune: Prune) -> Iterator[Notice]:
        if prune.folder and prune.serial > self._writes:
            self._writes, copy = prune.serial, prune.copy
            yield Notice("info", f"step {copy.step} is written to {prune.folder}/{copy.folder}")

    def restarting(self, prepare: Prepare) -> Iterator[Notice]:
        yield from self._tell_attempt(prepare.last)
        self._settle(prepare.last)
        if prepare.is_counted:
            budget = "" if self._spec.restart_window else f" of {self._spec.restarts}"
            yield Notice("warning", f"restart {prepare.restarts}{budget}")
        if prepare.pause:
            why = "it keeps failing early in the same way"
            yield Notice("warning", f"{why}: waiting {prepare.pause:g} s")

    def finished(self, finish: Finish, hosts: Mapping[str, str] = {}) -> Iterator[Notice]:
        """For a line on each host, give `hosts`, each with why it is lost if it is."""
        cause, last = finish.cause, finish.last
        by_host = {host: self._fates(host, why, last or cause) for host, why in hosts.items()}
        is_told = last and (not hosts or last != cause)
        if finish.dropped:
            yield Notice("error" if cause else "warning", _describe_dropped(finish.dropped))
        if last and is_told:
            yield from self._tell_attempt(last)
        self._settle(last)
        if len(self._past) > 1:
            yield Notice("error" if cause else "info", _describe_attempts(self._past))
        # An error may leave something behind, on which all later attempts fail in another way.
        if (
            cause
            and cause.is_failure
            and (first := self._first_failure)
            and _last_line(first) != _last_line(cause)
        ):
            words = "\n".join(f"    {line}" for line in first.error.splitlines()[-_FIRST_LINES:])
            yield Notice("error", f"the job's first error was another: {first.summary}\n{words}")
        if cause and finish.verdict:
            yield Notice("error", f"no restart: {finish.verdict}")
        # The true cause belongs in the last lines.
        if cause and (len(self._past) > 1 or finish.verdict or cause != last or not is_told):
            yield Notice("error", describe_cause(cause))
        if cause and hosts:
            yield Notice("error", f"by host:\n{describe_hosts(by_host)}")
        yield from describe_account(finish.account, bool(cause), self._typed)

    def _tell_attempt(self, cause: Cause) -> Iterator[Notice]:
        yield Notice("error", describe_cause(cause))
        rest: dict[str, list[int]] = {}
        for event in self._stopped.values():
            for fate, ranks in event.fates:
                rest.setdefault(fate, []).extend(rank for rank in ranks if rank != cause.rank)
        if parts := [f"{name_ranks(ranks)} {fate}" for fate, ranks in rest.items() if ranks]:
            yield Notice("error", "; ".join(parts))

    def _settle(self, cause: Cause | None) -> None:
        if cause and cause.kind == "rank" and cause.error and not self._first_failure:
            self._first_failure = cause
        if self._latest:
            cause = cause and cause._replace(error="")
            self._past.append(self._latest._replace(cause=cause, resume=self._resume))
        self._latest, self._stopped, self._resume = None, {}, None

    def _fates(self, host: str, why_lost: str, cause: Cause | None) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for fate, ranks in self._stopped[host].fates if host in self._stopped else ():
            for rank in ranks:
                is_first = cause and rank == cause.rank
                found.setdefault("failed first" if is_first else fate, []).append(rank)
        return {f"lost: {why_lost}": []} if why_lost else found or {"ran no ranks": []}


def _last_line(cause: Cause) -> str:
    return re.sub("[0-9]+", "", cause.error.rpartition("\n")[2])


def _describe_dropped(nodes: Sequence[Dropped]) -> str:
    lines = (f"  {node.host}{' (dropped)' * (node.is_used is False)}: {node.why}" for node in nodes)
    return "\n".join(["bad nodes:", *lines])


def _merged(one: Timing, other: Timing) -> Timing:
    failed = min(one.failed, other.failed)
    return Timing(
        started=min(one.started, other.started),
        first_output=min(filter(None, (one.first_output, other.first_output)), default=0),
        last_progress=min(max(one.last_progress, other.last_progress), failed),
        failed=failed,
        ended=max(one.ended, other.ended),
    )


def _describe_attempts(attempts: Sequence[_Past]) -> str:
    lines = [f"{len(attempts)} attempts, with {_describe_gaps([a.timing for a in attempts])}:"]
    for (number, timing, cause, resume), following in zip_longest(attempts, attempts[1:]):
        line = f"  attempt {number} ran {timing.failed - timing.started:.1f} s"
        if resume and resume.snapshot.copy:
            line += f" from step {resume.snapshot.copy.step}"
            line += "" if resume.lost is None else f" ({counted(resume.lost, 'step')} lost)"
        if following:
            line += f", and the next started {following.timing.started - timing.failed:.2f} s later"
        lines.append(f"{line}: {cause.summary if cause else 'succeeded'}")
    return "\n".join(lines)


def _describe_gaps(attempts: Sequence[Timing]) -> str:
    """Says exactly what it counts: we cannot see a script's steps, nor the work that it redoes."""
    if not attempts[-1].first_output:
        gaps = sum(after.started - before.failed for before, after in pairwise(attempts))
        return f"{gaps:.2f} s from each failure to the next start, in all"
    spoken = [attempts[0], *(timing for timing in attempts[1:] if timing.first_output)]
    gaps = sum(after.first_output - before.last_progress for before, after in pairwise(spoken))
    return f"{gaps:.2f} s from the last progress before each failure to the first output after it"
