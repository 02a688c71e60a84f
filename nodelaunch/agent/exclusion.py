"""Tells a submitted job's batch script which nodes a requeue must leave out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from nodelaunch.output.logwriter import LogWriter
from nodelaunch.plan.names import RESULT_FOLDER
from nodelaunch.system.files import write_json


def mark_this_node(
    writer: LogWriter, environ: Mapping[str, str], why: str, wants_requeue: bool = False
) -> None:
    """An empty `why` takes the mark away. Each agent writes its own, as only it knows the name
    that Slurm has for its node.
    """
    folder = environ[RESULT_FOLDER]
    path = f"{folder}/excluded/{environ.get('SLURMD_NODENAME') or os.uname().nodename}"

    def write() -> None:
        if not why:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_json(path, why)
        if wants_requeue:
            write_json(f"{folder}/sick", why)

    writer.run(path, write)
