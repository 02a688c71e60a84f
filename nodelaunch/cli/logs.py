"""nodelaunch logs: a job's output, or that of some of its ranks."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.cli import jobs
from nodelaunch.cli.parsing import parse
from nodelaunch.errors import LaunchError
from nodelaunch.jobs.entries import all_entries
from nodelaunch.jobs.logs import Choice, Log, Printer, rank_logs
from nodelaunch.jobs.states import look
from nodelaunch.jobs.targets import Target, find_target, find_targets, of_entry
from nodelaunch.record.history import fold
from nodelaunch.record.reading import find_records
from nodelaunch.spec.commandflags import LogsFlags

HELP = """
usage: nodelaunch logs [FLAGS] [JOB]

Show the output of a job; by default, of the latest that you have submitted or detached.
JOB is an id, a name, a log folder, or a regular expression that matches whole names.
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(LogsFlags, argv, environ)
    targets = [target for word in flags.words for target in find_targets(word, environ)]
    if not (targets := targets or list(map(of_entry, all_entries(environ)))):
        raise LaunchError("you have no jobs; nodelaunch submit starts one")
    target, printer = targets[-1], Printer(flags.lines)
    entries = [
        t.entry
        for t in targets
        if t.entry and target.entry and t.entry.record == target.entry.record
    ]
    if flags.json:
        print(jobs.as_json(look(entries, environ)))
        return 0
    choice = Choice(flags.rank or (), flags.host or "", flags.attempt)
    if entries and choice == Choice():
        if flags.follow:
            jobs.follow(entries, environ, printer)
            return 0
        printer.show([Log("", (entry.log,)) for entry in entries])
        if not printer.has_printed and flags.lines != 0:
            state = target.state(environ)
            print(f"nodelaunch: job {target.id} is {state}, with no output", file=sys.stderr)
        return 0
    if entries[1:]:
        # Raises the error that the name stands for several jobs.
        target = find_target([entries[0].record.id], environ)
    if target.live and target.folder == target.live.folder:
        raise LaunchError(
            f"job {target.id} prints to its terminal alone; start jobs with --log_dir"
        )
    if not flags.follow:
        if not (logs := rank_logs(target.folder, choice)):
            raise LaunchError(
                f"no such rank has a log under {target.folder}; see nodelaunch report"
            )
        printer.show(logs)
        return 0
    logs_now = _refreshed(
        lambda: rank_logs(target.folder, choice) if os.path.isdir(target.folder) else []
    )
    if entries:
        jobs.follow(entries, environ, printer, logs_now)
    else:
        _follow_folder(target, printer, logs_now)
    printer.show(rank_logs(target.folder, choice))
    return 0


def _refreshed(find: Callable[[], list[Log]]) -> Callable[[], list[Log]]:
    """Finding the files of a large job is slow, so it gets a tenth of the time."""
    logs: list[Log] = []
    due = 0.0

    def current() -> list[Log]:
        nonlocal logs, due
        if (began := time.monotonic()) >= due:
            logs, due = find(), began + 10 * (time.monotonic() - began)
        return logs

    return current


def _follow_folder(target: Target, printer: Printer, logs: Callable[[], list[Log]]) -> None:
    while True:
        is_over = target.live and not target.live.is_running
        status = fold(find_records(target.folder).events()).status
        printer.show(logs())
        if is_over or (status is not None and not target.live):
            return
        time.sleep(0.5)
