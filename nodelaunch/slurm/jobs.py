"""The state of a user's submitted and detached jobs, and stopping them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from nodelaunch.errors import LAUNCH_FAILED, LaunchError, quoted
from nodelaunch.host.processes import Process, is_alive
from nodelaunch.host.sysfs import list_folder, read_text
from nodelaunch.node.kernel import send_signal
from nodelaunch.remote.records import Record, read_records
from nodelaunch.report.outcome import Cause
from nodelaunch.report.text import describe_cause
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


class Job(NamedTuple):
    """A job, or one task of an array, as it was when it was looked at."""

    id: str
    name: str
    state: State
    status: int | None  # its exit status, once it has ended
    detail: str  # Slurm's own state and reason, or why the state is unknown
    cause: str  # the report of its first cause, if it failed
    folder: str
    log: str


class Entry(NamedTuple):
    record: Record
    task: int | None

    @property
    def id(self) -> str:
        return self.record.id if self.task is None else f"{self.record.id}_{self.task}"

    @property
    def results(self) -> str:
        return self.record.folder + ("" if self.task is None else f"/task-{self.task}")


def entries_of(record: Record) -> list[Entry]:
    return [Entry(record, task) for task in record.tasks] or [Entry(record, None)]


def select(environ: Mapping[str, str], wanted: str | None = None) -> list[Entry]:
    """By id, else by name, else by a regular expression that matches the whole name."""
    entries = [entry for record in read_records(environ) for entry in entries_of(record)]
    if wanted is None:
        return entries
    if by_id := [entry for entry in entries if wanted in (entry.id, entry.record.id)]:
        return [entry for entry in by_id if entry.record == by_id[-1].record]
    if by_name := [entry for entry in entries if entry.record.name == wanted]:
        return by_name
    try:
        return [entry for entry in entries if re.fullmatch(wanted, entry.record.name)]
    except re.error as error:
        raise LaunchError(
            f"{quoted(wanted)} is no job's id or name, and no regex ({error})"
        ) from None


def look(entries: Sequence[Entry], environ: Mapping[str, str]) -> list[Job]:
    """One squeue serves them all."""
    rows: dict[tuple[str, str], tuple[str, str]] = {}
    trouble = ""
    if any(entry.record.kind == "slurm" for entry in entries):
        squeue = [
            "squeue",
            "--noheader",
            "--all",
            "--array",
            "--states=all",
            f"--user={os.getuid()}",
        ]
        text, trouble = _ask([*squeue, "--format=%i|%T|%r|%k"], environ)
        for id, state, reason, comment in (f for ln in text if len(f := ln.split("|", 3)) == 4):
            rows[id, comment.rpartition(" ")[2]] = state, reason
    keys = [(entry.id, mark_of(entry.record.folder)) for entry in entries]
    forgotten = [
        e.id for e, key in zip(entries, keys, strict=True) if key not in rows and _is_unexplained(e)
    ]
    accounts = _accounting(forgotten, environ) if forgotten and not trouble else {}
    return [
        _describe(entry, *_state(entry, rows.get(key), accounts.get(entry.id), trouble))
        for entry, key in zip(entries, keys, strict=True)
    ]


def watch(entries: Sequence[Entry], environ: Mapping[str, str]) -> Iterator[list[Job]]:
    """Their states, five times a second for ever. Slurm itself is asked ever more rarely."""
    pause, due, jobs, written = 0.5, 0.0, [], 0
    while True:
        now_written = sum(os.path.exists(f"{entry.results}/status") for entry in entries[:100])
        if now_written != written:
            written, pause, due = now_written, 0.5, 0.0
        if time.monotonic() >= due:
            jobs = look(entries, environ)
            due, pause = time.monotonic() + pause, min(pause * 1.3, 30)
        yield jobs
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
    ids = [entry.id for entry in live if entry.record.kind == "slurm"]
    if ids and (trouble := _ask(["scancel", "--quiet", *ids], environ)[1]):
        raise LaunchError(f"{trouble}; try again", LAUNCH_FAILED)
    if unknown:
        others = f"; {len(live)} others were stopped" if live else ""
        problem = f"cannot stop job {unknown[0].id}: {unknown[0].detail}{others}"
        raise LaunchError(problem, LAUNCH_FAILED)
    return list(live.values())


def _ask(command: list[str], environ: Mapping[str, str]) -> tuple[list[str], str]:
    """The lines of its answer, or what went wrong. squeue can fail and still exit with 0."""
    plain = {
        n: v for n, v in environ.items() if not n.startswith(("SQUEUE_", "SCANCEL_", "SACCT_"))
    }
    try:
        done = subprocess.run(
            command, env=plain, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"{command[0]} failed: {getattr(error, 'strerror', 'no answer')}"
    if done.returncode or "error" in done.stderr.lower():
        return [], f"{command[0]} failed: {done.stderr.strip().partition(chr(10))[0]}"
    return done.stdout.splitlines(), ""


def _is_unexplained(entry: Entry) -> bool:
    return entry.record.kind == "slurm" and not os.path.exists(f"{entry.results}/status")


def _accounting(ids: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The newest record of each, where the site keeps any."""
    sacct = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State"]
    lines, _ = _ask([*sacct, f"--jobs={','.join(ids[-2000:])}"], environ)
    return {id: state.partition(" ")[0] for id, _, state in (line.partition("|") for line in lines)}


def _state(
    entry: Entry, row: tuple[str, str] | None, accounted: str | None, trouble: str
) -> tuple[State | None, str]:
    """None for a job that has ended, in some way that its files will tell."""
    record = entry.record
    if record.kind == "run":
        if os.path.exists(f"{entry.results}/status"):
            return None, ""
        if record.host != os.uname().nodename:
            return "unknown", f"its driver is on {record.host}; ask there"
        alive = is_alive(Process(record.pid, record.started))
        return ("running", f"pid {record.pid}") if alive else (None, "")
    if trouble:
        return "unknown", trouble
    if not row and accounted not in ("PENDING", "RUNNING", "REQUEUED", "SUSPENDED"):
        return None, accounted or ""
    state, reason = row or (str(accounted), "")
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
            state, cause = "failed", _first_cause(entry.results)
            detail = detail or ("" if status else "it left no status")
            status = status or LAUNCH_FAILED
    log = f"{entry.record.folder}/output{'' if entry.task is None else f'-{entry.task}'}.log"
    return Job(entry.id, entry.record.name, state, status, detail, cause, entry.record.folder, log)


def _first_cause(results: str) -> str:
    for name in list_folder(results):  # see leave_result for their order
        if name.startswith("result-") and name.endswith(".json"):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                fields = json.loads(read_text(f"{results}/{name}"))["cause"]
                return describe_cause(Cause(**{key: fields[key] for key in Cause._fields}))
    return ""
