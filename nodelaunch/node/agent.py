"""A job on this node, from the checks before it to the report after it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.node.front import run_guarded
from nodelaunch.node.gpumemory import await_gpu_memory
from nodelaunch.node.job import Job
from nodelaunch.node.node import Node
from nodelaunch.node.orders import signals_to_handle
from nodelaunch.node.preload import Preload
from nodelaunch.node.rounds import Rounds
from nodelaunch.node.sshwatch import probe_when_stdin_ends, writes_to_ssh
from nodelaunch.node.supervisor import Supervisor
from nodelaunch.node.terminal import modes_restored
from nodelaunch.report.outcome import Cause, Outcome
from nodelaunch.report.text import (
    describe_attempts,
    describe_cause,
    describe_outcome,
    describe_start,
    describe_world,
)

# After a failure, how long a reader may take nothing before we leave without it.
_PATIENCE = 2.0


def run_agent(job: Job, make_rounds: Callable[[Node], Rounds] = Rounds) -> int:
    signals = signals_to_handle(job.spec.signals_to_handle)

    def supervise(line: int) -> int:
        with undo:  # in both processes, as either may be killed
            node = Node(job, line, signals)
            status = _Agent(node, make_rounds(node)).run()
        if not status:
            node.console.flush(unless=lambda: node.orders.stop)
        node.console.flush(_PATIENCE, unless=lambda: node.orders.hurry)
        return status

    with contextlib.ExitStack() as undo, modes_restored():
        job.prepare(undo)
        return run_guarded(supervise, signals)


class _Agent:
    def __init__(self, node: Node, rounds: Rounds) -> None:
        self._node, self._rounds = node, rounds
        self._preload = Preload(node)
        self._attempts: list[Outcome] = []

    def run(self) -> int:
        node, job = self._node, self._node.job
        if node.spec.save_pid:
            node.console.out.write(node.console, f"launcher pid: {job.front}\n".encode())
        if writes_to_ssh(job.front):
            probe_when_stdin_ends(node.loop, node.console)
        try:
            self._preload.warm_up(job.foreseen.ranks)  # also while we wait for other nodes
            self._run_attempts()
            cause = self._rounds.cause
        except LaunchError as error:
            cause = Cause.now("launch", error.status, str(error))
        except OSError as error:
            cause = Cause.now("launch", LAUNCH_FAILED, f"cannot go on: {error}")
        self._rounds.close()
        node.tree.spared.clear()  # the helpers' work is done
        survivors = node.tree.kill()

        status = cause.status if cause else LAUNCH_FAILED if survivors else 0
        node.journal.finish(job.run_id, node.machine.host, status, cause, self._attempts)
        self._conclude(cause)
        return status

    def _run_attempts(self) -> None:
        node, console, last = self._node, self._node.console, None
        while plan := self._rounds.next_plan(last):
            if last:
                await_gpu_memory(node, [rank.pid for rank in last.ranks])
                console.info(f"starting {describe_world(plan)}")
            else:
                for line in describe_start(node.spec, plan, node.machine.environ):
                    console.info(line)
                for warning in (*node.job.warnings, *plan.warnings):
                    console.warning(warning)
            last = Supervisor(node, plan, self._rounds, self._preload).run()
            node.journal.attempt_ended(last)
            node.job.forget_attempt(plan)
            self._report(describe_outcome(last))
            self._attempts.append(last.without_output())

    def _conclude(self, cause: Cause | None) -> None:
        """What the last attempt's report has not said."""
        attempts, verdict = self._attempts, self._rounds.verdict
        if len(attempts) > 1:
            (self._node.console.error if cause else self._node.console.info)(
                describe_attempts(attempts)
            )
        if cause and verdict:
            self._report([f"no restart: {verdict}"])
        if cause and (len(attempts) != 1 or verdict or cause != attempts[0].cause):
            self._report([describe_cause(cause)])  # the true cause belongs in the last lines

    def _report(self, paragraphs: list[str]) -> None:
        console = self._node.console
        if paragraphs:  # after the ranks' own last lines
            console.flush(_PATIENCE, unless=lambda: self._node.orders.hurry)
        for paragraph in paragraphs:
            console.error(paragraph)
