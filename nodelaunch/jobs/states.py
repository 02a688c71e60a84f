"""Looking at jobs, waiting for them and stopping them."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.processes import Process, is_alive
from nodelaunch.host.sysfs import read_text
from nodelaunch.jobs.entries import Entry
from nodelaunch.node.kernel import send_signal
from nodelaunch.node.results import first_cause
from nodelaunch.report.text import describe_cause
from nodelaunch.slurm.commands import Queue, Row, sacct, scancel, squeue
from nodelaunch.slurm.script import mark_of

State = Literal["pending", "running", "completed", "failed", "cancelled", "unknown"]
ENDED: tuple[State, ...] = ("completed", "failed", "cancelled")
_FINAL = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
)


@dataclass(frozen=True)  # and no tuple, so that fields can be added
class Job:
    """A job, or one task of an array, as it was when it was looked at."""

    id: str
    name: str
    state: State
    status: int | None  # its exit status, once it has ended
    detail: str  # Slurm's own state and reason, or why the state is unknown
    cause: str  # the report of its first cause, if it failed
    folder: str
    log: str


def look(entries: Sequence[Entry], environ: Mapping[str, str]) -> list[Job]:
    """One squeue serves them all."""
    submitted = [entry for entry in entries if entry.record.kind == "slurm"]
    queue = squeue(environ) if submitted else Queue({})
    rows = {e: queue.rows.get((e.id, mark_of(e.record.folder))) for e in submitted}
    forgotten = [e.id for e in submitted if not (rows[e] or _has_status(e) or queue.trouble)]
    accounts = sacct(forgotten, environ) if forgotten else {}
    return [
        _describe(entry, *_state(entry, rows.get(entry), accounts.get(entry.id), queue.trouble))
        for entry in entries
    ]


def await_jobs(
    entries: Sequence[Entry],
    environ: Mapping[str, str],
    states: Collection[State] = (),
    timeout: float | None = None,
    meanwhile: Callable[[list[Job]], object] = lambda jobs: None,
) -> tuple[list[Job], Job | None]:
    """Until each has ended or is in one of `states`. Returns them, and after a timeout one that
    is late. `meanwhile` is called five times a second; Slurm is asked ever more rarely.
    """
    began, pause, due, jobs, written = time.monotonic(), 0.5, 0.0, [], 0
    while True:
        if (now_written := sum(map(_has_status, entries[:100]))) != written:
            written, pause, due = now_written, 0.5, 0.0
        if time.monotonic() >= due:
            jobs = look(entries, environ)
            due, pause = time.monotonic() + pause, min(pause * 1.3, 30)
        meanwhile(jobs)
        late = next((job for job in jobs if job.state not in (*states, *ENDED)), None)
        if not late or (timeout is not None and time.monotonic() - began >= timeout):
            return jobs, late
        time.sleep(0.2)


def stop_jobs(entries: Sequence[Entry], environ: Mapping[str, str]) -> list[Job]:
    """Returns those that had not ended. None of them will be requeued."""
    jobs = zip(entries, look(entries, environ), strict=True)
    live = {entry: job for entry, job in jobs if job.state not in ENDED}
    # Without its row, we cannot tell that the id is still this job's.
    unknown = [live.pop(entry) for entry in list(live) if live[entry].state == "unknown"]
    for entry in live:
        with contextlib.suppress(OSError):
            os.makedirs(entry.results, exist_ok=True)
            open(f"{entry.results}/stopped", "w").close()
        if entry.record.kind == "run":
            send_signal(Process(entry.record.pid, entry.record.started), signal.SIGTERM)
    if ids := [entry.id for entry in live if entry.record.kind == "slurm"]:
        scancel(ids, environ)
    if unknown:
        others = f"; {len(live)} others were stopped" if live else ""
        problem = f"cannot stop job {unknown[0].id}: {unknown[0].detail}{others}"
        raise LaunchError(problem, LAUNCH_FAILED)
    return list(live.values())


def _has_status(entry: Entry) -> bool:
    return os.path.exists(f"{entry.results}/status")


def _state(
    entry: Entry, row: Row | None, accounted: str | None, trouble: str
) -> tuple[State | None, str]:
    """None for a job that has ended, in some way that its files will tell."""
    record = entry.record
    if record.kind == "run":
        if _has_status(entry):
            return None, ""
        if record.host != os.uname().nodename:
            return "unknown", f"its driver is on {record.host}; ask there"
        alive = is_alive(Process(record.pid, record.started))
        return ("running", f"pid {record.pid}") if alive else (None, "")
    if trouble:
        return "unknown", trouble
    if not row and accounted not in ("PENDING", "RUNNING", "REQUEUED", "SUSPENDED"):
        return None, accounted or ""
    state, reason = row or Row(str(accounted))
    if state in _FINAL:
        return None, state
    detail = state if reason in ("None", "") else f"{state} ({reason})"
    return "running" if state in ("RUNNING", "COMPLETING", "SUSPENDED") else "pending", detail


def _describe(entry: Entry, state: State | None, detail: str) -> Job:
    status, cause = None, ""
    if not state:
        written = read_text(f"{entry.results}/status")
        status = int(written) if written.isdigit() else 0 if detail == "COMPLETED" else None
        if detail == "CANCELLED" or os.path.exists(f"{entry.results}/stopped"):
            state, status = "cancelled", status or 128 + signal.SIGTERM
        elif status == 0 and detail in ("COMPLETED", ""):
            state = "completed"
        else:
            first = first_cause(entry.results)
            state, cause = "failed", describe_cause(first) if first else ""
            detail = detail or ("" if status else "it left no status")
            status = status or LAUNCH_FAILED
    record = entry.record
    return Job(entry.id, record.name, state, status, detail, cause, record.folder, entry.log)
