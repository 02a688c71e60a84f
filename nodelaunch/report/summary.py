"""`nodelaunch report`, as text and as JSON."""

from __future__ import annotations

import time

from nodelaunch.config.ranges import format_ranges
from nodelaunch.report.history import KINDS, Event, History, PastAttempt
from nodelaunch.report.hosts import name_hosts
from nodelaunch.report.runrecord import VERSION, Fields
from nodelaunch.wording import counted, duration, printable, table


def as_json(history: History) -> Fields:
    return {
        "version": VERSION,
        **{name: getattr(history, name) for name in ("id", "name", "state", "status", "cause")},
        "started": history.began,
        "ended": history.ended,
        "wall_seconds": history.ended - history.began,
        "seconds": history.seconds,
        "goodput": history.goodput,
        "requeues": history.requeues,
        "saves_skipped": history.saves_skipped,
        "attempts": [_attempt_fields(attempt) for attempt in history.attempts],
        "causes": [
            {"summary": title, "count": len(attempts), "attempts": [a.attempt for a in attempts]}
            for title, attempts in history.causes()
        ],
        **{name: getattr(history, name) for name in ("nodes", "warnings", "code", "versions")},
        "notes": history.notes,
    }


def _attempt_fields(attempt: PastAttempt) -> Fields:
    names = ("attempt", "requeues", "started", "ended", "hosts", "outcome", "cause")
    fields = {name: getattr(attempt, name) for name in names}
    return fields | {"first_step": attempt.origin[1], "last_step": attempt.work.step}


def as_text(history: History) -> str:
    wall = history.ended - history.began
    shares = [
        (kind, duration(seconds), f"{seconds / wall:.1%}", KINDS[kind])
        for kind, seconds in history.seconds.items()
        if seconds >= 0.05
    ]
    attempts = [
        (a.attempt, clock(a.started), duration(a.ended - a.started), steps(a), nodes(a), a.outcome)
        for a in history.attempts
    ]
    causes = [(f"{len(each)} x", title, where(each)) for title, each in history.causes()]
    sections = {
        "time": table(shares),
        "attempts": table(
            [("", "started", "ran", "steps", "nodes", "end"), *attempts] * bool(attempts)
        ),
        "causes": table(causes),
        "nodes": _dated(history.nodes),
        "warnings": _dated(history.warnings),
        "not known": "\n".join(history.notes),
        "why it failed": details(history.cause) if history.cause else "",
    }
    lines = [title(history), *facts(history)]
    for heading, text in sections.items():
        lines += ["", f"{heading}:", *(f"  {line}" for line in text.split("\n"))] * bool(text)
    return "\n".join(map(printable, lines))


def title(history: History) -> str:
    job = f"job {history.id}" + f" ({history.name})" * bool(history.name)
    return f"{job}: {history.state}" + f", with status {history.status}" * bool(history.status)


def facts(history: History) -> list[str]:
    if not history.attempts:
        return []
    counts = [counted(len(history.attempts), "attempt")]
    counts += [counted(history.requeues, "requeue")] * bool(history.requeues)
    wall = duration(history.ended - history.began)
    lines = [f"{wall} from {clock(history.began)}, in {' and '.join(counts)}"]
    if history.goodput is not None:
        lines.append(f"goodput {history.goodput:.1%}: training, of the time outside the queue")
    if history.saves_skipped:
        lines.append(f"{counted(history.saves_skipped, 'save')} did not become a snapshot")
    commits = [
        f"commit {(code['commit'] or 'unknown')[:12]}"
        + " with uncommitted changes" * bool(code["dirty"])
        + " (a copy)" * bool(code["copy"])
        for code in history.code
    ]
    code = ", then ".join(commits) or "no commit is known"
    return [*lines, "; ".join([code, *history.versions])]


def clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def steps(attempt: PastAttempt) -> str:
    first, last = attempt.origin[1], attempt.work.step
    return "-" if first is None else f"{first} to {first if last is None else last}"


def nodes(attempt: PastAttempt) -> str:
    return counted(len(attempt.hosts), "node") if attempt.hosts[4:] else ",".join(attempt.hosts)


def where(attempts: list[PastAttempt]) -> str:
    hosts = dict.fromkeys(a.cause["host"] for a in attempts if a.cause and a.cause.get("host"))
    numbers = format_ranges(attempt.attempt for attempt in attempts)
    numbers = numbers if len(numbers) < 40 else numbers[:40].rpartition(",")[0] + ",..."
    return (
        f"attempt{'s' * bool(attempts[1:])} {numbers}"
        + f", on {name_hosts(list(hosts))}" * bool(hosts)
    )


def details(cause: Event) -> str:
    lines = [f"    {line}" for line in cause.get("error", "").splitlines()]
    return "\n".join([cause["summary"], *lines, *(f"  > {n}" for n in cause.get("notes", ()))])


def _dated(events: list[Event]) -> str:
    return table([(clock(e["time"]), e["summary"].partition("\n")[0]) for e in events])
