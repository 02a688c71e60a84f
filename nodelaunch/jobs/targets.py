"""The job that a word names, of whatever kind: submitted, detached, in the foreground, or only
a log folder.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.jobs.entries import Entry, Record, all_entries, matching
from nodelaunch.jobs.states import ENDED, look
from nodelaunch.system.statefolder import LiveJob, find_jobs
from nodelaunch.wording import quoted


class Target(NamedTuple):
    id: str
    name: str
    folder: str  # with its records
    entry: Entry | None = None  # if it was submitted or detached
    live: LiveJob | None = None  # if it runs in the foreground on this host

    def state(self, environ: Mapping[str, str]) -> str:
        """Empty for a mere folder."""
        if self.entry:
            return look([self.entry], environ)[0].state
        return "running" if self.live and self.live.is_running else ""


def of_entry(entry: Entry) -> Target:
    return Target(entry.id, entry.record.name, entry.results, entry)


def in_the_foreground(environ: Mapping[str, str]) -> list[Target]:
    jobs = (job for job in find_jobs(environ) if job.record and job.is_running)
    return [Target(job.id, os.path.basename(job.script), job.record, live=job) for job in jobs]


def find_targets(word: str, environ: Mapping[str, str]) -> list[Target]:
    """By id or pid, else by name, else by folder, else by a regex. Oldest first."""
    entries, live = all_entries(environ), in_the_foreground(environ)
    targets = [*map(of_entry, entries), *live]
    found = [t for t in live if t.live and word in (t.id, str(t.live.launchers[0].pid))]
    if not found and any(word in (entry.id, entry.record.id) for entry in entries):
        found = list(map(of_entry, matching(word, entries)))
    found = found or [target for target in targets if target.name == word]
    if not found and os.path.isdir(word):
        folder = os.path.realpath(word)
        found = [t for t in targets if _is_in(t, folder)] or [_of_folder(folder)]
    if not (found := found or list(map(of_entry, matching(word, entries)))):
        fix = "nodelaunch status lists them; for a past foreground job, name its --log_dir"
        raise LaunchError(f"you have no job {quoted(word)}; {fix}")
    return found


def find_target(words: Sequence[str], environ: Mapping[str, str], must_run: bool = False) -> Target:
    """The latest of those that match. Where it `must_run`, the only one that does."""
    if len(words) != 1:
        raise LaunchError(
            "name one job, by its id, name or log folder; nodelaunch status lists them"
        )
    found = find_targets(words[0], environ)
    if must_run:
        ended = look([t.entry for t in found if t.entry], environ)
        over = {job.folder + job.id for job in ended if job.state in ENDED}
        running = [t for t in found if not (t.entry and t.entry.record.folder + t.id in over)]
        rivals = found = running or found[-1:]
    else:
        latest = found[-1].entry
        rivals = [t for t in found if latest and t.entry and t.entry.record == latest.record]
    if rivals[1:]:
        ids = ", ".join(target.id for target in rivals[:8])
        raise LaunchError(f"{quoted(words[0])} is several jobs; name one of {ids}")
    return found[-1]


def _of_folder(folder: str) -> Target:
    """A job's folder may be a teammate's, of which we have no record."""
    if not os.path.exists(f"{folder}/output.log"):
        return Target("", "", folder)
    return of_entry(Entry(Record("folder", os.path.basename(folder), "", folder, 0), None))


def _is_in(target: Target, folder: str) -> bool:
    own = os.path.realpath(target.folder)
    return own == folder or (
        os.path.dirname(own) == folder and not (target.entry and target.entry.task is None)
    )
