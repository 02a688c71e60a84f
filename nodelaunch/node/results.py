"""How each agent of a submitted or detached job has ended, as files in that job's folder."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping

from nodelaunch.host.sysfs import list_folder, read_text
from nodelaunch.node.files import write_json
from nodelaunch.report.outcome import Cause
from nodelaunch.report.runrecord import VERSION, cause_fields
from nodelaunch.report.secrets import redact_fields

RESULT_FOLDER = "NODELAUNCH_RESULT_FOLDER"


def leave_result(environ: Mapping[str, str], cause: Cause | None, agreed: bool = False) -> None:
    """For the batch script and `status`.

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


def first_cause(folder: str) -> Cause | None:
    for name in list_folder(folder):
        if name.startswith("result-") and name.endswith(".json"):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                fields = json.loads(read_text(f"{folder}/{name}"))["cause"]
                # Another version may have written more fields, or fewer.
                return Cause(**{key: fields[key] for key in Cause._fields if key in fields})
    return None
