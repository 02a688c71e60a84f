"""Connects the ranks of one attempt to the console and their log files."""

from __future__ import annotations

import os
import time

from nodelaunch.node.console import Console
from nodelaunch.node.logfile import LogFile
from nodelaunch.node.loop import Loop
from nodelaunch.node.rank import Rank
from nodelaunch.node.spawn import Stdio
from nodelaunch.node.stream import Stream
from nodelaunch.plan.ranks import RankPlan
from nodelaunch.plan.spec import Spec


class Wiring:
    def __init__(self, spec: Spec, loop: Loop, console: Console) -> None:
        self._spec, self._loop, self._console = spec, loop, console
        self._stamp = time.strftime("%Y%m%d%H%M%S")
        self._logs: dict[str, LogFile] = {}
        self.streams: list[Stream] = []

    def connect(self, plan: RankPlan) -> tuple[Rank, Stdio]:
        """The rank, and the descriptors for its process, which the caller must close."""
        logs = []
        if folder := self._spec.enable_each_rank_log:
            logs.append(self._log(f"{folder}/{self._stamp}_rank{plan.rank}.log"))
        ends = [os.dup(0) if plan.rank == 0 else os.open(os.devnull, os.O_RDONLY)]
        for screen in (self._console.out, self._console.err):
            reader, writer = os.pipe()
            ends.append(writer)
            shown = None if logs else screen
            self.streams.append(Stream(self._loop, self._console, reader, shown, logs))
        return Rank(plan, *self.streams[-2:]), (ends[0], ends[1], ends[2])

    def close(self) -> None:
        for stream in self.streams:
            stream.drain()
            stream.close()
        for log in self._logs.values():
            log.close()

    def _log(self, path: str) -> LogFile:
        if path not in self._logs:
            self._logs[path] = LogFile(path, self._console.warning)
        return self._logs[path]
