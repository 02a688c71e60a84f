"""Tells the user how the job goes, in one voice for an agent and for the driver."""

from collections.abc import Iterator, Mapping, Sequence

from nodelaunch.control.causes import Cause, describe_cause
from nodelaunch.control.commands import Alert, Command, Dropped, Finish, Notice, Prepare
from nodelaunch.control.events import Stopped
from nodelaunch.control.news import JobEvent
from nodelaunch.control.restarts import error_pattern, is_refusal
from nodelaunch.control.snapshotmessages import Prune, Resume
from nodelaunch.control.snapshottexts import (
    NO_SNAPSHOT,
    NO_TRAINER,
    NO_TRAINER_YET,
    describe_snapshots,
)
from nodelaunch.record.formats import job_event_fields
from nodelaunch.spec.flags import Spec
from nodelaunch.wording import counted, duration, name_hosts, name_ranks

_FIRST_ERROR_LINES = 4
_UNFOLDED = 8  # Up to so many hosts, each gets a line of its own.


class Narrator:
    def __init__(self, spec: Spec, typed: Spec | None) -> None:
        """`typed` is the user's own command line, where that is known."""
        self._spec, self._typed = spec, typed
        self._events: list[JobEvent] = []  # The coordinator's, of all attempts that have ended.
        self._first_failure: Cause | None = None  # The first that had an error text.
        self._last_write = 0  # The serial of the last write to disk that the user was told of.
        self._stopped: dict[str, Stopped] = {}  # By host, in the latest attempt.
        self._has_told_resume = False  # In the latest attempt.
        self._has_loaded = False  # Whether the ranks have ever asked for a snapshot.
        self._has_told_no_snapshot = False

    def stopped(self, host: str, event: Stopped) -> None:
        self._stopped[host] = event

    def heard(self, command: Command) -> Iterator[Notice]:
        """What a command means to the user. Most mean nothing, and many are repeated."""
        match command:
            case Alert():
                yield Notice("warning", command.text)
            case Resume(action="use") if not self._has_told_resume:
                self._has_told_resume = True
                yield from (Notice("warning", text) for text in command.passed_over)
                if copy := command.snapshot.copy:
                    lost = "" if command.lost is None else f"; {counted(command.lost, 'step')} lost"
                    whence = f"step {copy.step}, from {command.whence}"
                    yield Notice("info", f"resuming from the snapshot of {whence}{lost}")
            case Prune(serial, copy, _, folder) if folder and serial > self._last_write:
                self._last_write = serial
                yield Notice("info", f"step {copy.step} is written to {folder}/{copy.folder}")

    def restarting(self, prepare: Prepare) -> Iterator[Notice]:
        yield from self._tell_attempt(prepare.last)
        self._close_attempt(prepare.last, prepare.events)
        if prepare.is_counted:
            budget = "" if self._spec.restart_window else f" of {self._spec.restarts}"
            yield Notice("warning", f"restart {prepare.restarts}{budget}")
        if not (self._has_loaded or self._has_told_no_snapshot):
            self._has_told_no_snapshot = True
            yield Notice("info", NO_TRAINER_YET if self._spec.auto_snapshot else NO_SNAPSHOT)
        if prepare.pause:
            why = "it keeps failing early in the same way"
            yield Notice("warning", f"{why}: waiting {prepare.pause:g} s")

    def finished(self, finish: Finish, hosts: Mapping[str, str] = {}) -> Iterator[Notice]:
        """For a line on each host, give `hosts`, each with why it is lost if it is."""
        cause, last = finish.cause, finish.last
        by_host = {host: self._fates(host, why, last or cause) for host, why in hosts.items()}
        is_told = last and (not hosts or last != cause)
        self._has_loaded |= any(event.event == "resume" for event in finish.events)
        is_refused = cause and (cause.kind == "launch" or is_refusal(cause))
        if self._spec.auto_snapshot and not (self._has_loaded or is_refused):
            yield Notice("warning", NO_TRAINER)
        if finish.dropped:
            yield Notice("error" if cause else "warning", _describe_dropped(finish.dropped))
        if last and is_told:
            yield from self._tell_attempt(last)
        self._close_attempt(last, finish.events)
        has_restarted = sum(event.event == "attempt" for event in self._events) > 1
        if has_restarted:
            yield Notice("error" if cause else "info", _describe_attempts(self._events))
        if cause:
            yield from self._tell_first_error(cause)
        if cause and finish.why_no_restart:
            yield Notice("error", f"no restart: {finish.why_no_restart}")
        # The true cause belongs in the last lines.
        if cause and (has_restarted or finish.why_no_restart or cause != last or not is_told):
            yield Notice("error", describe_cause(cause))
        if cause and hosts:
            yield Notice("error", f"by host:\n{_describe_hosts(by_host)}")
        yield from describe_snapshots(finish.snapshots, bool(cause), self._typed)

    def _tell_attempt(self, cause: Cause) -> Iterator[Notice]:
        yield Notice("error", describe_cause(cause))
        rest: dict[str, list[int]] = {}
        for event in self._stopped.values():
            for fate, ranks in event.fates:
                rest.setdefault(fate, []).extend(rank for rank in ranks if rank != cause.rank)
        if parts := [f"{name_ranks(ranks)} {fate}" for fate, ranks in rest.items() if ranks]:
            yield Notice("error", "; ".join(parts))

    def _tell_first_error(self, cause: Cause) -> Iterator[Notice]:
        """An error may leave something behind, on which all later attempts fail in another way."""
        first = self._first_failure
        if first and cause.is_failure and error_pattern(first) != error_pattern(cause):
            lines = first.error.splitlines()[-_FIRST_ERROR_LINES:]
            words = "\n".join(f"    {line}" for line in lines)
            yield Notice("error", f"the job's first error was another: {first.summary}\n{words}")

    def _close_attempt(self, cause: Cause | None, events: Sequence[JobEvent]) -> None:
        if cause and cause.kind == "rank" and cause.error and not self._first_failure:
            self._first_failure = cause
        self._events += events
        self._has_loaded |= any(event.event == "resume" for event in events)
        self._stopped, self._has_told_resume = {}, False

    def _fates(self, host: str, why_lost: str, cause: Cause | None) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for fate, ranks in self._stopped[host].fates if host in self._stopped else ():
            for rank in ranks:
                is_first = cause and rank == cause.rank
                found.setdefault("failed first" if is_first else fate, []).append(rank)
        return {f"lost: {why_lost}": []} if why_lost else found or {"ran no ranks": []}


