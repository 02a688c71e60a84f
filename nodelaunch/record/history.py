"""A job's events, folded into its attempts and an account of its time."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nodelaunch.control.news import Work
from nodelaunch.record.formats import SETBACKS, SNAPSHOT_WARNINGS
from nodelaunch.wording import counted, duration

Event = dict[str, Any]  # a line of a record
KINDS = {
    "training": "work that was kept",
    "unconfirmed": "work that a later attempt may have done again",
    "redone": "work that a later attempt did again",
    "detecting": "from the last progress until the failure was noticed",
    "restarting": "from noticing a failure until the next step, or other sign of work",
    "starting": "until the first step, or other sign of work",
    "stopping": "from the last attempt's stop until the job's end",
    "queued": "waiting for Slurm",
    "unknown": "of which no record tells",
}
_MOST_WARNINGS = 1000


@dataclass(slots=True)
class PastAttempt:
    attempt: int  # counted across requeues
    requeues: int
    number: int  # As in the name of its log folder; it starts again after a requeue.
    started: float
    hosts: tuple[str, ...]
    ended: float = 0.0  # For an attempt with no end on record, when it was last known to run.
    outcome: str = "no end was recorded"
    cause: Event | None = None
    work: Work = field(default_factory=Work)
    stalled: float = 0.0
    noticed: float = 0.0
    resumed: tuple[float, int] | None = None  # when, and from which step
    steps_lost: int | None = None  # The steps that the resume made the job do again.
    spans: list[tuple[str, float, float]] = field(default_factory=list)

    @property
    def origin(self) -> tuple[float, int | None]:
        """When its work began, and from which step. If it has steps, the work begins when the
        first of them is done, as that one may have had to compile.
        """
        work = self.work
        if not self.resumed:
            return work.began or self.started, work.first_step
        (asked, step), first, last = self.resumed, work.first_step, work.step
        ready = max(asked, work.restored or 0)
        if first is None or last is None or (first == last > step + 1):
            return ready, step
        # A script that saves only now and then has done some steps before the first that is seen.
        step_time = (work.stepped - work.began) / max(last - first, 1)
        return max(work.began - max(first - step - 1, 0) * step_time, ready), step


@dataclass(slots=True)
class History:
    id: str = ""
    name: str = ""
    state: str = "no end was recorded"
    status: int | None = None
    cause: Event | None = None
    began: float = 0.0
    ended: float = 0.0
    requeues: int = 0
    saves_skipped: int = 0
    attempts: list[PastAttempt] = field(default_factory=list)
    nodes: list[Event] = field(default_factory=list)  # those that were dropped, lost or taken back
    warnings: list[Event] = field(default_factory=list)
    code: list[Event] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    # Each a kind, a start and an end. Together they cover the wall time.
    spans: list[tuple[str, float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what is not known, or is estimated

    @property
    def seconds(self) -> dict[str, float]:
        totals = dict.fromkeys(KINDS, 0.0)
        for kind, start, end in self.spans:
            totals[kind] += end - start
        return totals

    @property
    def goodput(self) -> float | None:
        held = self.ended - self.began - (seconds := self.seconds)["queued"]
        worked = seconds["training"] + seconds["unconfirmed"]
        return worked / held if self.attempts and held > 0 else None

    def causes(self) -> list[tuple[str, list[PastAttempt]]]:
        """Like ones together, the commonest first."""
        groups: dict[object, tuple[list[str], list[PastAttempt]]] = {}
        for attempt in self.attempts:
            if attempt.cause:
                parts = re.split(r"(0x\w+|\d+)", _title(attempt.cause))
                key = (*parts[::2], attempt.cause["status"])
                shared, attempts = groups.setdefault(key, (parts, []))
                shared[:] = [a if a == b else "*" for a, b in zip(shared, parts, strict=True)]
                attempts.append(attempt)
        titled = (("".join(parts), attempts) for parts, attempts in groups.values())
        return sorted(titled, key=lambda group: -len(group[1]))


def _time(value: Any) -> float:
    if not 0 <= float(value) < 1e10:
        raise ValueError(value)
    return float(value)


def _cause(cause: Event | None) -> Event | None:
    """Raises for one that could not be shown."""
    if cause:
        texts = (cause["kind"], cause["summary"], cause.get("error", ""), cause.get("host") or "")
        if not all(isinstance(text, str) for text in (*texts, *cause.get("notes", ()))):
            raise TypeError(cause)
        cause["status"] = int(cause["status"])
    return cause or None


def _work(fields: Event) -> Work:
    work = Work(**{name: fields[name] for name in Work._fields if name != "restored"})
    first, last = (step if step is None else int(step) for step in (work.first_step, work.step))
    restored = fields.get("restored") and _time(fields["restored"])  # Older records have none.
    began, moved, stepped = map(_time, (work.began, work.moved, work.stepped))
    return Work(str(work.basis), began, moved, first, last, stepped, restored or None)


def _title(cause: Event) -> str:
    """Without what differs from one time to the next."""
    summary: str = cause["summary"]
    if cause["kind"] == "hang":
        return "a hang"
    if cause["kind"] != "rank":
        return summary
    said, what = (
        cause.get("error", "").rpartition("\n")[2],
        re.sub(r"^rank .*?\) ", "a rank ", summary),
    )
    return said.strip()[:200] if said and cause["status"] < 128 else what


def fold(events: Iterable[Event], now: float = 0.0, is_queued: bool = False) -> History:
    """Give `now` for a job that has not ended. An event that makes no sense is passed over."""
    folder, damaged = _Folder(), 0
    for event in events:
        try:
            folder.take(event)
        except (LookupError, TypeError, ValueError, AttributeError):
            damaged += 1
    history = folder.close(now, is_queued)
    if damaged:
        history.notes.append(f"{counted(damaged, 'line')} of the record could not be read")
    return history


class _Folder:
    def __init__(self) -> None:
        self._history = History()
        self._running: PastAttempt | None = None
        self._phase = "starting"  # What the time since the last entry of `_plan` was spent on.
        # Attempts, and between them each kind of wait with its end.
        self._plan: list[tuple[str, float] | PastAttempt] = []

    def take(self, event: Event) -> None:
        history, running, time = self._history, self._running, _time(event["time"])
        history.began = history.began or time
        match event["event"]:
            case "submitted":
                self._phase = "queued"
                self._note_code(event)
            case "allocated":
                self._note_requeue_by_slurm()
                self._begin_run(time)
                history.requeues = int(event["requeues"])
                self._phase = "restarting" if history.attempts else "starting"
            case "start":
                history.id, history.name = event.get("job", ""), event.get("name", "")
                if self._phase not in ("starting", "restarting") or running:
                    self._begin_run(time)
                    self._phase = "restarting" if history.attempts else "starting"
            case "attempt":
                self._begin_attempt(event, time)
            case "progress" if running:
                running.work = _work(event["work"])
                running.ended = running.stalled = running.noticed = time
            case "resume" if running and not running.resumed:
                running.resumed = time, int(event.get("step") or 0)
                running.steps_lost = event.get("steps_lost")
            case "attempt_end" if running:
                self._end_attempt(running, event, time)
            case "end":
                self._end_run(event, time)
            case "requeued":
                self._spend(time, "restarting" if self._phase == "stopping" else "")
                self._phase = "queued"
                if history.attempts and event["reason"] == "time limit":
                    last = history.attempts[-1]
                    if last.requeues == history.requeues:
                        last.outcome = (
                            f"{last.outcome}; requeued"
                            if last.cause
                            else "requeued for the time limit"
                        )
            case "node_dropped" | "node_lost" | "node_reinstated" | "node_kept":
                history.nodes.append(self._about_a_host(event))
            case "straggler" | "hang_warning" if len(history.warnings) < _MOST_WARNINGS:
                history.warnings.append(self._about_a_host(event))
            case name if name in SETBACKS:
                steps = {key: int(event[key]) for key in ("from_step", "to_step")}
                history.warnings.append(self._about_a_host(event) | steps)
            case name if name in SNAPSHOT_WARNINGS and len(history.warnings) < _MOST_WARNINGS:
                history.warnings.append(self._about_a_host(event))
            case "code":
                self._note_code(event)
        history.ended = max(history.ended, time)

    def close(self, now: float, is_queued: bool) -> History:
        history = self._history
        if is_queued:
            self._note_requeue_by_slurm()
        if now and self._running and not is_queued:
            self._running.outcome = "running"
        if now > history.ended:
            is_known = not self._running and is_queued == (self._phase == "queued")
            self._spend(now, "" if is_known else "unknown")
            history.ended = now
        self._spend(history.ended)
        _mark_spans(history)
        cursor = history.began
        for entry in self._plan:
            steps = (
                [(k, end) for k, _, end in entry.spans]
                if isinstance(entry, PastAttempt)
                else [entry]
            )
            for kind, until in steps:
                if until > cursor:
                    history.spans.append((kind, cursor, until))
                    cursor = until
        if (unknown := history.seconds["unknown"]) >= 1:
            why = "as when a job is killed outright; that counts against the goodput"
            history.notes.append(f"nothing is on record for {duration(unknown)}, {why}")
        return history

    def _spend(self, until: float, kind: str = "") -> None:
        self._plan.append((kind or ("unknown" if self._running else self._phase), until))

    def _note_requeue_by_slurm(self) -> None:
        """As after preemption, which the job has seen only as a signal."""
        if self._phase == "stopping":
            self._phase = "queued"
            for last in self._history.attempts[-1:]:
                last.outcome += "; requeued by Slurm"

    def _begin_run(self, time: float) -> None:
        """A job that Slurm has requeued could not say when it lost its nodes."""
        self._spend(time, "queued" if self._phase == "queued" else "unknown")
        history, self._running = self._history, None
        history.state, history.status, history.cause = History().state, None, None

    def _begin_attempt(self, event: Event, time: float) -> None:
        history, hosts = self._history, tuple(map(sys.intern, event["hosts"]))
        if history.attempts and history.attempts[-1].hosts == hosts:
            hosts = history.attempts[-1].hosts
        attempt = PastAttempt(
            len(history.attempts), history.requeues, event["attempt"], time, hosts
        )
        attempt.ended = attempt.stalled = attempt.noticed = time
        self._spend(time)
        self._running, self._phase = attempt, "restarting"
        self._plan.append(attempt)
        history.attempts.append(attempt)
        history.versions += [
            v for v in event.get("versions", ()) if v and v not in history.versions
        ]

    def _end_attempt(self, attempt: PastAttempt, event: Event, time: float) -> None:
        attempt.work = _work(event["work"])
        attempt.stalled, attempt.noticed = _time(event["stalled"]), _time(event["noticed"])
        cause = _cause(event["cause"])
        attempt.outcome = cause["summary"] if cause else "succeeded"
        attempt.ended, attempt.cause, self._running = time, cause, None

    def _end_run(self, event: Event, time: float) -> None:
        history = self._history
        history.status, history.cause = event["status"], _cause(event["cause"])
        history.saves_skipped += int(event.get("saves_skipped", 0))
        history.state = "failed" if history.status else "completed"
        self._spend(time, "stopping" if history.attempts and not self._running else "")
        self._phase, self._running = "stopping", None

    def _about_a_host(self, event: Event) -> Event:
        fields = {name: event.get(name) for name in ("event", "rank")}
        fields["host"] = str(event.get("host") or "")
        fields |= {"time": float(event["time"]), "summary": str(event["summary"])}
        return fields | {"attempt": max(len(self._history.attempts) - 1, 0)}

    def _note_code(self, event: Event) -> None:
        code = {name: event.get(name) for name in ("commit", "dirty", "copy")}
        if (code["commit"] or code["copy"]) and code not in self._history.code[-1:]:
            self._history.code.append(code)


def _mark_spans(history: History) -> None:
    """Backwards, as only later attempts tell how much of one was done again."""
    floor: int | None = None  # the lowest step at which one of them began
    estimated, unknown = 0, 0
    for attempt in reversed(history.attempts):
        (began, first), work = attempt.origin, attempt.work
        began = min(began, attempt.stalled)
        kept, is_last = attempt.stalled, attempt is history.attempts[-1]
        is_known = is_last or (floor is not None and first is not None)
        if floor is not None and first is not None:
            last = first if work.step is None else work.step
            done = first + bool(attempt.resumed)  # The step that it had reached at `began`.
            if floor <= done:
                kept = began
            elif floor <= last:
                kept = began + (work.stepped - began) * (floor - done) / (last - done)
                estimated += floor < last
        elif not is_last and work.basis:
            unknown += 1
        kept = min(max(kept, began), attempt.stalled)
        attempt.spans = [
            ("restarting" if attempt.attempt else "starting", attempt.started, began),
            ("training" if is_known else "unconfirmed", began, kept),
            ("redone", kept, attempt.stalled),
            ("detecting", attempt.stalled, attempt.noticed),
        ]
        if first is not None:
            floor = first if floor is None else min(floor, first)
    history.notes += _doubts(history, estimated, unknown)


def _doubts(history: History, estimated: int, unknown: int) -> Iterable[str]:
    fix = "add --auto_snapshot, use snapshot.State, or call heartbeat(step=...)"
    if unknown:
        yield (
            f"how much of {counted(unknown, 'attempt')} was redone is not known, so the goodput "
            f"is an upper limit; {fix}"
        )
    if estimated:
        yield f"the time of the steps that {counted(estimated, 'attempt')} lost is an estimate"
    bases = [a.work.basis for a in history.attempts if not a.resumed]
    if by_output := bases.count("output"):
        yield (
            f"{counted(by_output, 'attempt')} reported no steps: work counts from the first "
            "output, which may be long before the first step"
        )
    if silent := bases.count(""):
        yield f"{counted(silent, 'attempt')} had no recorded progress: work counts from the start"
