"""One attempt: start a plan's ranks, wait for a reason to end, and leave nothing running."""

from __future__ import annotations

import collections
import contextlib
import resource
import signal
import time
from collections.abc import Callable

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.memory import read_memory
from nodelaunch.node.audience import Audience
from nodelaunch.node.kernel import send_signal
from nodelaunch.node.loop import never
from nodelaunch.node.node import Node
from nodelaunch.node.ports import is_taken
from nodelaunch.node.rank import Rank
from nodelaunch.node.rounds import Rounds
from nodelaunch.node.spawn import reserved_descriptors
from nodelaunch.node.standby import Standby
from nodelaunch.node.standbys import Standbys
from nodelaunch.node.starting import rank_environment, reset_state, start_program
from nodelaunch.node.stopping import stop_tree
from nodelaunch.node.watchdog import Watchdog
from nodelaunch.node.wiring import Wiring
from nodelaunch.plan.ranks import Plan, RankPlan
from nodelaunch.report.blame import blame, blame_stuck, time_to_await_cause
from nodelaunch.report.explain import Evidence, explain
from nodelaunch.report.outcome import Cause, Outcome

_LEAD = 0.1


class Supervisor:
    def __init__(
        self, node: Node, plan: Plan, rounds: Rounds, audience: Audience, standbys: Standbys
    ) -> None:
        self._node, self._plan, self._rounds, self._standbys = node, plan, rounds, standbys
        self._audience = audience
        self._wiring = Wiring(node)
        self._ranks: list[Rank] = []
        self._unstarted = collections.deque(plan.ranks)
        self._running = self._warm = 0
        self._failed = False
        self._cause: Cause | None = None  # a reason of our own to end, other than a failed rank

    def run(self, last: Outcome | None) -> Outcome:
        node, started = self._node, time.time()
        node.journal.planned(self._plan)
        memory_before = read_memory()
        node.attempt, node.ranks = self._plan.attempt.number, self._ranks
        node.end_attempt = self._end_attempt
        self._start_ranks(lambda: self._standbys.prepare(self._plan.ranks, self._reason_to_stop))
        self._await_end(last, launched=time.time())
        noticed, progress = time.time(), node.progress_at()
        last_progress = progress and noticed - (time.monotonic() - progress)
        self._standbys.catch_up()
        memory_before = self._standbys.without_own_kills(memory_before)
        evidence = Evidence(self._plan.world, memory_before, read_memory())
        if self._failed:
            self._await_true_cause()
        elif not self._reason_to_stop():
            self._let_leftovers_finish()

        cause = self._settle_cause(evidence)
        self._rounds.ending(cause)
        self._audience.ending(cause)
        self._wiring.keep_moving()
        survivors = stop_tree(node, self._ranks, self._rounds.grace)
        self._wiring.close()
        return Outcome(
            cause=cause,
            ranks=tuple(rank.state() for rank in self._ranks),
            survivors=tuple(survivors),
            started=started,
            ended=time.time(),
            attempt=self._plan.attempt.number,
            first_output=self._wiring.first_output,
            last_progress=last_progress,
            noticed=noticed,
        )

    def _settle_cause(self, evidence: Evidence) -> Cause | None:
        """Nothing that comes later replaces it."""
        cause, ends = self._reason_to_stop(), [rank.state() for rank in self._ranks]
        if self._failed and not (self._cause or self._node.orders.stop):
            own = blame(ends)
            cause = cause if cause and (own.secondhand or cause.time < own.time) else own
        if cause and cause.secondhand:  # the victims may all be on other nodes
            cause = blame_stuck(ends, cause)
        if cause and cause is not self._rounds.interruption:
            cause = explain(cause, ends, evidence)
        return cause

    def _end_attempt(self, cause: Cause) -> None:
        self._cause = self._cause or cause

    def _reason_to_stop(self) -> Cause | None:
        return self._cause or self._node.orders.stop or self._rounds.interruption

    def _must_end(self) -> bool:
        return bool(
            self._reason_to_stop() or self._failed or not (self._running or self._unstarted)
        )

    def _start_ranks(self, prepare: Callable[[], object] = never) -> None:
        try:
            with reserved_descriptors():
                prepare()
                while self._unstarted:
                    self._node.loop.step()  # thousands of starts must not hold up a signal
                    if self._must_end():
                        break
                    self._start_rank(self._unstarted.popleft())
        except LaunchError as error:
            self._cause = Cause.now("launch", error.status, str(error))
        except OSError as error:
            why = f"cannot start local rank {len(self._ranks)}: {error.strerror}"
            hint = "check the limits on processes and open files (ulimit -u, ulimit -n)"
            self._cause = Cause.now("launch", LAUNCH_FAILED, f"{why}; {hint}")
        self._node.describe()

    def _start_rank(self, plan: RankPlan) -> None:
        node, standby = self._node, self._standbys.take(plan)
        reset_state(node.spec, plan)
        settings = ["record"] * self._standbys.enabled
        environ = rank_environment(node.spec, plan, node.machine.environ, *settings)
        with contextlib.ExitStack() as closing:
            rank, stdio = self._wiring.connect(plan, closing, standby.outputs if standby else None)
            start = standby.promote if standby else start_program
            self._adopt(rank, start(plan, environ, stdio), standby)
        if standby and plan.rank == 0 and self._unstarted and self._standbys.has_torch(standby):
            self._give_lead(int(plan.env["MASTER_PORT"]))

    def _give_lead(self, port: int) -> None:
        """A rank that comes before rank 0's store listens sleeps for about a second, which is
        several times the rest of a warm restart.
        """
        deadline = time.monotonic() + _LEAD
        while time.monotonic() < deadline and not is_taken(port):
            self._node.loop.step(time.monotonic() + 0.002)

    def _adopt(self, rank: Rank, pid: int, standby: Standby | None) -> None:
        node = self._node

        def on_exit(code: int, usage: resource.struct_rusage) -> None:
            self._running -= 1
            if standby:
                standby.line.read()
            if standby and not standby.is_rank and not rank.sent:  # no failure of the job's
                self._ranks.remove(rank)
                self._unstarted.append(rank.plan)
                self._warm -= 1
                return
            rank.on_exit(code, usage)
            node.journal.rank_ended(rank.state())
            self._failed |= code != 0 and not rank.sent

        rank.process = node.tree.adopt(pid, on_exit)
        self._ranks.append(rank)
        self._running += 1
        self._warm += bool(standby)
        node.journal.note("start", rank=rank.plan.rank, pid=pid, warm=bool(standby))
        node.console.debug(f"rank {rank.plan.rank} is pid {pid}")
        if node.orders.suspended:
            send_signal(rank.process, signal.SIGSTOP)

    def _await_end(self, last: Outcome | None, launched: float) -> None:
        """`last` is the attempt that this one recovers from."""
        import shutil  # noqa: F401  # for the clean-up: now it delays neither the ranks nor the exit

        node, wiring = self._node, self._wiring
        watchdog = Watchdog(node, self._audience.hung) if node.spec.watches_for_hangs else None

        def has_work() -> object:
            return self._must_end() or self._unstarted or (last and wiring.first_output)

        while True:
            if last and (wiring.first_output or self._must_end()):
                node.journal.recovered(last, self._plan, launched, wiring.first_output, self._warm)
                last = None
            if self._must_end():
                break
            if self._unstarted:
                self._start_ranks()
            node.loop.run_until(has_work, self._standbys.tend(self._plan, self._must_end))
        if watchdog:
            watchdog.cancel()

    def _await_true_cause(self) -> None:
        """The first rank to exit may be a victim. Stopping the rest now would hide the cause."""
        began = time.monotonic()
        while not self._reason_to_stop():
            ranks = [rank.state() for rank in self._ranks]
            left = began + time_to_await_cause(ranks, self._rounds.has_peers) - time.monotonic()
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
