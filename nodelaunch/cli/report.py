"""nodelaunch report: what has happened to a job, and where its time went."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.errors import LaunchError
from nodelaunch.jobs.states import ENDED, look
from nodelaunch.jobs.targets import Target, ask_status, find_target
from nodelaunch.record import report as summary
from nodelaunch.record.history import History, fold
from nodelaunch.record.page import render_page
from nodelaunch.record.reading import RecordFiles, find_records
from nodelaunch.spec.commandflags import ReportFlags
from nodelaunch.wording import counted, quoted

HELP = """
usage: nodelaunch report JOB [--json] [--html FILE]

Show a job's attempts, its causes of failure, its dropped nodes, and where its time went.
JOB is an id, a name, a job's folder or a --log_dir. It may still be running.
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = parse(ReportFlags, argv, environ)
    history = _read(find_target(flags.words, environ), environ)
    if flags.html:
        try:
            with open(flags.html, "w", encoding="utf-8", errors="replace") as file:
                file.write(render_page(history))
        except OSError as error:
            raise LaunchError(
                f"--html: cannot write {quoted(flags.html, 300)} ({error.strerror})"
            ) from None
    if flags.json:
        print(json.dumps(summary.as_json(history)))
    else:
        print(f"the report is in {flags.html}" if flags.html else summary.as_text(history))
    return 0


def _read(target: Target, environ: Mapping[str, str]) -> History:
    job = look([target.entry], environ)[0] if target.entry else None
    state = job.state if job else target.state(environ)
    if state == "running":
        ask_status([target], "report")
    folder = target.folder
    records = find_records(folder) if os.path.isdir(folder) else RecordFiles()
    if not (job or records.job or records.nodes):
        raise LaunchError(f"there is no record of a job in {folder}; name a job's --log_dir")
    now = time.time() if state in ("running", "pending") else 0
    history = fold(records.events(), now, is_queued=state == "pending")
    if state == "cancelled" and not history.attempts and os.path.exists(f"{folder}/stopped"):
        history = fold(records.events(), os.path.getmtime(f"{folder}/stopped"), is_queued=True)
    history.id, history.name = target.id or history.id, target.name or history.name
    if state not in ("", "unknown"):
        history.state = state
    if job and target.entry:
        history.began = history.began or target.entry.record.submitted
        history.ended = history.ended or history.began
        history.status = job.status
        history.cause = (history.cause or dict(job.cause or {}) or None) if job.status else None
        if state in ENDED and not history.attempts:
            history.notes.append(
                "no attempt is on record: it ran none, has roles, or had an older nodelaunch"
            )
    if records.others and not target.live:
        history.notes.append(
            f"the folder also holds {counted(records.others, 'other job')}; name a folder in it"
        )
    return history
