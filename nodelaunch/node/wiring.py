"""Connects the ranks of one attempt to stdin, the console and their log files."""

from __future__ import annotations

import contextlib
import os

from nodelaunch.node.node import Node
from nodelaunch.node.output.logfile import LogFile
from nodelaunch.node.output.stream import Stream
from nodelaunch.node.output.terminal import open_pty
from nodelaunch.node.rank import Rank
from nodelaunch.node.spawn import Stdio
from nodelaunch.plan.ranks import RankPlan


class Wiring:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._logs: dict[str, LogFile] = {}
        self.streams: list[Stream] = []

    def connect(self, plan: RankPlan, closing: contextlib.ExitStack) -> tuple[Rank, Stdio]:
        """The rank, and the descriptors for its process, which `closing` will close."""
        spec, console = self._node.spec, self._node.console
        if plan.folder:
            with contextlib.suppress(OSError):  # its log files will say so
                os.makedirs(plan.folder, exist_ok=True)
        has_stdin = plan.rank == spec.stdin_rank
        ends = [os.dup(0) if has_stdin else os.open(os.devnull, os.O_RDONLY)]
        closing.callback(os.close, ends[0])
        # Line editing needs stdout to be a terminal too. That invites colour codes, so where it
        # is also logged, the user has to ask.
        typed_at = has_stdin and console.out.is_terminal and os.isatty(0)
        typed_at &= "stdin_rank" in spec.given or not plan.routes[0].files
        openers = (open_pty if typed_at else os.pipe, os.pipe)
        for opener, route, screen in zip(openers, plan.routes, console.screens, strict=True):
            reader, writer = opener()
            closing.callback(os.close, writer)
            ends.append(writer)
            for path in (*route.files, route.matches_file):
                self._open_log(path)
            self.streams.append(Stream(self._node.loop, reader, route, screen, self._logs))
        return Rank(plan, *self.streams[-2:]), (ends[0], ends[1], ends[2])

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
