"""The run record: events.jsonl as things happen, and result.json at the end."""

from __future__ import annotations

import time
from collections.abc import Mapping

from nodelaunch.output.eventfile import EventFile
from nodelaunch.output.logwriter import LogWriter
from nodelaunch.plan.names import JOB_FOLDER
from nodelaunch.plan.ranks import Plan
from nodelaunch.protocol.cause import Cause
from nodelaunch.report.outcome import Outcome, RankEnd
from nodelaunch.report.runrecord import (
    RUN_RECORD,
    cause_fields,
    end_fields,
    plan_fields,
    result_fields,
)
from nodelaunch.report.secrets import redact_fields
from nodelaunch.system.files import write_json


class Journal:
    """Does nothing without a folder. A write that fails is a warning."""

    def __init__(self, folder: str | None, writer: LogWriter, environ: Mapping[str, str]) -> None:
        self._folder, self._writer, self._environ = folder, writer, environ
        self._events = EventFile(f"{folder}/{RUN_RECORD}", writer, environ)
        self._attempts: list[Outcome] = []

    def planned(self, plan: Plan) -> None:
        if self._folder:
            self.note("plan", **plan_fields(plan), job_folder=self._environ.get(JOB_FOLDER))

    def rank_ended(self, end: RankEnd) -> None:
        self.note("exit", **end_fields(end))

    def attempt_ended(self, outcome: Outcome) -> None:
        self.note("end", status=outcome.status, cause=cause_fields(outcome.cause))
        self._attempts += [outcome.without_output()] if self._folder else []

    def recovered(
        self, last: Outcome, plan: Plan, started: float, first_output: float, warm: int
    ) -> None:
        self.note(
            "recovery",
            attempt=plan.attempt.number,
            last_progress=last.timing.last_progress if last.last_progress else None,
            failed=last.failed,
            noticed=last.noticed,
            stopped=last.ended,
            started=started,
            first_output=first_output or None,
            warm_ranks=warm,
        )

    def note(self, event: str, **fields: object) -> None:
        if self._folder:
            self._events.append({"event": event, "time": time.time(), **fields})

    def finish(self, run_id: str, host: str, cause: Cause | None) -> None:
        if self._folder:
            path = f"{self._folder}/result.json"
            fields = redact_fields(
                result_fields(run_id, host, cause, self._attempts), self._environ
            )
            self._writer.run(path, lambda: write_json(path, fields))
