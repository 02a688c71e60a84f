"""Tells the user how the job goes. Under `run`, a subclass tells the driver instead."""

from __future__ import annotations

from collections.abc import Sequence

from nodelaunch.node.node import Node
from nodelaunch.node.output.sshwatch import probe_when_stdin_ends, writes_to_ssh
from nodelaunch.node.rounds import Rounds
from nodelaunch.plan.ranks import Plan
from nodelaunch.report import text
from nodelaunch.report.outcome import Cause, Outcome


class Audience:
    shows_settings = True  # NCCL's, at the start

    def __init__(self, node: Node) -> None:
        self._node = node

    def starting(self, plan: Plan, is_first: bool) -> None:
        node = self._node
        lines = text.describe_start(
            node.spec, plan, node.machine.environ if self.shows_settings else {}
        )
        for line in lines if is_first else lines[:1]:
            node.console.info(line)
        for warning in (*node.job.warnings, *plan.warnings) if is_first else ():
            node.console.warning(warning)

    def hung(self, cause: Cause) -> None:
        self._node.end_attempt(cause)

    def ending(self, cause: Cause | None) -> None:
        """The attempt is about to be stopped for this reason, or has succeeded."""

    def ended(self, outcome: Outcome) -> None:
        self._report(text.describe_outcome(outcome))

    def finished(self, cause: Cause | None, rounds: Rounds, attempts: Sequence[Outcome]) -> None:
        """What the last attempt's report has not said."""
        console = self._node.console
        if len(attempts) > 1:
            (console.error if cause else console.info)(text.describe_attempts(attempts))
        if cause and rounds.verdict:
            self._report([f"no restart: {rounds.verdict}"])
        if cause and (len(attempts) != 1 or rounds.verdict or cause != attempts[0].cause):
            self._report([text.describe_cause(cause)])  # the true cause belongs in the last lines

    def _report(self, paragraphs: list[str]) -> None:
        console = self._node.console
        if paragraphs:
            console.catch_up(self._node.orders)
        for paragraph in paragraphs:
            console.error(paragraph)


def at_the_console(node: Node, rounds: Rounds) -> Audience:
    if node.spec.save_pid:
        node.console.out.write(node.console, f"launcher pid: {node.job.front}\n".encode())
    if writes_to_ssh(node.job.front):
        probe_when_stdin_ends(node.loop, node.console)
    return Audience(node)
