"""How each agent of a submitted or detached job has ended, as files in that job's folder."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping

from nodelaunch.host.sysfs import list_folder, read_text
from nodelaunch.node.files import write_json
from nodelaunch.plan.variables import RESULT_FOLDER
from nodelaunch.report.outcome import Cause
from nodelaunch.report.runrecord import VERSION, cause_fields
from nodelaunch.report.secrets import redact_fields

# How well a result explains the job's end. File names sort by it, as slurm/script.py expects.
_AGREED, _FAILURE, _LOST_PEER, _SIGNAL, _SUCCESS = range(5)


def leave_result(environ: Mapping[str, str], cause: Cause | None, agreed: bool = False) -> None:
    """For the batch script and `status`. `agreed` says that the job's nodes have agreed on it."""
    if folder := environ.get(RESULT_FOLDER):
        when, status = (cause.time, cause.status) if cause else (time.time(), 0)
        worth = _AGREED if agreed else _worth(cause)
        name = f"result-{worth}-{when:.3f}-{status}-{os.uname().nodename}.json"
        fields = {"version": VERSION, "cause": cause_fields(cause)}
        with contextlib.suppress(OSError):
            write_json(f"{folder}/{name}", redact_fields(fields, environ))


def _worth(cause: Cause | None) -> int:
    if not cause:
        return _SUCCESS
    if cause.kind == "signal":
        return _SIGNAL
    return _LOST_PEER if cause.secondhand else _FAILURE


def first_cause(folder: str) -> Cause | None:
    for name in list_folder(folder):
        if name.startswith("result-") and name.endswith(".json"):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                fields = json.loads(read_text(f"{folder}/{name}"))["cause"]
                # Another version may have written more fields, or fewer.
                return Cause(**{key: fields[key] for key in Cause._fields if key in fields})
    return None
