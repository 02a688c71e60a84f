"""Reads what a rank has imported. worker/recorder.py writes the log, and says what a step holds."""

from __future__ import annotations

import contextlib
import io
import marshal
from collections.abc import Iterable
from typing import Any

Step = dict[str, Any]


class ImportLog:
    def __init__(self, path: str) -> None:
        self.steps: list[Step] = []
        self.is_quiet = False  # the rank has imported nothing since the last look
        self._path, self._offset = path, 0

    def read(self) -> None:
        """Take in what is new."""
        data = b""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
        stream, whole = io.BytesIO(data), 0
        with contextlib.suppress(EOFError, ValueError, TypeError):  # the last may be half written
            while whole < len(data):
                self._take(marshal.load(stream))
                whole = stream.tell()
        self._offset += whole
        self.is_quiet = bool(self._offset and not data)

    def _take(self, record: dict[str, Any]) -> None:
        if "steps" in record:
            self.steps = record["steps"]
        elif "step" in record:
            self.steps.append(record["step"])
        elif "part" in record and self.steps:
            self.steps[-1]["parts"].append(record["part"])
            self.steps[-1]["memory"] = max(record["memory"], 0)


def usable_steps(steps: Iterable[Step]) -> tuple[list[Step], str]:
    """The steps that a standby can take, and why it stops short of the next."""
    usable: dict[object, Step] = {}
    for step in steps:
        if step["obstacle"]:
            return list(usable.values()), f"{step['module']}: {step['obstacle']}"
        usable.setdefault((step["module"], *step.get("names", ())), step)
    return list(usable.values()), ""
