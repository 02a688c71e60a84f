"""How an agent has ended, as files: for the batch script, `status`, launch() or Kubernetes."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping
from functools import partial

from nodelaunch.config.spec import Spec
from nodelaunch.host.files import list_folder, read_text
from nodelaunch.output.logwriter import LogWriter
from nodelaunch.plan.names import RESULT_FOLDER
from nodelaunch.plan.task import is_inside_rank
from nodelaunch.protocol.cause import Cause
from nodelaunch.report.runrecord import VERSION, cause_fields
from nodelaunch.report.secrets import redact_fields
from nodelaunch.report.text import describe_cause
from nodelaunch.system.files import write_json

# How well a result tells the job's end. File names sort by it, as slurm/script.py expects.
_AGREED_FAILURE, _AGREED_SUCCESS, _OWN_FAILURE, _SIGNAL = range(4)


def result_folder_in(environ: Mapping[str, str]) -> str:
    return "" if is_inside_rank(environ) else environ.get(RESULT_FOLDER, "")


def leave_result(
    writer: LogWriter,
    folder: str,
    environ: Mapping[str, str],
    cause: Cause | None,
    is_agreed: bool = True,
) -> None:
    """`is_agreed` says that the coordinator has decided it."""
    if folder:
        writer.run(folder, lambda: write_result(folder, environ, cause, is_agreed))


def leave_termination_message(
    writer: LogWriter, spec: Spec, environ: Mapping[str, str], cause: Cause | None
) -> None:
    if cause:
        from nodelaunch.output.termination import find_termination_log, write_termination_log

        if path := find_termination_log(spec.termination_log, environ):
            writer.run(path, partial(write_termination_log, path, describe_cause(cause), environ))


def write_result(
    folder: str, environ: Mapping[str, str], cause: Cause | None, is_agreed: bool = True
) -> None:
    if not cause:
        when, status, worth = time.time(), 0, _AGREED_SUCCESS
    else:
        when, status, worth = (
            cause.time,
            cause.status,
            _AGREED_FAILURE if is_agreed else _OWN_FAILURE,
        )
        worth = _SIGNAL if cause.kind == "signal" else worth
    path = f"{folder}/result-{worth}-{when:.3f}-{status}-{os.uname().nodename}.json"
    fields = redact_fields({"version": VERSION, "cause": cause_fields(cause)}, environ)
    write_json(path, fields)


def first_cause(folder: str) -> Cause | None:
    for name in list_folder(folder):
        if name.startswith("result-") and name.endswith(".json"):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                fields = json.loads(read_text(f"{folder}/{name}"))["cause"]
                # Another version may have written more fields, or fewer.
                return Cause(**{key: fields[key] for key in Cause._fields if key in fields})
    return None
