"""Connects the ranks of one attempt to stdin, the console and their log files."""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.rank import Rank
from nodelaunch.output.logfile import LogFile
from nodelaunch.output.stream import Stream
from nodelaunch.output.terminal import open_pty, size_of
from nodelaunch.plan.ranks import RankPlan
from nodelaunch.protocol.cause import Cause
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.spawn import Stdio
from nodelaunch.wording import quoted


def is_typed_at(job: NodeJob, runtime: Runtime, plan: RankPlan) -> bool:
    """Line editing needs stdout to be a terminal too. That invites colour codes, so where it is
    also logged, the user has to ask.
    """
    spec = job.spec
    at_terminal = plan.rank == spec.stdin_rank and runtime.console.out.is_terminal and os.isatty(0)
    return at_terminal and ("stdin_rank" in spec.given or not plan.routes[0].files)


class Outputs:
    """A rank's stdout and stderr. A standby has them early, and what it prints waits in them."""

    def __init__(self, job: NodeJob, runtime: Runtime, plan: RankPlan) -> None:
        self.is_terminal = is_typed_at(job, runtime, plan)
        self._open: list[int] = []
        try:
            self._open += open_pty(size_of(1)) if self.is_terminal else os.pipe()
            # tqdm and wandb ask whether stderr is a terminal.
            size = runtime.console.stderr_size if plan.routes[1].console else None
            self._open += open_pty(size) if size else os.pipe()
        except OSError:
            self.close()
            raise
        self.writers = (self._open[1], self._open[3])
        self._readers = self._open[::2]

    def take_readers(self) -> list[int]:
        readers, self._readers, self._open = self._readers, [], list(self.writers)
        return readers

    def close(self) -> None:
        self._readers = []
        while self._open:
            os.close(self._open.pop())


class Wiring:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._logs: dict[str, LogFile] = {}
        self.streams: list[Stream] = []
        self.first_output = 0.0  # when any rank first printed
        self.bad_output: Cause | None = None  # the first line that --fail_on has matched
        if job.spec.fail_on:
            from nodelaunch.output.failon import FailOn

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
            cause = Cause.now("rank", 1, summary)
            self.bad_output = cause._replace(rank=plan.rank, host=plan.host, error=match.line)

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
            self._runtime.writer.write([self._logs[path]], b"")  # so that it exists
