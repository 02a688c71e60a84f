"""The run record: events.jsonl as things happen, and result.json at the end."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence

from nodelaunch.node.console import Console
from nodelaunch.node.logfile import LogFile
from nodelaunch.node.state import write_json
from nodelaunch.plan.ranks import Plan
from nodelaunch.report.outcome import Cause, Outcome, RankEnd
from nodelaunch.report.records import VERSION, cause_fields, end_fields, plan_fields, result_fields
from nodelaunch.report.secrets import redact_fields

RESULT_FOLDER = "NODELAUNCH_RESULT_FOLDER"


class Journal:
    """Does nothing without a folder. A write that fails is a warning."""

    def __init__(self, folder: str | None, console: Console, environ: Mapping[str, str]) -> None:
        self._folder, self._console, self._environ = folder, console, environ
        self._events = LogFile(f"{folder}/events.jsonl", console.cannot_write) if folder else None
        self._torn = False

    def planned(self, plan: Plan) -> None:
        if self._events:
            self.note("plan", **plan_fields(plan))

    def rank_ended(self, end: RankEnd) -> None:
        self.note("exit", **end_fields(end))

    def attempt_ended(self, outcome: Outcome) -> None:
        self.note("end", status=outcome.status, cause=cause_fields(outcome.cause))

    def note(self, event: str, **fields: object) -> None:
        if self._events:
            record = {"version": VERSION, "event": event, "time": time.time(), **fields}
            line = b"\n" * self._torn + json.dumps(redact_fields(record, self._environ)).encode()
            # A line that a full disk cut short must not spoil the next one.
            self._torn = bool(self._events.write(line + b"\n"))

    def finish(
        self, run_id: str, host: str, status: int, cause: Cause | None, attempts: Sequence[Outcome]
    ) -> None:
        if self._folder:
            path = f"{self._folder}/result.json"
            fields = result_fields(run_id, host, status, cause, attempts)
            try:
                write_json(path, redact_fields(fields, self._environ))
            except OSError as error:
                self._console.cannot_write(path, error)


def leave_result(environ: Mapping[str, str], cause: Cause | None, agreed: bool = False) -> None:
    """For the batch script and `status`, in the folder of a submitted or detached job.

    The names sort by how well they explain the job's end: what its nodes have agreed on, then
    failures in order of time, then errors about a lost peer, signals, and success.
    """
    if folder := environ.get(RESULT_FOLDER):
        worth = 4 if not cause else 3 if cause.kind == "signal" else 2 if cause.secondhand else 1
        when, status = (cause.time, cause.status) if cause else (time.time(), 0)
        name = f"result-{0 if agreed else worth}-{when:.3f}-{status}-{os.uname().nodename}.json"
        fields = {"version": VERSION, "cause": cause_fields(cause)}
        with contextlib.suppress(OSError):
            write_json(f"{folder}/{name}", redact_fields(fields, environ))
