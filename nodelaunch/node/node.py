"""What the supervisor process keeps from one attempt to the next."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Sequence

from nodelaunch.host.processes import read_process
from nodelaunch.node.console import Console
from nodelaunch.node.job import Job
from nodelaunch.node.journal import Journal
from nodelaunch.node.kernel import tag_descendants
from nodelaunch.node.loop import Loop
from nodelaunch.node.orders import Orders
from nodelaunch.node.rank import Rank
from nodelaunch.node.spawn import fork, raise_file_limit
from nodelaunch.node.state import LiveJob
from nodelaunch.node.tree import Tree
from nodelaunch.report.hang import Stack


class Node:
    def __init__(self, job: Job, line: int, signals: Collection[int]) -> None:
        raise_file_limit()
        self.job, self.spec, self.machine = job, job.spec, job.machine
        self.loop = Loop()
        self.tree = Tree(self.loop)
        self.orders = Orders(self.loop, self.tree, line, signals, self.spec.signals_to_handle)
        self.console = Console(self.loop, "error" if self.spec.quiet else self.spec.log_level)
        for outlet in self.console.outlets:
            outlet.on_gone = self.orders.reader_gone
        self.journal = Journal(job.log_folder, self.console, self.machine.environ)
        launchers = tuple(filter(None, map(read_process, (job.front, os.getpid()))))
        script = self.spec.words[0]
        self._described = LiveJob(job.id, job.state_folder, script, tag_descendants(), launchers)
        self.describe(())

    def describe(self, ranks: Sequence[Rank]) -> None:
        """Tell `nodelaunch stacks` and `clean` what runs."""
        if self._described.folder:
            self._described._replace(ranks=tuple(rank.live for rank in ranks)).save()

    def take_stacks(self, ranks: Sequence[Rank], then: Callable[[list[Stack]], object]) -> None:
        """Calls `then` from the loop, with no stacks if they cannot be taken."""

        def take() -> int:
            from nodelaunch.node.stacks import take_stacks

            stacks = take_stacks([rank.live for rank in ranks], self.machine.environ)
            with open(1, "w", closefd=False) as out:
                json.dump(stacks, out)
            return 0

        def on_exit(code: int, _: object) -> None:
            with open(answer) as file:
                file.seek(0)
                stacks = json.load(file) if code == 0 else []
            then([Stack.from_json(stack) for stack in stacks])

        try:
            answer = os.memfd_create("stacks")
            self.tree.adopt(fork(take, (answer, answer, answer)), on_exit, spare=True)
        except OSError:
            then([])
