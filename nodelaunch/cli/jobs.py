"""nodelaunch wait and stop: submitted and detached jobs."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

from nodelaunch.cli.parsing import parse
from nodelaunch.errors import HANG, LAUNCH_FAILED, LaunchError
from nodelaunch.jobs.entries import Entry, all_entries, named
from nodelaunch.jobs.logs import Log, Printer
from nodelaunch.jobs.states import Job, await_jobs, stop_jobs, to_wait_for
from nodelaunch.spec.commandflags import JobFlags, StopFlags, WaitFlags
from nodelaunch.wording import quoted, table

HELP = """
usage: nodelaunch wait JOB...          wait for their end, and exit with their status
       nodelaunch stop JOB... | --all  cancel them for good

JOB is an id, a name, or a regular expression that matches whole names.
"""


def wait(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(WaitFlags, argv, environ)
    jobs, late = await_jobs(to_wait_for(_words(flags), environ), environ, timeout=flags.timeout)
    _show(jobs, flags, causes=True)
    return HANG if late else _status_of(jobs)


def stop(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(StopFlags, argv, environ)
    if flags.all and flags.words:
        raise LaunchError(f"--all stops every job, and not just {quoted(flags.words[0])}; drop one")
    entries = all_entries(environ) if flags.all else named(_words(flags), environ)
    stopped = stop_jobs(entries, environ)
    if flags.json:
        _show(stopped, flags, causes=False)
    else:
        print("\n".join(f"stopping {job.id} ({job.name})" for job in stopped) or "nothing to stop")
    return 0


def follow(
    entries: Sequence[Entry],
    environ: Mapping[str, str],
    printer: Printer | None = None,
    logs: Callable[[], Sequence[Log]] | None = None,
) -> int:
    """By default, all of their output."""
    own, show = [Log("", (entry.log,)) for entry in entries], (printer or Printer(None)).show
    jobs, _ = await_jobs(entries, environ, meanwhile=lambda _: show(logs() if logs else own))
    for job in jobs:
        if job.status:  # the log may end with a victim's words, or with srun's
            print(
                f"nodelaunch: job {job.id} {job.state}: {job.report or job.detail}", file=sys.stderr
            )
    return _status_of(jobs)


def as_json(jobs: Sequence[Job]) -> str:
    return json.dumps({"jobs": [asdict(job) for job in jobs]}, indent=2)


def describe_failure(job: Job) -> str:
    return f"\njob {job.id}: {job.report or job.detail}\nits output is in {job.log or job.folder}"


def _status_of(jobs: Sequence[Job]) -> int:
    statuses = (LAUNCH_FAILED if job.status is None else job.status for job in jobs)
    return next(filter(None, statuses), 0)


def _words(flags: JobFlags) -> Sequence[str]:
    if not flags.words:
        raise LaunchError(
            "name a job, by its id, its name or a regex; nodelaunch status lists them"
        )
    return flags.words


def _show(jobs: Sequence[Job], flags: JobFlags, causes: bool) -> None:
    if flags.json:
        print(as_json(jobs))
        return
    rows: list[Sequence[object]] = [("id", "name", "state", "status", "detail")]
    for job in jobs:
        detail = job.report.partition("\n")[0] if job.report and not causes else job.detail
        rows.append((job.id, job.name, job.state, "" if job.status is None else job.status, detail))
    print(table(rows) if jobs else "you have no submitted or detached jobs")
    for job in jobs:
        if job.state == "failed" and causes:
            print(describe_failure(job))
