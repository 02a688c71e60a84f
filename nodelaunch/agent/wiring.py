"""Connects the ranks of one attempt to stdin, the console and their log files."""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial

from nodelaunch.control.causes import Cause
from nodelaunch.diagnose.failon import FailOn
from nodelaunch.spec.plan import RankPlan
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.logs import LogFile
from nodelaunch.system.rank import Rank
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.signals import cause_now
from nodelaunch.system.spawn import Stdio
from nodelaunch.system.starting import Outputs
from nodelaunch.system.stream import Stream
from nodelaunch.wording import quoted


class Wiring:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._logs: dict[str, LogFile] = {}
        self.streams: list[Stream] = []
        self.first_output = 0.0  # When any rank first printed, in seconds since the epoch.
        self.bad_output: Cause | None = None  # For the first line that --fail_on has matched.
        if job.spec.fail_on:
            self._fail_on = FailOn(job.spec.fail_on, runtime.console.warning)

    def connect(
        self, plan: RankPlan, closing: contextlib.ExitStack, outputs: Outputs | None = None
    ) -> tuple[Rank, Stdio]:
        """The rank, and the descriptors for its process, which `closing` will close."""
        job, runtime = self._job, self._runtime
        outputs = outputs or Outputs(job, runtime, plan)
        closing.callback(outputs.close)
        if job.log_folder:
            runtime.writer.run(plan.folder, lambda: os.makedirs(plan.folder, exist_ok=True))
        elif plan.folder:
            with contextlib.suppress(OSError):
                os.makedirs(plan.folder, exist_ok=True)
        has_stdin = plan.rank == job.spec.stdin_rank
        stdin = os.dup(0) if has_stdin else os.open(os.devnull, os.O_RDONLY)
        closing.callback(os.close, stdin)
        ends = zip(outputs.take_readers(), plan.routes, runtime.console.screens, strict=True)
        for is_stderr, (reader, route, screen) in zip((False, True), ends, strict=True):
            for path in (*route.files, route.matches_file):
                self._open_log(path)
            self.streams.append(
                Stream(
                    runtime.loop,
                    reader,
                    route,
                    screen,
                    runtime.writer,
                    self._logs,
                    is_stderr=is_stderr,
                    is_typed_at=outputs.is_terminal,
                    on_first_output=self._note_output,
                    on_lines=partial(self._check_lines, plan) if job.spec.fail_on else None,
                )
            )
        return Rank(plan, *self.streams[-2:]), (stdin, *outputs.writers)

    def _note_output(self) -> None:
        self.first_output = self.first_output or time.time()

    def _check_lines(self, plan: RankPlan, lines: bytes) -> None:
        if not self.bad_output and (match := self._fail_on.find(lines)):
            what = f"printed a line that matches --fail_on {quoted(match.pattern)}"
            summary = f"rank {plan.rank} on {plan.host} {what}: {quoted(match.line, 200)}"
            cause = cause_now("rank", 1, summary)
            self.bad_output = cause._replace(
                rank=plan.rank, host=plan.host, error=match.line, bad_output=True
            )

    def keep_moving(self) -> None:
        for stream in self.streams:
            stream.keep_moving()

    def close(self) -> None:
        for stream in self.streams:
            stream.drain()
            stream.close()
        for log in self._logs.values():
            self._runtime.writer.run(log.path, log.close)
        self._runtime.console.dropped(sum(stream.dropped for stream in self.streams))

    def _open_log(self, path: str | None) -> None:
        if path and path not in self._logs:
            self._logs[path] = LogFile(path, self._job.spec.log_max_size, self._job.spec.log_keep)
            self._runtime.writer.write([self._logs[path]], b"")  # This creates the file.
