"""The fields of job.jsonl, events.jsonl and result.json. docs/api.md describes them.

Fields may be added. Changing or removing one needs a new VERSION.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nodelaunch.control.causes import Cause
from nodelaunch.control.news import JobEvent
from nodelaunch.spec.plan import Plan, RankPlan
from nodelaunch.spec.secrets import redact_arguments, redact_fields
from nodelaunch.system.logs import LogFile, LogWriter
from nodelaunch.system.rank import Outcome, RankEnd
from nodelaunch.wording import signal_name, status_of

VERSION = 1
JOB_RECORD, RUN_RECORD = "job.jsonl", "events.jsonl"
RANK_LOGS = "logs"  # in a job folder
SETBACKS = ("state_lost", "rollback")
SNAPSHOT_WARNINGS: tuple[str, ...] = (
    *SETBACKS,
    "saves_skipped",
    "write_failed",
    "slow_write",
    "folder_not_shared",
)
SNAPSHOT_WARNINGS += ("replicas_failed",)

Fields = dict[str, object]


def rank_fields(rank: RankPlan) -> Fields:
    return {
        "rank": rank.rank,
        "local_rank": rank.local_rank,
        "host": rank.host,
        "argv": rank.argv,
        "env": rank.env,
        "cpus": rank.binding.cpus if rank.binding else None,
    }


def plan_fields(plan: Plan) -> Fields:
    return {
        "attempt": plan.attempt.number,
        "world_size": plan.world.size,
        "nodes": plan.world.nodes,
        "node_rank": plan.world.node_rank,
        "ranks": [rank_fields(rank) | {"argv": redact_arguments(rank.argv)} for rank in plan.ranks],
    }


def end_fields(end: RankEnd) -> Fields:
    return {
        "rank": end.rank,
        "local_rank": end.local_rank,
        "pid": end.pid,
        "time": end.time,
        "status": None if end.code is None else status_of(end.code),
        "signal": signal_name(-end.code) if end.code and end.code < 0 else None,
        "signals_sent": [signal_name(signum) for signum in end.sent],
        "peak_memory_bytes": end.peak_memory,
        "cpu_seconds": end.cpu_seconds,
    }


def cause_fields(cause: Cause | None) -> Fields | None:
    return cause._asdict() if cause else None


def read_cause(fields: Mapping[str, Any] | None) -> Cause | None:
    """Another release may have written more fields, or fewer."""
    if not fields:
        return None
    return Cause(**{name: fields[name] for name in Cause._fields if name in fields})


def job_event_fields(event: JobEvent) -> Fields:
    fields = {name: value for name, value in event._asdict().items() if value is not None}
    if event.event.endswith("end"):
        fields["cause"] = cause_fields(event.cause)
    return fields | ({"work": event.work._asdict()} if event.work else {})


def result_fields(
    run_id: str, host: str, cause: Cause | None, attempts: Sequence[Outcome]
) -> Fields:
    return {
        "version": VERSION,
        "run_id": run_id,
        "host": host,
        "status": cause.status if cause else 0,
        "cause": cause_fields(cause),
        "attempts": [
            {
                "attempt": outcome.attempt,
                "started": outcome.started,
                "ended": outcome.ended,
                "status": outcome.status,
                "cause": cause_fields(outcome.cause),
                "ranks": [end_fields(end) for end in outcome.ranks],
                "survivors": [process.pid for process in outcome.survivors],
            }
            for outcome in attempts
        ],
    }


class EventFile:
    """A write that fails is a warning."""

    def __init__(self, path: str, writer: LogWriter, environ: Mapping[str, str]) -> None:
        self._file, self._writer, self._environ = LogFile(path), writer, environ
        self._torn = False

    def append(self, fields: Fields) -> None:
        line = json.dumps(redact_fields({"version": VERSION, **fields}, self._environ)) + "\n"
        self._writer.run(self._file.path, lambda: self._write(line.encode()))

    def _write(self, line: bytes) -> None:
        # A line that a full disk cut short must not spoil the next one.
        _, error = self._file.write(b"\n" + line if self._torn else line)
        self._file.close()  # Over NFS, other hosts see the lines only after a close.
        self._torn = bool(error)
        if error:
            raise error
