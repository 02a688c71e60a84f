"""One attempt: start a plan's ranks, wait for a reason to end, and leave nothing running."""

from __future__ import annotations

import contextlib
import resource
import signal
import time

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.host.memory import read_memory
from nodelaunch.node.kernel import send_signal
from nodelaunch.node.node import Node
from nodelaunch.node.rank import Rank
from nodelaunch.node.spawn import spare_descriptors
from nodelaunch.node.starting import reset_state, start_program
from nodelaunch.node.stopping import stop_tree
from nodelaunch.node.watchdog import Watchdog
from nodelaunch.node.wiring import Wiring
from nodelaunch.plan.ranks import Plan, RankPlan
from nodelaunch.report.blame import blame, doubt
from nodelaunch.report.explain import Evidence, explain
from nodelaunch.report.outcome import Cause, Outcome


class Supervisor:
    def __init__(self, node: Node, plan: Plan) -> None:
        self._node, self._plan = node, plan
        self._wiring = Wiring(node)
        self._ranks: list[Rank] = []
        self._running = 0
        self._failed = False
        self._cause: Cause | None = None  # a reason to end, other than a rank's failure

    def run(self) -> Outcome:
        node, started = self._node, time.time()
        node.orders.forward = self._forward
        node.journal.planned(self._plan)
        memory_before = read_memory()
        self._start_ranks()
        node.describe(self._ranks)
        self._await_end()
        evidence = Evidence(self._plan.world, memory_before, read_memory())
        if self._failed:
            self._await_true_cause()
        elif not self._told_to_stop():
            self._let_leftovers_finish()
        cause = self._cause or node.orders.stop  # later signals do not replace it

        for stream in self._wiring.streams:
            stream.keep_moving()
        survivors = stop_tree(
            node.tree,
            self._ranks,
            node.orders.stop_signal,
            node.spec.grace,
            hurry=lambda: node.orders.hurry,
            wrapped=not node.spec.runs_python,
        )
        self._wiring.close()
        ends = tuple(rank.state() for rank in self._ranks)
        if self._failed and not cause:
            cause = blame(ends)
        if cause:
            cause = explain(cause, ends, evidence)
        number = self._plan.attempt.number
        outcome = Outcome(cause, ends, tuple(survivors), started, time.time(), number)
        node.journal.attempt_ended(outcome)
        return outcome

    def _await_end(self) -> None:
        def on_hang(cause: Cause) -> None:
            self._cause = cause

        node = self._node
        watchdog = Watchdog(node, self._ranks, on_hang) if node.spec.watches_for_hangs else None
        node.loop.run_until(lambda: self._told_to_stop() or self._failed or not self._running)
        if watchdog:
            watchdog.cancel()

    def _told_to_stop(self) -> bool:
        return bool(self._cause or self._node.orders.stop)

    def _start_ranks(self) -> None:
        try:
            with spare_descriptors():
                for plan in self._plan.ranks:
                    self._node.loop.step()  # thousands of starts must not hold up a signal
                    if self._told_to_stop() or self._failed:
                        return
                    self._start(plan)
        except OSError as error:
            why = f"cannot start local rank {len(self._ranks)}: {error.strerror}"
            hint = "check the limits on processes and open files (ulimit -u, ulimit -n)"
            self._cause = Cause.now("launch", LAUNCH_FAILED, f"{why}; {hint}")

    def _start(self, plan: RankPlan) -> None:
        reset_state(self._node.spec, plan)
        with contextlib.ExitStack() as closing:
            rank, stdio = self._wiring.connect(plan, closing)
            pid = start_program(self._node.spec, plan, self._node.machine.environ, stdio)
        self._adopt(rank, pid)

    def _adopt(self, rank: Rank, pid: int) -> None:
        def on_exit(code: int, usage: resource.struct_rusage) -> None:
            rank.on_exit(code, usage)
            self._node.journal.rank_ended(rank.state())
            self._running -= 1
            self._failed |= code != 0 and not rank.sent

        rank.process = self._node.tree.adopt(pid, on_exit)
        self._ranks.append(rank)
        self._running += 1
        self._node.journal.note("start", rank=rank.plan.rank, pid=pid)
        self._node.console.debug(f"rank {rank.plan.rank} is pid {pid}")
        if self._node.orders.suspended:
            send_signal(rank.process, signal.SIGSTOP)

    def _forward(self, signum: int) -> None:
        for rank in self._ranks:
            if not rank.end:
                send_signal(rank.process, signum)

    def _await_true_cause(self) -> None:
        """The first rank to exit may be a victim. Stopping the rest now would hide the cause."""
        began = time.monotonic()
        while not self._told_to_stop():
            left = began + doubt([rank.state() for rank in self._ranks]) - time.monotonic()
            if left <= 0:
                return
            self._node.tree.await_change(left, unless=self._told_to_stop)

    def _let_leftovers_finish(self) -> None:
        node = self._node
        deadline = time.monotonic() + node.spec.linger
        while not node.tree.is_empty() and not self._told_to_stop():
            if time.monotonic() >= deadline:
                left = ", ".join(f"{p.name} (pid {p.pid})" for p in node.tree.members()[:8])
                node.console.info(f"stopping what the ranks left behind: {left}")
                return
            node.tree.await_change(deadline - time.monotonic(), unless=self._told_to_stop)
