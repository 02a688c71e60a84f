"""A file of events, one JSON object a line."""

from __future__ import annotations

import json
from collections.abc import Mapping

from nodelaunch.output.logfile import LogFile
from nodelaunch.output.logwriter import LogWriter
from nodelaunch.report.runrecord import VERSION, Fields
from nodelaunch.report.secrets import redact_fields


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
        _, error = self._file.write(b"\n" * self._torn + line)
        self._file.close()  # over NFS, only that shows it to other hosts
        self._torn = bool(error)
        if error:
            raise error
