"""What the supervisor process keeps from one attempt to the next."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from nodelaunch.node.job import NodeJob
from nodelaunch.node.journal import Journal
from nodelaunch.node.kernel import nameless_file, send_signal, tag_descendants
from nodelaunch.node.live import LiveJob
from nodelaunch.node.rank import Rank
from nodelaunch.node.runtime import Runtime
from nodelaunch.node.shells import commands_of, outlives
from nodelaunch.node.spawn import fork
from nodelaunch.report.hang import Stack
from nodelaunch.report.outcome import Cause


class Node:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self.job, self.spec, self.machine = job, job.spec, job.machine
        self.loop, self.tree, self.orders, self.console, launchers = runtime
        self.journal = Journal(job.log_folder, self.console, self.machine.environ)
        script = self.spec.words[0]
        self._described = LiveJob(job.id, job.state_folder, script, tag_descendants(), launchers)
        self.attempt = 0  # the current one, or the last
        self.ranks: Sequence[Rank] = ()  # its ranks
        self.end_attempt: Callable[[Cause], object] = lambda cause: None
        self.progress_elsewhere = 0.0  # when another node's ranks were last known to make any
        self.orders.forward = self._forward
        self.describe()

    def describe(self) -> None:
        """Tell `nodelaunch stacks` and `clean` what runs."""
        if self._described.folder:
            self._described._replace(ranks=tuple(rank.live for rank in self.ranks)).save()

    def progress_at(self) -> float:
        """When a rank of this attempt last showed any; 0 if none has."""
        return max((rank.progress_at() for rank in self.ranks), default=0)

    def hear_of_progress(self, attempt: int | None) -> None:
        """Such news comes a beat or two late, by when another attempt may have begun."""
        if attempt == self.attempt:
            self.progress_elsewhere = time.monotonic()

    def excuse_silence_elsewhere(self, seconds: float) -> None:
        """Not by starting the clock afresh: one late message must not hide a hang for long."""
        if self.ranks and self.progress_elsewhere:
            self.progress_elsewhere = min(self.progress_elsewhere + seconds, time.monotonic())

    def take_stacks(self, then: Callable[[list[Stack]], object]) -> None:
        def take() -> object:
            from nodelaunch.node.stacks import take_stacks

            return take_stacks([rank.live for rank in self.ranks], self.machine.environ)

        self.in_background(take, lambda found: then([Stack.from_json(s) for s in found or ()]))

    def in_background(self, work: Callable[[], object], then: Callable[[Any], object]) -> None:
        """Do blocking work in a child. `then` gets its JSON result, or None if it failed."""

        def run() -> int:
            with open(1, "w", closefd=False) as out:
                json.dump(work(), out)
            return 0

        def on_exit(code: int, _: object) -> None:
            with open(answer) as file:
                file.seek(0)
                result = json.load(file) if code == 0 else None
            then(result)

        try:
            answer = nameless_file()
            self.tree.adopt(fork(run, (answer, answer, answer)), on_exit, is_helper=True)
        except OSError:
            then(None)

    def _forward(self, signum: int) -> None:
        for rank in self.ranks:
            if rank.end:
                continue
            has_trap = outlives(rank.process, signum)
            commands = commands_of(rank.process, background=not has_trap)
            # A shell with no trap would die of the signal, and the job with it.
            for process in [rank.process, *commands] if has_trap or not commands else commands:
                send_signal(process, signum)
