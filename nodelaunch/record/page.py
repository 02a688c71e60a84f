"""`nodelaunch report --html`: one page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import itertools
import os
from collections.abc import Iterable, Iterator

from nodelaunch.record import report as summary
from nodelaunch.record.history import KINDS, History
from nodelaunch.record.recoveries import PHASES, describe_end, find_recoveries
from nodelaunch.wording import clock, counted, duration, name_hosts

_MOST_ROWS = 24
_MOST_TICKS = 8
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Markup(str):
    """Whatever is not of this type is escaped."""


def _tag(name: str, *content: object, **attributes: object) -> _Markup:
    """A trailing underscore is dropped from an attribute's name, as in class_."""
    inner = "".join(c if isinstance(c, _Markup) else html.escape(str(c)) for c in content)
    pairs = "".join(f' {n.rstrip("_")}="{html.escape(str(v))}"' for n, v in attributes.items())
    return _Markup(f"<{name}{pairs}>{inner}</{name}>")


def render_page(history: History) -> str:
    with open(os.path.join(os.path.dirname(__file__), "page.css")) as file:
        style = _Markup(file.read())
    sections = {
        "Where the time went": list(_chart(history)),
        "Timeline": list(_timeline(history)),
        "Recoveries": list(_recoveries(history)),
        "Causes": list(_causes(history)),
        "Nodes and warnings": _table(
            (clock(event["time"]), event["summary"].partition("\n")[0])
            for event in sorted([*history.nodes, *history.warnings], key=lambda e: e["time"])
        ),
        "Not known": [_tag("p", note) for note in history.notes],
        "Attempts": list(_attempts(history)),
    }
    head = (
        _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        _Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _tag("title", summary.title(history)),
        _tag("style", style),
    )
    body = (
        _tag("h1", summary.title(history)),
        *(_tag("p", fact, class_="quiet") for fact in summary.facts(history)),
        *(_tag("section", _tag("h2", name), *parts) for name, parts in sections.items() if parts),
    )
    return "<!doctype html>\n" + _tag("html", _tag("head", *head), _tag("body", *body), lang="en")


def _table(rows: Iterable[Iterable[object]]) -> list[_Markup]:
    lines = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return [_tag("table", *lines)] if lines else []


def _chart(history: History) -> Iterator[_Markup]:
    wall = history.ended - history.began
    for kind, seconds in history.seconds.items():
        if seconds >= 0.05:
            bar = _tag("i", class_=kind, style=f"width:{seconds / wall:.3%}")
            label = _tag("span", _tag("b", class_=kind), kind, title=KINDS[kind])
            figure = _tag("span", f"{duration(seconds)}, {seconds / wall:.1%}")
            yield _tag("div", label, _tag("div", bar, class_="lane"), figure, class_="row")


def _timeline(history: History) -> Iterator[_Markup]:
    wall = history.ended - history.began

    def piece(
        kind: str, start: float, end: float, text: str, attempt: int | None = None
    ) -> _Markup:
        style = f"left:{(start - history.began) / wall:.3%};width:{(end - start) / wall:.3%}"
        link = {} if attempt is None else {"href": f"#attempt-{attempt}"}
        return _tag("a", class_=kind, style=style, title=text, **link)

    def row(label: str, pieces: Iterable[_Markup], more: str = "") -> _Markup:
        lane = _tag("div", *pieces, class_="lane")
        return _tag("div", _tag("span", label, title=label), lane, _tag("span", more), class_="row")

    if not (wall and history.attempts):
        return
    yield row("job", (piece(k, a, b, f"{k}: {duration(b - a)}") for k, a, b in history.spans))
    pieces = (
        piece(f"ran n{a.attempt % 2}", a.started, a.ended, f"{a.attempt}: {a.outcome}", a.attempt)
        for a in history.attempts
    )
    yield row("attempts", pieces, str(len(history.attempts)))
    groups = _node_groups(history)
    for hosts, runs, marks in groups[:_MOST_ROWS]:
        ran = (
            piece(
                "ran",
                history.attempts[a].started,
                history.attempts[b].ended,
                f"attempts {a} to {b}",
                a,
            )
            for a, b in runs
        )
        blamed = [piece("mark", when, when, text, attempt) for when, text, attempt in marks]
        label = counted(len(hosts), "node") if hosts[2:] else name_hosts(hosts)
        yield row(label, [*ran, *blamed], counted(len(marks), "event") if marks else "")
    yield _axis(wall)
    rest = sum(len(hosts) for hosts, _, _ in groups[_MOST_ROWS:])
    legend = "Red is a failure that began on that node, or its loss or drop. Click for the cause."
    yield _tag(
        "p",
        legend,
        f" {counted(rest, 'node')} with fewer are left out." if rest else "",
        class_="quiet",
    )


