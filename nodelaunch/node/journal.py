"""The run record: events.jsonl as things happen, and result.json at the end."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence

from nodelaunch.node.files import write_json
from nodelaunch.node.output.console import Console
from nodelaunch.node.output.logfile import LogFile
from nodelaunch.plan.ranks import Plan
from nodelaunch.report.outcome import Cause, Outcome, RankEnd
from nodelaunch.report.runrecord import (
    VERSION,
    cause_fields,
    end_fields,
    plan_fields,
    result_fields,
)
from nodelaunch.report.secrets import redact_fields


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

    def recovered(
        self, last: Outcome, plan: Plan, started: float, first_output: float, warm: int
    ) -> None:
        self.note(
            "recovery",
            attempt=plan.attempt.number,
            last_progress=last.last_sign if last.last_progress else None,
            failed=last.failed,
            noticed=last.noticed,
            stopped=last.ended,
            started=started,
            first_output=first_output or None,
            warm_ranks=warm,
        )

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
