"""Takes the coordinator's news to the job record, --on_event and --metrics_file."""

from __future__ import annotations

import json
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Mapping

from nodelaunch.control.lastwords import last_words
from nodelaunch.control.news import JobEvent, News, Status
from nodelaunch.record.formats import (
    JOB_RECORD,
    SNAPSHOT_WARNINGS,
    VERSION,
    EventFile,
    Fields,
    job_event_fields,
)
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.secrets import redact_fields
from nodelaunch.spec.tasks import is_inside_rank
from nodelaunch.spec.variables import JOB_IDENTITY
from nodelaunch.system.files import write_whole
from nodelaunch.system.processes import Process, descendants
from nodelaunch.system.programs import find_repository, read_commit
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background, spawn
from nodelaunch.system.tree import nameless_file, send_signal
from nodelaunch.wording import describe_exit

_GIT_WAIT = 1.0
_NODE_STATES = ("member", "spare", "dropped", "unfit", "lost", "left")
_AS_THEY_ARE: tuple[str, ...] = (
    "start",
    "hang_warning",
    "straggler",
    "node_dropped",
    "node_lost",
    "end",
)
_AS_THEY_ARE += SNAPSHOT_WARNINGS
# Seconds that a hook runs before the next may start. That keeps events in order, and a stuck
# command holds nothing back for long.
_HEAD_START = 1.0
_MOST_WAITING = 100


class JobRecordWriter:
    def __init__(
        self,
        spec: Spec,
        run_id: str,
        folder: str,
        runtime: Runtime,
        environ: Mapping[str, str],
        earlier_attempts: int = 0,
    ) -> None:
        """With no `folder` the events are held back, until somebody asks for them."""
        self._spec, self._runtime, self._environ = spec, runtime, environ
        given = not is_inside_rank(environ) and environ.get(JOB_IDENTITY)
        id, name = given.split(" ", 1) if given else (run_id, os.path.basename(spec.words[0]))
        self._job = {"job": id, "name": name}
        self._run_id, self._earlier_attempts = run_id, earlier_attempts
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
        self._hooks = self._hooks or Hooks(self._spec, self._runtime, self._environ)
        if name := name_for_hook(event):
            attempt = (event.attempt or 0) + self._earlier_attempts
            self._hooks.run({**fields, **self._job, "event": name, "attempt": attempt})

    def _write_metrics(self, status: Status) -> None:
        if path := self._spec.metrics_file:
            if task := self._environ.get("SLURM_ARRAY_TASK_ID"):
                stem, extension = os.path.splitext(path)
                path = f"{stem}-{task}{extension}"
            text = render_metrics(status, self._job["job"], self._job["name"], time.time())
            self._runtime.writer.run(path, lambda: write_whole(os.path.realpath(path), text))


def render_metrics(status: Status, id: str, name: str, now: float) -> str:
    progressed = None if status.quiet_for is None else round(now - status.quiet_for, 3)
    nodes = Counter(node.state for node in status.nodes)
    metrics: dict[str, tuple[str, dict[str, float | None]]] = {
        "running": ("1 while the ranks run.", {"": int(status.phase == "running")}),
        "attempt": ("The number of the attempt.", {"": status.attempt}),
        "restarts_total": ("Restarts that were counted.", {"": status.restarts}),
        "restarts_left": ("What is left of --max_restarts.", {"": status.restarts_left}),
        "nodes": ("Nodes, by state.", {f',state="{s}"': nodes[s] for s in _NODE_STATES}),
        "step": ("The newest step of a heartbeat or a snapshot.", {"": status.step}),
        "progress_timestamp_seconds": ("When a rank last showed progress.", {"": progressed}),
        "update_timestamp_seconds": ("When this file was written.", {"": round(now, 3)}),
        "exit_status": ("Once the job has ended.", {"": status.exit_status}),
    }
    job, lines = f'job_id="{_escaped(id)}",name="{_escaped(name)}"', []
    for metric, (meaning, samples) in metrics.items():
        if None not in samples.values():
            kind = "counter" if metric.endswith("_total") else "gauge"
            lines += [f"# HELP nodelaunch_{metric} {meaning}", f"# TYPE nodelaunch_{metric} {kind}"]
            lines += [f"nodelaunch_{metric}{{{job}{more}}} {v}" for more, v in samples.items()]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    text = text.encode(errors="replace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def name_for_hook(event: JobEvent) -> str:
    """Empty for one that is not worth a message."""
    if event.event == "attempt":
        return "restart" if event.attempt else ""
    if event.event == "attempt_end" and event.cause:
        names = {"rank": "failure", "launch": "failure", "hang": "hang"}
        return names.get(event.cause.kind, "")
    return event.event if event.event in _AS_THEY_ARE else ""


class Hooks:
    def __init__(self, spec: Spec, runtime: Runtime, environ: Mapping[str, str]) -> None:
        self._command, self._limit = spec.on_event or "", spec.on_event_timeout
        self._runtime, self._environ = runtime, environ
        self._waiting: deque[Fields] = deque(maxlen=_MOST_WAITING)
        self._running: list[Process] = []
        self._ahead: Process | None = None  # The hook that has its head start just now.
        self._has_warned = False

    def run(self, event: Fields) -> None:
        self._waiting.append(event)
        self._start_next()

    def finish(self) -> None:
        """One time limit for all that are left."""
        loop, signals = self._runtime.loop, self._runtime.signals
        loop.run_until(lambda: not self._waiting, _HEAD_START)
        while self._waiting:
            self._start(self._waiting.popleft())
        loop.run_until(lambda: not self._running or signals.hurry, self._limit + 1)

    def _start_next(self, after: Process | None = None) -> None:
        if self._ahead is after:
            self._ahead = None
            while self._waiting and not self._ahead:
                self._ahead = self._start(self._waiting.popleft())

    def _start(self, event: Fields) -> Process | None:
        runtime, what = self._runtime, f"the --on_event command for {event['event']}"
        line = json.dumps(redact_fields({"version": VERSION, **event}, self._environ)) + "\n"

        def on_exit(code: int, _: object) -> None:
            timer.cancel()
            self._running.remove(process)
            said = last_words(os.pread(output, 1000, max(os.fstat(output).st_size - 1000, 0)))
            os.close(output)
            if code:
                self._warn(f"{what} {describe_exit(code)}: {said.last_line}".rstrip(": "))
            self._start_next(process)

        def on_timeout() -> None:
            self._warn(f"{what} did not end within {self._limit:g} s")
            for each in [process, *descendants(process.pid)]:
                send_signal(each, signal.SIGKILL)

        try:
            with open(nameless_file(), "r+b") as stdin, open(nameless_file(), "rb") as stdout:
                os.pwrite(stdin.fileno(), line.encode(), 0)
                stdio = (stdin.fileno(), stdout.fileno(), stdout.fileno())
                pid = spawn(["/bin/sh", "-c", self._command], self._environ, stdio)
                output = os.dup(stdout.fileno())
        except OSError as error:
            self._warn(f"{what} cannot start: {error.strerror}")
            return None
        self._running.append(process := runtime.tree.adopt(pid, on_exit, is_helper=True))
        timer = runtime.loop.after(self._limit, on_timeout)
        runtime.loop.after(_HEAD_START, lambda: self._start_next(process))
        return process

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._runtime.console.warning(f"{text}; the job is not affected")
