"""What an agent writes about itself: events.jsonl as things happen, and at the end its result, for
the batch script, `status`, launch() or Kubernetes.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from nodelaunch.control.causes import (
    Cause,
    Claim,
    Precedence,
    best_claim,
    claim_about_job,
    describe_cause,
    status_for,
)
from nodelaunch.control.commands import Alert
from nodelaunch.control.snapshotmessages import Resume
from nodelaunch.record.formats import (
    RUN_RECORD,
    VERSION,
    EventFile,
    cause_fields,
    end_fields,
    plan_fields,
    read_cause,
    result_fields,
)
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.plan import Plan
from nodelaunch.spec.secrets import redact, redact_fields
from nodelaunch.spec.tasks import is_inside_rank
from nodelaunch.spec.variables import JOB_FOLDER, RESULT_FOLDER
from nodelaunch.system.files import list_folder, read_text, write_json
from nodelaunch.system.logs import LogWriter
from nodelaunch.system.rank import Outcome, RankEnd

_OF_THE_KUBELET = "/dev/termination-log"
_MOST_BYTES = 4096  # the kubelet keeps no more
_GAP = b"\n    ...\n"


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


def result_folder_in(environ: Mapping[str, str]) -> str:
    return "" if is_inside_rank(environ) else environ.get(RESULT_FOLDER, "")


def leave_result(
    writer: LogWriter,
    folder: str,
    environ: Mapping[str, str],
    cause: Cause | None,
    is_decided: bool = True,
) -> None:
    """`is_decided` says that the coordinator has decided it."""
    if folder:
        writer.run(folder, lambda: write_result(folder, environ, cause, is_decided))


def leave_termination_message(
    writer: LogWriter, spec: Spec, environ: Mapping[str, str], cause: Cause | None
) -> None:
    if cause and (path := find_termination_log(spec.termination_log, environ)):
        writer.run(path, partial(write_termination_log, path, describe_cause(cause), environ))


def write_result(
    folder: str, environ: Mapping[str, str], cause: Cause | None, is_decided: bool = True
) -> None:
    precedence = claim_about_job(cause, is_decided).precedence.value
    when, host = cause.time if cause else time.time(), os.uname().nodename
    path = f"{folder}/result-{precedence}-{when:.3f}-{status_for(cause)}-{host}.json"
    write_json(path, redact_fields({"version": VERSION, "cause": cause_fields(cause)}, environ))


def first_cause(folder: str) -> Cause | None:
    """Of a job that is known to have failed."""
    claims = [claim for claim in _read_claims(folder, _result_names(folder)) if claim.cause]
    return best_claim(claims).cause if claims else None


def write_verdict(folder: str) -> None:
    """The job's exit status, for a batch script. Several agents may write it at once, so each
    writes it again if more results have appeared meanwhile. The last to write has then seen all.
    """
    claims: list[Claim] = []
    seen: set[str] = set()
    while new := _result_names(folder) - seen:
        seen |= new
        if claims := [*claims, *_read_claims(folder, new)]:
            write_json(f"{folder}/verdict", status_for(best_claim(claims).cause))


def _result_names(folder: str) -> set[str]:
    return {n for n in list_folder(folder) if n.startswith("result-") and n.endswith(".json")}


def _read_claims(folder: str, names: Iterable[str]) -> Iterator[Claim]:
    for name in sorted(names):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            cause = read_cause(json.loads(read_text(f"{folder}/{name}"))["cause"])
            is_decided = not cause or name.startswith(f"result-{Precedence.DECIDED_FAILURE.value}-")
            yield claim_about_job(cause, is_decided)


def find_termination_log(named: str | None, environ: Mapping[str, str]) -> str:
    """Empty if there is none. A launch inside a rank is not the reason for the pod's end."""
    if named:
        return named
    return (
        _OF_THE_KUBELET if os.path.isfile(_OF_THE_KUBELET) and not is_inside_rank(environ) else ""
    )


def write_termination_log(path: str, text: str, environ: Mapping[str, str]) -> None:
    message = f"{redact(text, environ)}\n".encode(errors="replace")
    if len(message) > _MOST_BYTES:  # the summary comes first, and the error itself last
        head = message.partition(b"\n")[0][: _MOST_BYTES // 4]
        tail = message[len(head) + len(_GAP) - _MOST_BYTES :]
        message = (head + _GAP + tail).decode(errors="ignore").encode()
    # Written in place, as the file is a mount.
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(message)
