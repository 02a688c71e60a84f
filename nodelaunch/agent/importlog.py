"""Reads what a rank has imported. worker/recorder.py writes the log, and says what a step holds."""

from __future__ import annotations

import contextlib
import io
import marshal
from collections.abc import Iterable, Mapping
from typing import Any

Step = dict[str, Any]


class ImportLog:
    def __init__(self, path: str) -> None:
        self.steps: list[Step] = []
        self.is_quiet = False  # the rank has imported nothing since the last look
        self._path, self._offset = path, 0
        self._is_importing = True  # or not yet at its script

    def read(self) -> list[dict[str, Any]]:
        """Take in what is new. Returns the records in which a promoted rank reports trouble."""
        data = b""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
        records, stream, whole = [], io.BytesIO(data), 0
        with contextlib.suppress(EOFError, ValueError, TypeError):  # the last may be half written
            while whole < len(data):
                records.append(marshal.load(stream))
                whole = stream.tell()
        self._offset += whole
        for record in records:
            self._is_importing = "begin" in record or "cold" in record
            self.steps = [*record.get("steps", self.steps), *filter(None, [record.get("step")])]
        self.is_quiet = not data and not self._is_importing
        return [record for record in records if "obstacle" in record or "cold" in record]


def usable_steps(
    steps: Iterable[Step], unknown: Iterable[str], obstacles: Mapping[str, str]
) -> tuple[list[Step], str]:
    """The steps that a standby can take, and why it stops short of the next.

    It skips none: a later import could need that module, or depend on what it does.
    """
    usable: dict[object, Step] = {}
    for step in steps:
        why = step["obstacle"] or obstacles.get(step["module"])
        for name in sorted(set(unknown) & set(step["reads"]) - step["variables"].keys()):
            why = why or f"it reads {name}, which is not known until the restart"
        if why:
            return list(usable.values()), f"{step['module']}: {why}"
        usable.setdefault((step["module"], *step.get("names", ())), step)
    return list(usable.values()), ""
