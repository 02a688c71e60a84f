"""nodelaunch clean: remove what a destroyed job has left."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import CleanFlags
from nodelaunch.system.files import remove_folder
from nodelaunch.system.processes import Process, all_processes
from nodelaunch.system.runtime import describe_survivors
from nodelaunch.system.statefolder import LiveJob, find_jobs
from nodelaunch.system.tree import KILL_WAIT, send_signal, tag_of
from nodelaunch.wording import counted, quoted

HELP = """
usage: nodelaunch clean [--dry_run]

List and kill what your jobs on this host have left, when both of a launcher's processes were
killed at once. Running jobs are never touched.
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(CleanFlags, argv, environ)
    if flags.words:
        raise LaunchError(f"clean takes no arguments, got {quoted(flags.words[0])}")
    destroyed = [job for job in find_jobs(environ) if not job.is_running]
    if not destroyed:
        print("nothing to clean")
    survivors = []
    for job in destroyed:
        left = _left_by(job)
        print(f"{job.script} (pid {job.launchers[0].pid}) left {counted(len(left), 'process')}")
        for process in left:
            print(f"  {'found' if flags.dry_run else 'killing'} {process.name} (pid {process.pid})")
        if not flags.dry_run:
            survivors += _remove(job)
    if survivors:
        raise LaunchError(describe_survivors(survivors), 1)
    return 0


def _left_by(job: LiveJob) -> list[Process]:
    others = (p for p in all_processes() if p.pid not in (1, os.getpid()) and p.state != "Z")
    return [process for process in others if job.tag and tag_of(process.pid) == job.tag]


def _remove(job: LiveJob) -> list[Process]:
    deadline = time.monotonic() + KILL_WAIT
    while left := _left_by(job):
        if time.monotonic() > deadline:
            return left
        for process in left:
            send_signal(process, signal.SIGKILL)
        time.sleep(0.01)  # they are not our children, so nothing tells us of their end
    remove_folder(job.folder)
    return []
