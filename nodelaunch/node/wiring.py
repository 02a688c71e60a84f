"""Connects the ranks of one attempt to stdin, the console and their log files."""

from __future__ import annotations

import contextlib
import os
import time

from nodelaunch.node.node import Node
from nodelaunch.node.output.logfile import LogFile
from nodelaunch.node.output.stream import Stream
from nodelaunch.node.output.terminal import open_pty, size_of
from nodelaunch.node.rank import Rank
from nodelaunch.node.spawn import Stdio
from nodelaunch.plan.ranks import RankPlan


def is_typed_at(node: Node, plan: RankPlan) -> bool:
    """Line editing needs stdout to be a terminal too. That invites colour codes, so where it is
    also logged, the user has to ask.
    """
    spec = node.spec
    at_terminal = plan.rank == spec.stdin_rank and node.console.out.is_terminal and os.isatty(0)
    return at_terminal and ("stdin_rank" in spec.given or not plan.routes[0].files)


class Outputs:
    """A rank's stdout and stderr. A standby has them early, and what it prints waits in them."""

    def __init__(self, node: Node, plan: RankPlan) -> None:
        self.is_terminal = is_typed_at(node, plan)
        self._open: list[int] = []
        try:
            self._open += open_pty(size_of(1)) if self.is_terminal else os.pipe()
            # tqdm and wandb ask whether stderr is a terminal.
            size = node.console.stderr_size if plan.routes[1].console else None
            self._open += open_pty(size) if size else os.pipe()
        except OSError:
            self.close()
            raise
        self.writers = (self._open[1], self._open[3])
        self._readers = self._open[::2]

    def take_readers(self) -> list[int]:
        readers, self._readers, self._open = self._readers, [], list(self.writers)
        return readers

    def discard_held(self) -> None:
        for reader in self._readers:
            os.set_blocking(reader, False)
            with contextlib.suppress(BlockingIOError):
                os.read(reader, 1 << 20)

    def close(self) -> None:
        self._readers = []
        while self._open:
            os.close(self._open.pop())


class Wiring:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._logs: dict[str, LogFile] = {}
        self.streams: list[Stream] = []
        self.first_output = 0.0  # when any rank first printed

    def connect(
        self, plan: RankPlan, closing: contextlib.ExitStack, outputs: Outputs | None = None
    ) -> tuple[Rank, Stdio]:
        """The rank, and the descriptors for its process, which `closing` will close."""
        node = self._node
        outputs = outputs or Outputs(node, plan)
        closing.callback(outputs.close)
        if plan.folder:
            with contextlib.suppress(OSError):  # its log files will say so
                os.makedirs(plan.folder, exist_ok=True)
        has_stdin = plan.rank == node.spec.stdin_rank
        stdin = os.dup(0) if has_stdin else os.open(os.devnull, os.O_RDONLY)
        closing.callback(os.close, stdin)
        ends = zip(outputs.take_readers(), plan.routes, node.console.screens, strict=True)
        for is_stderr, (reader, route, screen) in zip((False, True), ends, strict=True):
            for path in (*route.files, route.matches_file):
                self._open_log(path)
            self.streams.append(
                Stream(
                    node.loop,
                    reader,
                    route,
                    screen,
                    self._logs,
                    is_stderr=is_stderr,
                    is_typed_at=outputs.is_terminal,
                )
            )
            self.streams[-1].begin(self._note_output)
        return Rank(plan, *self.streams[-2:]), (stdin, *outputs.writers)

    def _note_output(self) -> None:
        self.first_output = self.first_output or time.time()

    def keep_moving(self) -> None:
        for stream in self.streams:
            stream.keep_moving()

    def close(self) -> None:
        for stream in self.streams:
            stream.drain()
            stream.close()
        for log in self._logs.values():
            log.close()
        self._node.console.dropped(sum(stream.dropped for stream in self.streams))

    def _open_log(self, path: str | None) -> None:
        if path and path not in self._logs:
            spec, console = self._node.spec, self._node.console
            self._logs[path] = LogFile(path, console.cannot_write, spec.log_max_size, spec.log_keep)
