"""`nodelaunch report`, as text and as JSON."""

from __future__ import annotations

from nodelaunch.record.formats import VERSION, Fields
from nodelaunch.record.history import KINDS, Event, History, PastAttempt
from nodelaunch.record.recoveries import PHASES, describe_end, find_recoveries
from nodelaunch.wording import clock, counted, duration, format_ranges, name_hosts, printable, table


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
        "recoveries": [recovery._asdict() for recovery in find_recoveries(history)],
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
    recoveries = find_recoveries(history)
    phases = [
        (r.attempt, *("-" if s is None else duration(s) for s in (*r.seconds.values(), r.total)))
        for r in recoveries
    ]
    sections = {
        "time": table(shares),
        "attempts": table(
            [("", "started", "ran", "steps", "nodes", "end"), *attempts] if attempts else []
        ),
        f"recoveries, {describe_end(recoveries)}": table(
            [("", *map(name_phase, PHASES), "in all"), *phases] if phases else []
        ),
        "causes": table(causes),
        "nodes": _dated(history.nodes),
        "warnings": _dated(history.warnings),
        "not known": "\n".join(history.notes),
        "why it failed": details(history.cause) if history.cause else "",
    }
    lines = [title(history), *facts(history)]
    for heading, text in sections.items():
        if text:
            lines += ["", f"{heading}:", *(f"  {line}" for line in text.split("\n"))]
    return "\n".join(map(printable, lines))


def title(history: History) -> str:
    job = f"job {history.id} ({history.name})" if history.name else f"job {history.id}"
    status = f", with status {history.status}" if history.status else ""
    return f"{job}: {history.state}{status}"


def facts(history: History) -> list[str]:
    if not history.attempts:
        return []
    counts = [counted(len(history.attempts), "attempt")]
    if history.requeues:
        counts.append(counted(history.requeues, "requeue"))
    wall = duration(history.ended - history.began)
    lines = [f"{wall} from {clock(history.began)}, in {' and '.join(counts)}"]
    if history.goodput is not None:
        limit = "at most " if history.seconds["unconfirmed"] >= 0.05 else ""
        lines.append(f"goodput {limit}{history.goodput:.1%}: the share of training, queueing aside")
    if history.saves_skipped:
        lines.append(f"{counted(history.saves_skipped, 'save')} did not become a snapshot")
    commits = [
        f"commit {(code['commit'] or 'unknown')[:12]}"
        + (" with uncommitted changes" if code["dirty"] else "")
        + (" (a copy)" if code["copy"] else "")
        for code in history.code
    ]
    code = ", then ".join(commits) or "no git commit is known"
    return [*lines, "; ".join([code, *history.versions])]


def name_phase(phase: str) -> str:
    return phase.replace("_", " ")


def steps(attempt: PastAttempt) -> str:
    first, last = attempt.origin[1], attempt.work.step
    return "-" if first is None else f"{first} to {first if last is None else last}"


def nodes(attempt: PastAttempt) -> str:
    return counted(len(attempt.hosts), "node") if attempt.hosts[4:] else ",".join(attempt.hosts)


def where(attempts: list[PastAttempt]) -> str:
    hosts = dict.fromkeys(a.cause["host"] for a in attempts if a.cause and a.cause.get("host"))
    numbers = format_ranges(attempt.attempt for attempt in attempts)
    numbers = numbers if len(numbers) < 40 else numbers[:40].rpartition(",")[0] + ",..."
    text = f"attempts {numbers}" if len(attempts) > 1 else f"attempt {numbers}"
    return f"{text}, on {name_hosts(list(hosts))}" if hosts else text


def details(cause: Event) -> str:
    lines = [f"    {line}" for line in cause.get("error", "").splitlines()]
    return "\n".join([cause["summary"], *lines, *(f"  > {n}" for n in cause.get("notes", ()))])


def _dated(events: list[Event]) -> str:
    return table([(clock(e["time"]), e["summary"].partition("\n")[0]) for e in events])
