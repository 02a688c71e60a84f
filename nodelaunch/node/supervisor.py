"""One attempt: start a plan's ranks, wait for a reason to end, and leave nothing running."""

from __future__ import annotations

import contextlib
import resource
import signal
import time

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.memory import read_memory
from nodelaunch.node.audience import Audience
from nodelaunch.node.kernel import send_signal
from nodelaunch.node.node import Node
from nodelaunch.node.preload import Preload, Unavailable
from nodelaunch.node.rank import Rank
from nodelaunch.node.rounds import Rounds
from nodelaunch.node.spawn import Stdio, spare_descriptors
from nodelaunch.node.starting import reset_state, start_program
from nodelaunch.node.stopping import stop_tree
from nodelaunch.node.watchdog import Watchdog
from nodelaunch.node.wiring import Wiring
from nodelaunch.plan.ranks import Plan, RankPlan
from nodelaunch.report.blame import blame, doubt
from nodelaunch.report.explain import Evidence, explain
from nodelaunch.report.outcome import Cause, Outcome


class Supervisor:
    def __init__(
        self, node: Node, plan: Plan, rounds: Rounds, audience: Audience, preload: Preload
    ) -> None:
        self._node, self._plan, self._rounds, self._preload = node, plan, rounds, preload
        self._audience = audience
        self._wiring = Wiring(node)
        self._connected: dict[int, Rank] = {}
        self._ranks: list[Rank] = []
        self._running = 0
        self._failed = False
        self._cause: Cause | None = None  # a reason of our own to end, other than a failed rank

    def run(self) -> Outcome:
        node, started = self._node, time.time()
        node.journal.planned(self._plan)
        memory_before = read_memory()
        self._start_ranks()
        self._await_end()
        evidence = Evidence(self._plan.world, memory_before, read_memory())
        if self._failed:
            self._await_true_cause()
        elif not self._reason_to_stop():
            self._let_leftovers_finish()

        cause = self._reason_to_stop()  # settled now: nothing that comes later replaces it
        ends = [rank.state() for rank in self._ranks]
        if self._failed and not (self._cause or node.orders.stop):
            own = blame(ends)
            cause = cause if cause and (own.secondhand or cause.time < own.time) else own
        if cause and cause is not self._rounds.interruption:
            cause = explain(cause, ends, evidence)
        self._rounds.ending(cause)
        self._audience.ending(cause)

        self._wiring.keep_moving()
        survivors = stop_tree(node, self._ranks, self._rounds.grace)
        self._wiring.close()
        ends = [rank.state() for rank in self._ranks]
        return Outcome(
            cause, tuple(ends), tuple(survivors), started, time.time(), self._plan.attempt.number
        )

    def _end_attempt(self, cause: Cause) -> None:
        self._cause = self._cause or cause

    def _reason_to_stop(self) -> Cause | None:
        return self._cause or self._node.orders.stop or self._rounds.interruption

    def _start_ranks(self) -> None:
        node = self._node
        node.attempt, node.ranks = self._plan.attempt.number, self._ranks
        node.end_attempt = self._end_attempt
        try:
            with spare_descriptors():
                if not (self._preload.usable and self._fork_ranks()):
                    self._spawn_ranks()
        except LaunchError as error:
            self._cause = Cause.now("launch", error.status, str(error))
        except OSError as error:
            why = f"cannot start local rank {len(self._ranks)}: {error.strerror}"
            hint = "check the limits on processes and open files (ulimit -u, ulimit -n)"
            self._cause = Cause.now("launch", LAUNCH_FAILED, f"{why}; {hint}")
        node.describe()

    def _fork_ranks(self) -> bool:
        try:
            self._preload.fork_ranks(
                self._plan.ranks, self._connect, self._adopt, self._reason_to_stop
            )
        except Unavailable as why:
            if not self._reason_to_stop():
                self._preload.give_up(str(why))
                return False
        return True

    def _spawn_ranks(self) -> None:
        node = self._node
        for plan in self._plan.ranks:
            node.loop.step()  # thousands of starts must not hold up a signal
            if self._reason_to_stop() or self._failed:
                return
            with contextlib.ExitStack() as closing:
                stdio = self._connect(plan, closing)
                pid = start_program(node.spec, plan, node.machine.environ, stdio)
            self._adopt(plan, pid)

    def _connect(self, plan: RankPlan, closing: contextlib.ExitStack) -> Stdio:
        reset_state(self._node.spec, plan)
        self._connected[plan.rank], stdio = self._wiring.connect(plan, closing)
        return stdio

    def _adopt(self, plan: RankPlan, pid: int) -> None:
        node, rank = self._node, self._connected[plan.rank]

        def on_exit(code: int, usage: resource.struct_rusage) -> None:
            rank.on_exit(code, usage)
            node.journal.rank_ended(rank.state())
            self._running -= 1
            self._failed |= code != 0 and not rank.sent

        rank.process = node.tree.adopt(pid, on_exit)
        self._ranks.append(rank)
        self._running += 1
        node.journal.note("start", rank=plan.rank, pid=pid)
        node.console.debug(f"rank {plan.rank} is pid {pid}")
        if node.orders.suspended:
            send_signal(rank.process, signal.SIGSTOP)

    def _await_end(self) -> None:
        node = self._node
        watchdog = Watchdog(node, self._audience.hung) if node.spec.watches_for_hangs else None
        node.loop.run_until(lambda: self._reason_to_stop() or self._failed or not self._running)
        if watchdog:
            watchdog.cancel()

    def _await_true_cause(self) -> None:
        """The first rank to exit may be a victim. Stopping the rest now would hide the cause."""
        began = time.monotonic()
        while not self._reason_to_stop():
            ranks = [rank.state() for rank in self._ranks]
            left = began + doubt(ranks, self._rounds.has_peers) - time.monotonic()
            if left <= 0:
                return
            self._node.tree.await_change(left, unless=self._reason_to_stop)

    def _let_leftovers_finish(self) -> None:
        node = self._node
        deadline = time.monotonic() + node.spec.linger
        while not node.tree.is_empty() and not self._reason_to_stop():
            if time.monotonic() >= deadline:
                left = ", ".join(f"{p.name} (pid {p.pid})" for p in node.tree.members()[:8])
                node.console.info(f"stopping what the ranks left behind: {left}")
                return
            node.tree.await_change(deadline - time.monotonic(), unless=self._reason_to_stop)
