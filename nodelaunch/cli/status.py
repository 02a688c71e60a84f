"""nodelaunch status: your jobs, and how the running ones are doing."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import median

from nodelaunch.cli import jobs
from nodelaunch.cli.parsing import parse
from nodelaunch.control.news import RankState, Setback, Status
from nodelaunch.errors import LaunchError
from nodelaunch.jobs.entries import all_entries
from nodelaunch.jobs.states import ENDED, Job, State, look
from nodelaunch.jobs.targets import (
    Target,
    ask_status,
    find_target,
    find_targets,
    in_the_foreground,
    of_entry,
)
from nodelaunch.record.formats import SETBACKS, Fields
from nodelaunch.record.history import fold
from nodelaunch.record.reading import find_records
from nodelaunch.record.report import details
from nodelaunch.spec.commandflags import StatusFlags
from nodelaunch.wording import amount, duration, printable, table

HELP = """
usage: nodelaunch status [JOB...]
       nodelaunch status JOB --watch

Show your jobs: how a running one is doing, and why one failed.
JOB is an id, a name, a log folder, or a regular expression that matches whole names.
"""
_REFRESH = 2.0
_SLURM_EVERY = 15.0
COLUMNS = ("attempt", "restarts left", "spares", "progress")


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(StatusFlags, argv, environ)
    if flags.watch:
        _watch(find_target(flags.words, environ, must_run=True), flags, environ)
        return 0
    targets = [target for word in flags.words for target in find_targets(word, environ)]
    targets = targets or [*map(of_entry, all_entries(environ)), *in_the_foreground(environ)]
    found = {
        t: job for t, job in _look(targets, environ).items() if flags.words or job.state != "gone"
    }
    print(_describe(found, _ask(found, "status"), flags))
    return 0


def _watch(target: Target, flags: StatusFlags, environ: Mapping[str, str]) -> None:
    is_screen, looked = sys.stdout.isatty() and not flags.json, 0.0
    found: dict[Target, Job] = {}
    while True:
        began, statuses = time.monotonic(), _ask(found, "ranks")
        if not statuses and (
            target.live
            or not found
            or began > looked + _SLURM_EVERY
            or os.path.exists(f"{target.folder}/status")
        ):
            is_first, found, looked = not found, _look([target], environ), began
            if is_first and found[target].state == "running":
                continue
        text = _describe(found, statuses, flags)
        if statuses and not flags.json:
            rows = max(os.get_terminal_size().lines - 8, 5) if is_screen else None
            text += f"\n\n{rank_table(statuses[target], rows)}"
        if is_screen:
            text = f"\x1b[H\x1b[J{text}"
        print(text, end="\n" if flags.json else "\n\n", flush=True)
        if found[target].state in ENDED or not (target.entry or found[target].state == "running"):
            return
        time.sleep(max(began + _REFRESH - time.monotonic(), 0))


def _look(targets: Sequence[Target], environ: Mapping[str, str]) -> dict[Target, Job]:
    recorded = iter(look([target.entry for target in targets if target.entry], environ))
    return {target: next(recorded) if target.entry else _unrecorded(target) for target in targets}


def _unrecorded(target: Target) -> Job:
    job = Job(target.id, target.name, "gone", None, "it has ended", None, "", target.folder, "")
    if target.live and target.live.is_running:
        return replace(job, state="running", detail=f"pid {target.live.launchers[0].pid}")
    # The job's record was in its state folder, which has gone.
    if target.live and target.folder == target.live.folder:
        return job
    history = fold(find_records(target.folder).events())
    if not history.attempts:
        raise LaunchError(f"there is no record of a job in {target.folder}; name a job's --log_dir")
    job = replace(job, id=history.id, name=history.name, state="unknown", detail=history.state)
    if history.status is None:
        return job
    report = details(history.cause) if history.cause else ""
    state: State = "failed" if history.status else "completed"
    return replace(
        job, state=state, status=history.status, detail="", cause=history.cause, report=report
    )


def _ask(found: Mapping[Target, Job], action: str) -> dict[Target, Status]:
    # A detached job is unknown from another host, but its folder may be shared.
    running = [
        t
        for t, job in found.items()
        if job.state == "running"
        or (t.entry and t.entry.record.kind == "run" and job.state == "unknown")
    ]
    return ask_status(running, action)


def _recorded_setback(target: Target, flags: StatusFlags) -> Setback | None:
    """The latest, of a job that does not run. Only a job that is named is worth the reading."""
    if not (flags.words and os.path.isdir(target.folder)):
        return None
    with contextlib.suppress(OSError, LaunchError):
        for event in reversed(fold(find_records(target.folder).events()).warnings):
            if event["event"] in SETBACKS:
                return Setback(*(event[name] for name in Setback._fields))
    return None


def _describe(
    found: Mapping[Target, Job], statuses: Mapping[Target, Status], flags: StatusFlags
) -> str:
    if flags.json:
        listed: dict[str, list[object]] = {"jobs": [], "foreground": []}
        for target, job in found.items():
            fields = {
                **asdict(job),
                "live": status_fields(statuses[target]) if target in statuses else None,
            }
            listed["jobs" if target.entry or flags.words else "foreground"].append(fields)
        return json.dumps(listed, indent=None if flags.watch else 2)
    if not found:
        return "you have no submitted, detached or running jobs"
    live = COLUMNS if statuses else ()
    rows: list[Sequence[object]] = [("id", "name", "state", "exit", *live, "detail")]
    causes = []
    for target, job in found.items():
        status = statuses.get(target)
        detail = job.report.partition("\n")[0] if job.report and not flags.words else job.detail
        if status and status.last_cause:
            detail += f"; last cause: {printable(status.last_cause)}"
        if setback := status.setback if status else _recorded_setback(target, flags):
            detail = "; ".join(filter(None, (detail, describe_setback(setback))))
        more = cells(status) if status else [""] * len(live)
        rows.append(
            (job.id, job.name, job.state, "" if job.status is None else job.status, *more, detail)
        )
        causes += [jobs.describe_failure(job)] if job.state == "failed" and flags.words else []
    return "\n".join([table(rows), *causes])


def cells(status: Status) -> tuple[object, ...]:
    progress = "none yet" if status.quiet_for is None else f"{duration(status.quiet_for)} ago"
    if status.phase != "running":
        progress = status.phase
    elif status.step is not None:
        progress = f"step {status.step}, {progress}"
    return status.attempt, status.restarts_left, _spares(status), progress


def describe_setback(setback: Setback) -> str:
    return f"{setback.event} from step {setback.from_step} to {setback.to_step}"


def status_fields(status: Status) -> Fields:
    names = ("phase", "attempt", "restarts", "restarts_left", "step")
    return {name: getattr(status, name) for name in names} | {
        "last_cause": status.last_cause or None,
        "seconds_since_progress": status.quiet_for,
        "spares": _spares(status),
        "setback": status.setback and status.setback._asdict(),
        "nodes": [
            {**node._asdict(), "ranks": [rank._asdict() for rank in node.ranks]}
            for node in status.nodes
        ],
    }


def rank_table(status: Status, most_rows: int | None = None) -> str:
    """The odd ones first, then the rest of the ranks, then the nodes that wait."""
    ranks = [(node.host, rank) for node in status.nodes for rank in node.ranks]
    usual = _usual([rank for _, rank in ranks])
    rows: list[tuple[int, tuple[object, ...]]] = []
    for host, rank in sorted(ranks, key=lambda pair: pair[1].rank):
        odd = _oddities(rank, usual)
        quiet = "" if rank.quiet_for is None else duration(rank.quiet_for)
        shares = ("" if share is None else f"{share:.0%}" for share in (rank.cpu, rank.gpu))
        sizes = ("" if size is None else amount(size) for size in (rank.memory, rank.gpu_memory))
        cpu, gpu, memory, gpu_memory = *shares, *sizes
        step = "" if rank.step is None else rank.step
        row = (host, rank.rank, rank.state, step, quiet, cpu, memory, gpu, gpu_memory)
        rows.append((-len(odd), (*row, ", ".join(odd))))
    for node in status.nodes:
        if not node.ranks:
            is_silent = node.state == "member" and status.phase == "running"
            order = 1 if node.state in ("member", "spare") and not is_silent else -9
            rows.append(
                (order, (node.host, "", "no answer" if is_silent else node.state, *[""] * 7))
            )
    rows.sort(key=lambda row: row[0])
    heading = (
        "node",
        "rank",
        "state",
        "step",
        "quiet",
        "CPU",
        "memory",
        "GPU",
        "GPU memory",
        "odd",
    )
    shown = [row for _, row in rows[:most_rows]]
    text, hidden = table([heading, *shown]), len(rows) - len(shown)
    return f"{text}\nand {hidden:,} more" if hidden else text


def _spares(status: Status) -> int:
    return sum(node.state == "spare" for node in status.nodes)


def _usual(ranks: list[RankState]) -> RankState:
    states = [rank.state for rank in ranks]
    usual = RankState(-1, max(sorted(set(states)), key=states.count, default=""))
    for name in ("step", "cpu", "memory", "gpu"):
        if known := [getattr(rank, name) for rank in ranks if getattr(rank, name) is not None]:
            usual = usual._replace(**{name: median(known)})
    return usual


def _oddities(rank: RankState, usual: RankState) -> list[str]:
    def differs(own: float | None, others: float | None, floor: float) -> bool:
        if own is None or others is None:
            return False
        return abs(own - others) > max(floor, min(own, others))

    found = {
        "state": rank.state != usual.state or rank.state == "stopped",
        "behind": rank.step is not None and rank.step < (usual.step or 0) - 1,
        "CPU": differs(rank.cpu, usual.cpu, 0.3),
        "memory": differs(rank.memory, usual.memory, 1 << 28),
        "GPU": differs(rank.gpu, usual.gpu, 0.3),
    }
    return [name for name, is_odd in found.items() if is_odd]
