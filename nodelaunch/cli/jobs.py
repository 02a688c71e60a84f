"""nodelaunch status, wait, logs and stop: submitted and detached jobs."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from nodelaunch.cli.parsing import parse
from nodelaunch.config.options import Group, Options
from nodelaunch.config.values import seconds
from nodelaunch.errors import HANG, LAUNCH_FAILED, LaunchError
from nodelaunch.jobs.entries import Entry, all_entries, named
from nodelaunch.jobs.states import Job, await_jobs, look, stop_jobs, to_wait_for
from nodelaunch.wording import quoted, table

HELP = """
usage: nodelaunch status [JOB...]      show your jobs, and why one failed
       nodelaunch wait JOB...          wait for their end, and exit with their status
       nodelaunch logs [-f] [JOB]      show the output of one; by default, of the latest
       nodelaunch stop JOB... | --all  cancel them for good

JOB is an id, a name, or a regular expression that matches whole names.
"""
_flags = Group("Flags")


class Flags(Options):
    interleaved = True
    json = _flags.switch("Print the jobs as JSON.")


class WaitFlags(Flags):
    timeout = _flags.value("SECONDS", seconds, None, "Give up after so long, with status 124.")


class LogsFlags(Flags):
    follow = _flags.switch("Go on until the job ends.", aliases=["-f"])


class StopFlags(Flags):
    all = _flags.switch("All of your nodelaunch jobs.")


def status(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(Flags, argv, environ)
    jobs = look(_named_or_all(flags, environ), environ)
    jobs = [job for job in jobs if flags.words or job.state != "gone"]
    _show(jobs, flags, causes=bool(flags.words))
    return 0


def wait(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(WaitFlags, argv, environ)
    jobs, late = await_jobs(to_wait_for(_words(flags), environ), environ, timeout=flags.timeout)
    _show(jobs, flags, causes=True)
    return HANG if late else _status_of(jobs)


def logs(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(LogsFlags, argv, environ)
    entries = _named_or_all(flags, environ)
    if not entries:
        raise LaunchError("you have no jobs; nodelaunch submit starts one")
    latest = [entry for entry in entries if entry.record == entries[-1].record]
    if flags.follow and not flags.json:
        follow(latest, environ)
        return 0
    jobs = look(latest, environ)
    if flags.json:
        _show(jobs, flags, causes=False)
    elif not _copy_logs(jobs, {}):
        print(f"nodelaunch: job {jobs[0].id} is {jobs[0].state}, with no output", file=sys.stderr)
    return 0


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


def follow(entries: Sequence[Entry], environ: Mapping[str, str]) -> int:
    offsets: dict[str, int] = {}
    jobs, _ = await_jobs(entries, environ, meanwhile=lambda jobs: _copy_logs(jobs, offsets))
    for job in jobs:
        if job.status:  # the log may end with a victim's words, or with srun's
            print(
                f"nodelaunch: job {job.id} {job.state}: {job.report or job.detail}", file=sys.stderr
            )
    return _status_of(jobs)


def as_json(jobs: Sequence[Job]) -> str:
    return json.dumps({"jobs": [asdict(job) for job in jobs]}, indent=2)


def _status_of(jobs: Sequence[Job]) -> int:
    statuses = (LAUNCH_FAILED if job.status is None else job.status for job in jobs)
    return next(filter(None, statuses), 0)


def _copy_logs(jobs: Sequence[Job], offsets: dict[str, int]) -> bool:
    for job in jobs:
        with contextlib.suppress(FileNotFoundError), open(job.log, "rb") as log:
            log.seek(offsets.get(job.log, 0))
            while block := log.read(1 << 20):
                sys.stdout.buffer.write(block)
                offsets[job.log] = log.tell()
    sys.stdout.buffer.flush()
    return bool(offsets)


def _named_or_all(flags: Flags, environ: Mapping[str, str]) -> list[Entry]:
    return named(flags.words, environ) if flags.words else all_entries(environ)


def _words(flags: Flags) -> Sequence[str]:
    if not flags.words:
        raise LaunchError(
            "name a job, by its id, its name or a regex; nodelaunch status lists them"
        )
    return flags.words


def _show(jobs: Sequence[Job], flags: Flags, causes: bool) -> None:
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
            print(f"\njob {job.id}: {job.report or job.detail}\nits output is in {job.log}")
