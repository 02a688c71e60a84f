"""Takes the coordinator's news to the job record, --on_event and --metrics_file."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nodelaunch.config.spec import Spec
from nodelaunch.output.eventfile import EventFile
from nodelaunch.plan.names import JOB_IDENTITY
from nodelaunch.plan.task import is_inside_rank
from nodelaunch.protocol.operating import JobEvent, News, Status
from nodelaunch.report.runrecord import JOB_RECORD, Fields, job_event_fields
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.files import write_whole

if TYPE_CHECKING:
    from nodelaunch.operating.hooks import Hooks

_GIT_WAIT = 1.0


class Recorder:
    def __init__(
        self, spec: Spec, run_id: str, folder: str, runtime: Runtime, environ: Mapping[str, str]
    ) -> None:
        """With no `folder` the events are held back, until somebody asks for them."""
        self._spec, self._runtime, self._environ = spec, runtime, environ
        given = not is_inside_rank(environ) and environ.get(JOB_IDENTITY)
        id, earlier, name = given.split(" ", 2) if given else (run_id, "0", spec.words[0])
        self._job = {"job": id, "name": name if given else os.path.basename(name)}
        self._run_id, self._earlier_attempts = run_id, int(earlier)
        self._file: EventFile | None = None
        self._held: list[Fields] = []
        self._hooks: Hooks | None = None
        self._is_asking_git = False
        self.write_to(folder)

    def write_to(self, folder: str) -> None:
        if folder and not self._file:
            self._file = EventFile(f"{folder}/{JOB_RECORD}", self._runtime.writer, self._environ)
            self._write()

    def take(self, news: News) -> None:
        if isinstance(news, Status):
            self._write_metrics(self.renumbered(news))
            return
        fields = job_event_fields(news)
        if news.event == "start":
            log_dir = self._spec.log_dir and os.path.abspath(self._spec.log_dir)
            fields |= {**self._job, "run_id": self._run_id, "log_dir": log_dir}
        if news.event == "end":
            fields["out_of_time"] = self._runtime.signals.is_out_of_time
        if self._file or news.event != "progress":
            self._write(fields)
        if self._spec.on_event:
            self._run_hook(news, fields)

    def renumbered(self, status: Status) -> Status:
        """As the report counts attempts. The coordinator starts at 0 after a requeue."""
        return status._replace(attempt=status.attempt + self._earlier_attempts)

    def finish(self) -> None:
        self._runtime.loop.run_until(lambda: not self._is_asking_git, _GIT_WAIT)
        self._is_asking_git = False
        if self._hooks:
            self._hooks.finish()

    def _write(self, *events: Fields) -> None:
        self._held += events
        while self._file and self._held:
            self._file.append(fields := self._held.pop(0))
            if fields["event"] == "start":
                self._note_code()

    def _note_code(self) -> None:
        from nodelaunch.host.git import find_repository, read_commit
        from nodelaunch.system.background import in_background

        def on_read(found: tuple[str, bool] | None) -> None:
            self._is_asking_git = False
            if found:
                self._write({"event": "code", "time": began, "commit": found[0], "dirty": found[1]})

        began, script = time.time(), self._spec.words[0]
        if root := find_repository(os.getcwd()):
            self._is_asking_git = True
            in_background(
                self._runtime.tree, lambda: read_commit(root, script, self._environ), on_read
            )

    def _run_hook(self, event: JobEvent, fields: Fields) -> None:
        from nodelaunch.operating.hooks import Hooks, name_for_hook

        self._hooks = self._hooks or Hooks(self._spec, self._runtime, self._environ)
        if name := name_for_hook(event):
            attempt = (event.attempt or 0) + self._earlier_attempts
            self._hooks.run({**fields, **self._job, "event": name, "attempt": attempt})

    def _write_metrics(self, status: Status) -> None:
        from nodelaunch.report.metrics import render_metrics

        if path := self._spec.metrics_file:
            if task := self._environ.get("SLURM_ARRAY_TASK_ID"):
                stem, extension = os.path.splitext(path)
                path = f"{stem}-{task}{extension}"
            text = render_metrics(status, self._job["job"], self._job["name"], time.time())
            self._runtime.writer.run(path, lambda: write_whole(os.path.realpath(path), text))
