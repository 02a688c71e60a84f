"""The Python API for jobs. Every function raises LaunchError for what the user can mend."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import get_args

from nodelaunch.errors import LaunchError
from nodelaunch.jobs.entries import all_entries, entries_of, matching, named
from nodelaunch.jobs.states import ENDED, Job, State, await_jobs, look, stop_jobs, to_wait_for
from nodelaunch.jobs.submitting import complete, submit_job
from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.spec.options import Value
from nodelaunch.wording import quoted

_OF_THE_COMMAND = ("wait", "script_only", "dry_run", "json")


def submit(script: str | os.PathLike[str], args: Sequence[object] = (), **flags: Value) -> Job:
    """Submit a script or a job file. `flags` are those of `nodelaunch submit`, as in nodes=2."""
    if flags.get("array"):
        raise LaunchError("an array is several jobs; call submit_array")
    return _submit(script, args, flags)[0]


def submit_array(
    script: str | os.PathLike[str],
    tasks: str | Iterable[int],
    args: Sequence[object] = (),
    **flags: Value,
) -> list[Job]:
    """Submit an array, as "0-9%2" or range(10). A task finds its number in SLURM_ARRAY_TASK_ID."""
    array = tasks if isinstance(tasks, str) else ",".join(map(str, tasks))
    return _submit(script, args, {**flags, "array": array})


def find(pattern: str | None = None) -> list[Job]:
    """Your jobs with this id, name, or regex of a whole name; or all of them. Oldest first."""
    entries = all_entries(os.environ)
    return look(entries if pattern is None else matching(str(pattern), entries), os.environ)


def wait(
    jobs: Job | str | Iterable[Job | str],
    states: State | Collection[State] = ENDED,
    timeout: float | None = None,
) -> list[Job]:
    """Wait until each job is in one of `states`, or has ended. Raises TimeoutError."""
    states = [states] if isinstance(states, str) else states
    if unknown := [state for state in states if state not in get_args(State)]:
        raise LaunchError(
            f"states: expected {', '.join(get_args(State))}, got {quoted(unknown[0])}"
        )
    found, late = await_jobs(to_wait_for(_words(jobs), os.environ), os.environ, states, timeout)
    if late:
        raise TimeoutError(f"job {late.id} is still {late.state}")
    return found


def stop(jobs: Job | str | Iterable[Job | str]) -> list[Job]:
    """Cancel them for good. Returns those that had not ended, without waiting for them."""
    return stop_jobs(named(_words(jobs), os.environ), os.environ)


def stop_all() -> list[Job]:
    """The same for all of your nodelaunch jobs, and no others."""
    return stop_jobs(all_entries(os.environ), os.environ)


def _submit(
    script: str | os.PathLike[str], args: Sequence[object], flags: Mapping[str, Value]
) -> list[Job]:
    if isinstance(args, str):
        raise LaunchError(f"args is a list of words, such as {args.split()}, and not one string")
    for name in flags.keys() & _OF_THE_COMMAND:
        raise LaunchError(f"submit has no flag {quoted(name)}; see nodelaunch submit --help")
    words = [os.fspath(script), *map(str, args)]
    # Here True is 1 for a flag that needs a value.
    needs_value = {name for name, option in SubmitSpec.declared().items() if not option.bare}
    values = {
        name: 1 if value is True and name in needs_value else value for name, value in flags.items()
    }
    spec = SubmitSpec.from_values(values, words)
    spec, roles = complete(spec, os.environ)
    if spec.dry_run:
        raise LaunchError(f"{spec.spelled('dry_run')} forbids submitting a job; remove it")
    record = submit_job(spec, roles, os.environ)
    return look(entries_of(record), os.environ)


def _words(jobs: Job | str | Iterable[Job | str]) -> list[str]:
    each = [jobs] if isinstance(jobs, Job | str | int) else jobs
    return [job.id if isinstance(job, Job) else str(job) for job in each]
