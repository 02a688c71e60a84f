"""The Python API for jobs. Every function raises LaunchError for what the user can mend."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from nodelaunch.errors import LaunchError, quoted
from nodelaunch.plan.submitspec import SubmitSpec
from nodelaunch.slurm.jobs import (
    ENDED,
    Entry,
    Job,
    State,
    entries_of,
    look,
    select,
    stop_jobs,
    watch,
)
from nodelaunch.slurm.submitting import submit_job

Value = str | int | float | bool | Sequence[str] | Mapping[str, str] | None


def submit(script: str | os.PathLike[str], args: Sequence[str] = (), **flags: Value) -> Job:
    """Submit a script or a job file. `flags` are those of `nodelaunch submit`, as in nodes=2."""
    if flags.get("array"):
        raise LaunchError("an array is several jobs; call submit_array")
    return _submit(script, args, flags)[0]


def submit_array(
    script: str | os.PathLike[str], tasks: str, args: Sequence[str] = (), **flags: Value
) -> list[Job]:
    """Submit an array, such as "0-9%2". Each task finds its number in SLURM_ARRAY_TASK_ID."""
    return _submit(script, args, {**flags, "array": tasks})


def find(pattern: str | None = None) -> list[Job]:
    """Your jobs with this id, name, or regex of a whole name; or all of them. Oldest first."""
    return look(select(os.environ, pattern), os.environ)


def wait(
    jobs: Job | str | Iterable[Job | str],
    states: Collection[State] = ENDED,
    timeout: float | None = None,
) -> list[Job]:
    """Wait until each job is in one of `states`, or has ended. Raises TimeoutError."""
    began = time.monotonic()
    updates = watch(_entries(jobs), os.environ)
    while True:
        now = next(updates)
        waiting = [job for job in now if job.state not in (*states, *ENDED)]
        if not waiting:
            return now
        if timeout is not None and time.monotonic() - began >= timeout:
            raise TimeoutError(f"job {waiting[0].id} is still {waiting[0].state}")


def stop(jobs: Job | str | Iterable[Job | str]) -> list[Job]:
    """Cancel them for good. Returns those that had not ended, without waiting for them."""
    return stop_jobs(_entries(jobs), os.environ)


def stop_all() -> list[Job]:
    """The same for all of your nodelaunch jobs, and no others."""
    return stop_jobs(select(os.environ), os.environ)


def _submit(
    script: str | os.PathLike[str], args: Sequence[str], flags: Mapping[str, Value]
) -> list[Job]:
    given: dict[str, list[str]] = {}
    declared = SubmitSpec.declared()
    for name, value in flags.items():
        if name not in declared or name in ("wait", "script_only", "dry_run"):
            raise LaunchError(f"submit has no flag {quoted(name)}; see nodelaunch submit --help")
        if isinstance(value, Mapping):
            given[name] = [f"{key}={text}" for key, text in value.items()]
        elif isinstance(value, Sequence) and not isinstance(value, str):
            given[name] = list(value) if declared[name].repeats else [",".join(value)]
        elif value is True:
            given[name] = [declared[name].bare or "1"]
        elif value is not None and value is not False:
            given[name] = [str(value)]
    record = submit_job(SubmitSpec(given, [os.fspath(script), *args]), os.environ)
    return look(entries_of(record), os.environ)


def _entries(jobs: Job | str | Iterable[Job | str]) -> list[Entry]:
    known = {entry.id: entry for entry in select(os.environ)}
    found: list[Entry] = []
    for job in [jobs] if isinstance(jobs, Job | str) else jobs:
        wanted = job.id if isinstance(job, Job) else job
        if not (entries := [known[wanted]] if wanted in known else select(os.environ, wanted)):
            raise LaunchError(f"you have no job {quoted(wanted)}; nodelaunch status lists them")
        found += entries
    return list(dict.fromkeys(found))
