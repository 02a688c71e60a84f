"""Looking at jobs, waiting for them and stopping them."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nodelaunch.control.causes import Cause, describe_cause
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.jobs.entries import Entry, is_abandoned, named
from nodelaunch.record.formats import cause_fields
from nodelaunch.record.runrecord import first_cause
from nodelaunch.slurm import commands as slurm
from nodelaunch.slurm.commands import Queue, sacct, scancel, squeue
from nodelaunch.slurm.script import mark_of
from nodelaunch.system.files import read_text
from nodelaunch.system.processes import Process, is_alive
from nodelaunch.system.tree import send_signal

State = Literal["pending", "running", "completed", "failed", "cancelled", "gone", "unknown"]
ENDED: tuple[State, ...] = ("completed", "failed", "cancelled", "gone")
_UNKNOWN_STATE = "a state that this nodelaunch does not know"


@dataclass(frozen=True)  # Not a tuple, so that adding a field breaks no caller.
class Job:
    """A job, or one task of an array, as it was when it was looked at."""

    id: str
    name: str
    state: State
    status: int | None  # its exit status, once it has ended
    detail: str  # Slurm's own state and reason, or why the state is unknown
    cause: Mapping[str, Any] | None = field(hash=False)  # if it failed; as in result.json
    report: str  # the same in words
    folder: str
    log: str


def look(entries: Sequence[Entry], environ: Mapping[str, str]) -> list[Job]:
    """One squeue serves them all."""
    submitted = [entry for entry in entries if entry.record.kind == "slurm"]
    queue = squeue(environ) if submitted else Queue({})
    # This includes ids that Slurm has since given to other jobs.
    listed = {id for id, _ in queue.rows}
    forgotten = [e.id for e in submitted if not (e.id in listed or _has_status(e) or queue.trouble)]
    accounts = sacct(forgotten, environ) if forgotten else {}
    return [
        _in_slurm(entry, queue, accounts) if entry.record.kind == "slurm" else _detached(entry)
        for entry in entries
    ]


def to_wait_for(words: Sequence[str], environ: Mapping[str, str]) -> list[Entry]:
    """As `named`, less the jobs that have ended and have been run again under the same name."""
    entries, ids = named(words, environ), set(words)
    latest = {e.record.name: e.record for e in sorted(entries, key=lambda e: e.record.submitted)}
    older = [
        e for e in entries if e.record != latest[e.record.name] and not ids & {e.id, e.record.id}
    ]
    over = {e for e, job in zip(older, look(older, environ), strict=True) if job.state in ENDED}
    return [entry for entry in entries if entry not in over]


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
    unknown = [
        live.pop(entry)
        for entry, job in list(live.items())
        if job.state == "unknown" and not job.detail.endswith(_UNKNOWN_STATE)
    ]
    with contextlib.ExitStack() as unless_stopped:
        for entry in live:
            with contextlib.suppress(OSError):
                os.makedirs(entry.results, exist_ok=True)
                open(f"{entry.results}/stopped", "x").close()
                if entry.record.kind == "slurm":
                    unless_stopped.callback(os.unlink, f"{entry.results}/stopped")
            if entry.record.kind == "run":
                send_signal(Process(entry.record.pid, entry.record.started), signal.SIGTERM)
        if ids := [entry.id for entry in live if entry.record.kind == "slurm"]:
            scancel(ids, environ)
        unless_stopped.pop_all()
    if unknown:
        others = f"; {len(live)} others were stopped" if live else ""
        problem = f"cannot stop job {unknown[0].id}: {unknown[0].detail}{others}"
        raise LaunchError(problem, LAUNCH_FAILED)
    return list(live.values())


def _has_status(entry: Entry) -> bool:
    return os.path.exists(f"{entry.results}/status")


def _is_released(entry: Entry) -> bool:
    """By its agents, after a node was lost. Slurm calls that cancelled, or waits for the node."""
    return os.path.exists(f"{entry.results}/released") and _has_status(entry)


def _detached(entry: Entry) -> Job:
    record = entry.record
    if not _has_status(entry):
        if record.kind == "folder" and os.path.exists(f"{entry.results}/stopped"):
            return _ended(entry)
        if record.kind == "folder":
            return _job(entry, "unknown", "it has not ended, or was killed")
        if record.host != os.uname().nodename:
            if not is_abandoned(record.folder):
                return _job(entry, "unknown", f"its driver is on {record.host}; ask there")
        elif is_alive(Process(record.pid, record.started)):
            return _job(entry, "running", f"pid {record.pid}")
    return _ended(entry)


def _in_slurm(entry: Entry, queue: Queue, accounts: Mapping[str, str]) -> Job:
    if queue.trouble:
        return _job(entry, "unknown", queue.trouble)
    if not (row := queue.rows.get((entry.id, mark_of(entry.record.folder)))):
        accounted = accounts.get(entry.id, "")
        if accounted and accounted not in (*slurm.ENDED, "PREEMPTED"):
            return _job(entry, "unknown", f"sacct says {accounted}, but squeue does not list it")
        return _ended(entry, accounted)
    if row.state in slurm.ENDED or _is_released(entry):
        return _ended(entry, row.state)
    detail = row.state if row.reason in ("None", "") else f"{row.state} ({row.reason})"
    if row.state not in (*slurm.RUNNING, *slurm.WAITING, "PREEMPTED"):
        return _job(entry, "unknown", f"{detail}, {_UNKNOWN_STATE}")
    return _job(entry, "running" if row.state in slurm.RUNNING else "pending", detail)


def _ended(entry: Entry, in_slurm: str = "") -> Job:
    """Its files tell how, together with Slurm's last state for it if that is known."""
    written = read_text(f"{entry.results}/status")
    status = int(written) if written.isdigit() else None
    in_slurm = "" if _is_released(entry) else in_slurm
    # Slurm says OUT_OF_MEMORY after any OOM kill, even when the job recovered.
    has_succeeded = status == 0 and in_slurm in ("", "OUT_OF_MEMORY")
    if has_succeeded or (in_slurm == "COMPLETED" and not status):
        return _job(entry, "completed", in_slurm, 0)
    if in_slurm == "CANCELLED" or os.path.exists(f"{entry.results}/stopped"):
        return _job(entry, "cancelled", in_slurm, status or 128 + signal.SIGTERM)
    if not (in_slurm or os.path.isdir(entry.record.folder)):
        return _job(entry, "gone", "its folder has been removed")
    detail = in_slurm or ("" if status else "it left no status")
    job = _job(entry, "failed", detail, status or LAUNCH_FAILED, first_cause(entry.results))
    if in_slurm not in slurm.VERDICTS:
        return job
    verdict = f"Slurm says {in_slurm}: {slurm.VERDICTS[in_slurm]}"
    return replace(job, report=f"{verdict}\n{job.report}".strip())


def _job(
    entry: Entry, state: State, detail: str, status: int | None = None, cause: Cause | None = None
) -> Job:
    return Job(
        id=entry.id,
        name=entry.record.name,
        state=state,
        status=status,
        detail=detail,
        cause=cause_fields(cause),
        report=describe_cause(cause) if cause else "",
        folder=entry.record.folder,
        log=entry.log,
    )
