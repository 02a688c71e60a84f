"""The jobs, and tasks of arrays, that a user's words name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.jobs.records import Record, read_records
from nodelaunch.wording import quoted


class Entry(NamedTuple):
    record: Record
    task: int | None

    @property
    def id(self) -> str:
        return self.record.id if self.task is None else f"{self.record.id}_{self.task}"

    @property
    def results(self) -> str:
        return self.record.folder + ("" if self.task is None else f"/task-{self.task}")

    @property
    def log(self) -> str:
        return f"{self.record.folder}/output{'' if self.task is None else f'-{self.task}'}.log"


def entries_of(record: Record) -> list[Entry]:
    return [Entry(record, task) for task in record.tasks] or [Entry(record, None)]


def all_entries(environ: Mapping[str, str]) -> list[Entry]:
    """Oldest first."""
    return [entry for record in read_records(environ) for entry in entries_of(record)]


def named(words: Iterable[str], environ: Mapping[str, str]) -> list[Entry]:
    """Each word must name some job."""
    entries, found = all_entries(environ), []
    by_id = {entry.id: entry for entry in entries}  # for an array's thousands of tasks
    for word in words:
        if not (matches := [by_id[word]] if word in by_id else matching(word, entries)):
            raise LaunchError(f"you have no job {quoted(word)}; nodelaunch status lists them")
        found += matches
    return list(dict.fromkeys(found))


def matching(wanted: str, entries: Sequence[Entry]) -> list[Entry]:
    """By id, else by name, else by a regular expression that matches the whole name."""
    if by_id := [entry for entry in entries if wanted in (entry.id, entry.record.id)]:
        return [entry for entry in by_id if entry.record == by_id[-1].record]
    if by_name := [entry for entry in entries if entry.record.name == wanted]:
        return by_name
    try:
        return [entry for entry in entries if re.fullmatch(wanted, entry.record.name)]
    except (re.error, OverflowError, RecursionError) as error:
        raise LaunchError(
            f"{quoted(wanted)} is no job's id or name, and no regex ({error})"
        ) from None