def _describe_dropped(nodes: Sequence[Dropped]) -> str:
    lines = ["bad nodes:"]
    for node in nodes:
        mark = " (dropped)" if node.is_used is False else ""
        lines.append(f"  {node.host}{mark}: {node.why}")
    return "\n".join(lines)


def _describe_attempts(events: Sequence[JobEvent]) -> str:
    """By the same account of time as `nodelaunch report`."""
    from nodelaunch.record.history import fold  # A job with one attempt needs no report.
    from nodelaunch.record.recoveries import describe_end, find_recoveries

    history = fold(map(job_event_fields, events))
    lost = history.seconds["detecting"] + history.seconds["restarting"]
    spent = f"{lost:.2f} s spent detecting and restarting, {describe_end(find_recoveries(history))}"
    lines = [f"{len(history.attempts)} attempts, with {spent}:"]
    for attempt in history.attempts:
        line = f"  attempt {attempt.number} ran {duration(attempt.ended - attempt.started)}"
        if attempt.resumed and attempt.resumed[1]:
            line += f" from step {attempt.resumed[1]}"
            if attempt.steps_lost is not None:
                line += f" ({counted(attempt.steps_lost, 'step')} lost)"
        lines.append(f"{line}: {attempt.outcome}")
    return "\n".join(lines)


def _describe_hosts(fates: Mapping[str, Mapping[str, Sequence[int]]]) -> str:
    """`fates` has, for each host, the ranks that met each fate."""
    groups: dict[object, list[str]] = {}
    for host, own in fates.items():
        groups.setdefault(tuple(own) if len(fates) > _UNFOLDED else host, []).append(host)
    lines = []
    for hosts in groups.values():
        merged = {fate: [r for h in hosts for r in fates[h][fate]] for fate in fates[hosts[0]]}
        parts = (f"{name_ranks(ranks)} {fate}" if ranks else fate for fate, ranks in merged.items())
        lines.append(f"  {name_hosts(hosts)}: {'; '.join(parts)}")
    return "\n".join(lines)
