"""The job that a word names, whether submitted, detached, in the foreground or only a folder, and
how a request is put to it. record/requests.py is the job's side of that.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodelaunch.control.codec import Decoder
from nodelaunch.control.news import Answer, Status
from nodelaunch.errors import HANG, LAUNCH_FAILED, LaunchError
from nodelaunch.jobs.entries import Entry, Record, all_entries, matching
from nodelaunch.jobs.states import ENDED, look
from nodelaunch.record.requests import FIFO, FOLDER
from nodelaunch.system.files import list_folder, make_private, read_text, write_json
from nodelaunch.system.statefolder import LiveJob, find_jobs
from nodelaunch.wording import quoted

_TAKEN_WITHIN = 30.0
_CLOCK_SKEW = 30.0
_STATUS_WAIT = {"status": 4.0, "report": 4.0, "ranks": 12.0}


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


class _Question:
    def __init__(self, target: Target, action: str, argument: str = "") -> None:
        home = target.live.folder if target.live else target.folder
        self._path = f"{home}/{FOLDER}/{os.urandom(8).hex()}"
        make_private(os.path.dirname(self._path))
        expiry = time.time() + _TAKEN_WITHIN + _CLOCK_SKEW
        write_json(f"{self._path}.request", [action, argument, expiry])
        if target.live:
            with open(f"{home}/{FIFO}", "r+b", buffering=0) as fifo:
                fifo.write(b"?")

    def answer(self) -> Answer | None:
        folder, name = os.path.split(f"{self._path}.answer")
        # Over NFS, asking for a file that is not there yet would hide it for up to a minute.
        text = read_text(f"{folder}/{name}") if name in list_folder(folder) else ""
        return Decoder().decode(text.encode()) if text else None

    def withdraw(self) -> bool:
        """False if a launcher has taken it."""
        return self._remove("request")

    def close(self) -> None:
        for suffix in ("request", "taken", "answer"):
            self._remove(suffix)

    def _remove(self, suffix: str) -> bool:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._path}.{suffix}")
            return True
        return False


def ask_status(targets: Sequence[Target], action: str = "status") -> dict[Target, Status]:
    """Of running jobs, all at once. One that does not answer soon is left out."""
    questions, found = {}, {}
    for target in targets:
        with contextlib.suppress(OSError):
            questions[target] = _Question(target, action)
    deadline = time.monotonic() + _STATUS_WAIT[action]
    while questions:
        time.sleep(0.02)
        for target, question in list(questions.items()):
            if (answer := question.answer()) and answer.status:
                found[target] = answer.status
            if answer or time.monotonic() > deadline:
                questions.pop(target).close()
    return found


def request(
    target: Target, action: str, argument: str, environ: Mapping[str, str], timeout: float
) -> Answer:
    """Waits for the outcome."""
    if not (target.live or (target.entry and target.entry.record.kind != "folder")):
        fix = "ask as its owner, and for one in the foreground, on its launcher's host"
        raise LaunchError(f"no job of yours is running with {target.folder}; {fix}", 1)
    if (state := target.state(environ)) not in ("running", "unknown"):
        raise LaunchError(f"job {target.id} is {state}, and not running", 1)
    began, pause, looked = time.monotonic(), 2.0, 0.0
    with contextlib.closing(_Question(target, action, argument)) as question:
        while not (answer := question.answer()):
            waited = time.monotonic() - began
            if waited > min(timeout, _TAKEN_WITHIN) and question.withdraw():
                why = "it may be starting, be stopped, or have roles"
                raise LaunchError(
                    f"job {target.id} does not answer, and is unchanged; {why}", LAUNCH_FAILED
                )
            if waited > timeout:
                why = f"has the request, but no outcome after {timeout:g} s"
                raise LaunchError(f"job {target.id} {why}; see nodelaunch status", HANG)
            if waited > looked + pause:
                looked, pause = waited, min(pause * 1.3, 30)
                if target.state(environ) not in ("running", "unknown"):
                    return question.answer() or Answer("", "it has stopped running", False)
            time.sleep(0.02)
        return answer