def _axis(length: float) -> _Markup:
    """With ticks at round numbers, in the largest unit that gives several."""
    unit, size = next((unit for unit in _UNITS if length >= 3 * unit[1]), _UNITS[-1])
    steps = (digit * 10.0**power for power in itertools.count(-2) for digit in (1, 2, 5))
    step = next(step for step in steps if length / size / step <= _MOST_TICKS)
    ticks = (
        _tag(
            "span",
            f"{n * step:g} {unit}" if n else "0",
            style=f"left:{n * step * size / length:.3%}",
        )
        for n in range(int(length / size / step) + 1)
    )
    return _tag("div", _tag("span"), _tag("div", *ticks, class_="axis quiet"), class_="row")


def _recoveries(history: History) -> Iterator[_Markup]:
    recoveries = find_recoveries(history)
    shown = recoveries[-_MOST_ROWS:]
    if not (longest := max((recovery.total for recovery in shown), default=0)):
        return
    keys = (
        _tag("span", _tag("b", class_=phase), summary.name_phase(phase), title=meaning)
        for phase, meaning in PHASES.items()
    )
    yield _tag("p", *keys, class_="legend")
    for recovery in shown:
        bars = (
            _tag(
                "i",
                class_=phase,
                style=f"width:{seconds / longest:.3%}",
                title=f"{summary.name_phase(phase)}: {duration(seconds)}",
            )
            for phase, seconds in recovery.seconds.items()
            if seconds
        )
        label, lane = (
            _tag("span", f"attempt {recovery.attempt}"),
            _tag("div", *bars, class_="lane stack"),
        )
        yield _tag("div", label, lane, _tag("span", duration(recovery.total)), class_="row")
    yield _axis(longest)
    rest = f" The first {len(recoveries) - len(shown)} are left out." if recoveries != shown else ""
    yield _tag("p", f"From the last progress {describe_end(shown)}.", rest, class_="quiet")


_Runs = tuple[tuple[int, int], ...]  # Runs of attempts, each as its first and last number.
_Marks = tuple[tuple[float, str, int], ...]


def _node_groups(history: History) -> list[tuple[list[str], _Runs, _Marks]]:
    """Nodes with the same story share a row. The largest group comes first, then the eventful."""
    runs: dict[str, list[tuple[int, int]]] = {}
    marks: dict[str, list[tuple[float, str, int]]] = {}
    for attempt in history.attempts:
        number = attempt.attempt
        is_continued = attempt.requeues == history.attempts[number - 1].requeues
        for host in dict.fromkeys(attempt.hosts):
            own = runs.setdefault(host, [])
            goes_on = is_continued and own and own[-1][1] == number - 1
            own.append((own.pop()[0] if goes_on else number, number))
        if attempt.cause and (culprit := attempt.cause.get("host")):
            marks.setdefault(culprit, []).append((attempt.noticed, attempt.outcome, number))
    for event in history.nodes:
        if event["event"] in ("node_dropped", "node_lost"):
            mark = (event["time"], event["summary"], event["attempt"])
            marks.setdefault(event["host"], []).append(mark)
    groups: dict[tuple[_Runs, _Marks], list[str]] = {}
    for host in {**runs, **marks}:
        groups.setdefault((tuple(runs.get(host, ())), tuple(marks.get(host, ()))), []).append(host)
    rows = [(hosts, *story) for story, hosts in groups.items()]
    if rows[_MOST_ROWS:]:
        largest = max(rows, key=lambda row: len(row[0]))
        rows.sort(key=lambda row: (row is not largest, -len(row[2])))
    return rows


def _causes(history: History) -> Iterator[_Markup]:
    for title, attempts in history.causes():
        count, where = _tag("strong", f"{len(attempts)} x "), summary.where(attempts)
        heading = _tag("summary", count, title, _tag("span", f" {where}", class_="quiet"))
        yield _tag("details", heading, _tag("pre", summary.details(attempts[-1].cause or {})))


def _attempts(history: History) -> Iterator[_Markup]:
    for attempt in history.attempts:
        facts = (clock(attempt.started), duration(attempt.ended - attempt.started))
        heading = _tag(
            "summary",
            _tag("strong", f"{attempt.attempt} "),
            _tag("span", ", ".join((*facts, summary.nodes(attempt))), " ", class_="quiet"),
            attempt.outcome,
        )
        text = summary.details(attempt.cause) if attempt.cause else attempt.outcome
        text += f"\n\nsteps: {summary.steps(attempt)}; on {name_hosts(attempt.hosts)}"
        # A browser opens the details that hold the target of a link.
        yield _tag("details", heading, _tag("pre", text, id=f"attempt-{attempt.attempt}"))
