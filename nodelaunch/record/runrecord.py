"""The run record: events.jsonl as things happen, and result.json at the end."""

from __future__ import annotations

import time
from collections.abc import Mapping

from nodelaunch.control.causes import Cause
from nodelaunch.control.commands import Alert
from nodelaunch.control.snapshotmessages import Resume
from nodelaunch.record.formats import (
    RUN_RECORD,
    EventFile,
    cause_fields,
    end_fields,
    plan_fields,
    result_fields,
)
from nodelaunch.spec.plan import Plan
from nodelaunch.spec.secrets import redact_fields
from nodelaunch.spec.variables import JOB_FOLDER
from nodelaunch.system.files import write_json
from nodelaunch.system.logs import LogWriter
from nodelaunch.system.rank import Outcome, RankEnd


class RunRecord:
    """Does nothing without a folder. A write that fails is a warning."""

    def __init__(self, folder: str | None, writer: LogWriter, environ: Mapping[str, str]) -> None:
        self._folder, self._writer, self._environ = folder, writer, environ
        self._events = EventFile(f"{folder}/{RUN_RECORD}", writer, environ)
        self._attempts: list[Outcome] = []
        self._stopped: Outcome | None = None  # The latest, until its cause is known.

    def planned(self, plan: Plan) -> None:
        if self._folder:
            self.note("plan", **plan_fields(plan), job_folder=self._environ.get(JOB_FOLDER))

    def rank_ended(self, end: RankEnd) -> None:
        self.note("exit", **end_fields(end))

    def stopped(self, outcome: Outcome) -> None:
        self._stopped = outcome

    def end_attempt(self, cause: Cause | None) -> None:
        """With the cause that the coordinator has chosen, which may have been on another node."""
        if self._stopped and self._folder:
            outcome = self._stopped._replace(cause=cause)
            self.note("end", status=outcome.status, cause=cause_fields(cause))
            self._attempts.append(outcome.without_output())
        self._stopped = None

    def alerted(self, attempt: int, alert: Alert) -> None:
        fields = {"rank": alert.rank, "host": alert.host, "summary": alert.text}
        if alert.from_step is not None:
            fields |= {"from_step": alert.from_step, "to_step": alert.to_step}
        self.note(alert.event, attempt=attempt, **fields)

    def resumed(self, attempt: int, resume: Resume) -> None:
        copy = resume.snapshot.copy
        if copy or resume.lost:
            fields = {"source": resume.whence, "steps_lost": resume.lost}
            self.note("resume", attempt=attempt, step=copy.step if copy else None, **fields)

    def recovered(
        self, last: Outcome, plan: Plan, started: float, first_output: float, warm: int
    ) -> None:
        self.note(
            "recovery",
            attempt=plan.attempt.number,
            last_progress=min(last.last_progress, last.failed) or None,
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
