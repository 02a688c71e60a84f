"""One attempt: start a plan's ranks, wait for a reason to end, and leave nothing running."""

from __future__ import annotations

import collections
import contextlib
import resource
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nodelaunch.agent.setup import JobSetup
from nodelaunch.agent.stopping import stop_ranks
from nodelaunch.agent.wiring import Wiring
from nodelaunch.control.causes import Cause
from nodelaunch.diagnose.blame import blame, blame_stuck, time_to_await_cause
from nodelaunch.diagnose.explain import FailureContext, explain
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.record.runrecord import RunRecord
from nodelaunch.spec.plan import Plan, RankPlan
from nodelaunch.system.keptpackage import keep_package
from nodelaunch.system.loop import never
from nodelaunch.system.memory import read_memory
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.signals import cause_now
from nodelaunch.system.spawn import Stdio, reserved_descriptors
from nodelaunch.system.starting import rank_environment, reset_state, start_program
from nodelaunch.system.tree import send_signal
from nodelaunch.system.wrapper import Wrapped
from nodelaunch.warm.starts import ColdStarts

if TYPE_CHECKING:
    from nodelaunch.warm.standby import Standby


class LocalAttempt:
    """Call `start`, `await_end` and `stop`, in that order."""

    def __init__(
        self,
        job: JobSetup,
        runtime: Runtime,
        record: RunRecord,
        standbys: ColdStarts,
        plan: Plan,
        interruption: Callable[[], Cause | None],
    ) -> None:
        """`interruption` gives the coordinator's reason to end the attempt, once there is one."""
        self._job, self._runtime, self._record, self._standbys = job, runtime, record, standbys
        self._plan, self._interruption = plan, interruption
        self._wiring = Wiring(job, runtime)
        self.ranks: list[Rank] = []
        self._unstarted = collections.deque(plan.ranks)
        self._running = self._warm = 0
        self._failed = False
        self._cannot_start: Cause | None = None
        self._interrupted: Cause | None = None
        self._outcome = Outcome(None, (), (), time.time(), 0, plan.attempt.number)
        self._memory_before = read_memory()

    @property
    def first_output(self) -> float:
        return self._wiring.first_output

    @property
    def is_whole(self) -> bool:
        """Whether every rank still runs, and none has shown a fault."""
        return self._running == len(self._plan.ranks) and not self._wiring.bad_output

    def start(self) -> None:
        self._record.planned(self._plan)
        self._start_ranks(lambda: self._standbys.prepare(self._plan.ranks, self._reason_to_stop))

    def await_end(self, last: Outcome | None) -> Cause | None:
        """Wait for a reason to stop. Returns the cause if it arose on this node, and else None.
        `last` is the attempt before this one, from which the time of the recovery is recorded.
        """
        self._supervise(last, launched=time.time())
        noticed, progress = time.time(), max((r.progress_at() for r in self.ranks), default=0)
        last_progress = progress and noticed - (time.monotonic() - progress)
        self._standbys.catch_up()
        memory_before = self._standbys.without_own_kills(self._memory_before)
        evidence = FailureContext(self._plan.world, memory_before, read_memory())
        if self._failed and not self._wiring.bad_output:
            self._await_true_cause()
        elif not (self._reason_to_stop() or self._wiring.bad_output):
            self._let_leftovers_finish()
        reason, own = self._reason_to_stop(), self._find_own_cause(evidence)
        self._outcome = self._outcome._replace(
            cause=own or reason,
            last_progress=last_progress,
            noticed=noticed,
            failed=max(own.time, self._outcome.started) if own and own.kind == "rank" else noticed,
        )
        return own

    def stop(self, grace: Callable[[], float]) -> Outcome:
        self._wiring.keep_moving()
        survivors = stop_ranks(self._runtime, self.ranks, grace, self._job.spec)
        self._wiring.close()
        return self._outcome._replace(
            cause=self._outcome.cause or self._wiring.bad_output,  # --fail_on may match only now.
            ranks=tuple(rank.state() for rank in self.ranks),
            survivors=tuple(survivors),
            ended=time.time(),
            first_output=self._wiring.first_output,
        )

    def _find_own_cause(self, evidence: FailureContext) -> Cause | None:
        ends, other = [rank.state() for rank in self.ranks], self._interrupted
        if self._cannot_start or self._runtime.signals.stop:
            return self._cannot_start
        own, bad = blame(ends) if self._failed else None, self._wiring.bad_output
        if bad and not (own and not own.secondhand and own.time < bad.time):
            return bad._replace(pid=next((end.pid for end in ends if end.rank == bad.rank), None))
        if not own and other and other.secondhand:
            if other.kind != "rank":  # The coordinator was lost.
                return other
            own = blame_stuck(ends, other)  # Those that it has brought down may be on other nodes.
        return explain(own, ends, evidence) if own and own is not other else None

    def _reason_to_stop(self) -> Cause | None:
        self._interrupted = self._interrupted or self._interruption()
        return self._cannot_start or self._runtime.signals.stop or self._interrupted

    def _must_end(self) -> bool:
        has_failed = self._failed or self._wiring.bad_output
        return bool(self._reason_to_stop() or has_failed or not (self._running or self._unstarted))

    def _start_ranks(self, prepare: Callable[[], object] = never) -> None:
        try:
            with reserved_descriptors():
                prepare()
                while self._unstarted:
                    self._runtime.loop.step()  # Thousands of starts must not hold up a signal.
                    if self._must_end():
                        break
                    self._start_rank(self._unstarted.popleft())
        except LaunchError as error:
            self._cannot_start = cause_now("launch", error.status, str(error))
        except OSError as error:
            why = f"cannot start local rank {len(self.ranks)}: {error.strerror}"
            hint = "check the limits on processes and open files (ulimit -u, ulimit -n)"
            self._cannot_start = cause_now("launch", LAUNCH_FAILED, f"{why}; {hint}")
        self._describe()

    def _describe(self) -> None:
        self._job.describe(self._runtime.launchers, [rank.live for rank in self.ranks])

    def _start_rank(self, plan: RankPlan) -> None:
        job, standby = self._job, self._standbys.take(plan)
        reset_state(job.spec, plan)
        with contextlib.ExitStack() as closing:
            rank, stdio = self._wiring.connect(plan, closing, standby.outputs if standby else None)
            pid = standby.promote(plan, stdio) if standby else self._start_cold(plan, stdio)
            self._adopt(rank, pid, standby)

    def _start_cold(self, plan: RankPlan, stdio: Stdio) -> int:
        job, settings = self._job, ["record"] if self._standbys.enabled else []
        environ = rank_environment(job.spec, plan, job.machine.environ, *settings)
        return start_program(plan, environ, stdio)

    def _adopt(self, rank: Rank, pid: int, standby: Standby | None) -> None:
        runtime = self._runtime

        def on_exit(code: int, usage: resource.struct_rusage | None = None) -> None:
            self._running -= 1
            if standby:
                standby.line.read()
            if standby and not standby.is_rank and not rank.sent:
                # The standby has died before it ran the script, so the rank is started afresh.
                self.ranks.remove(rank)
                self._unstarted.append(rank.plan)
                self._warm -= 1
                return
            rank.on_exit(code, usage, may_read_files=not runtime.writer.is_silent_for(1))
            self._record.rank_ended(rank.state())
            self._failed |= code != 0 and not rank.sent

        if rank.plan.is_below_wrapper:
            rank.wrapped = Wrapped(
                runtime, rank.plan, pid, on_exit, rank.stderr_and_signals, self._describe
            )
        rank.child = rank.wrapped.wrapper if rank.wrapped else runtime.tree.adopt(pid, on_exit)
        self.ranks.append(rank)
        self._running += 1
        self._warm += bool(standby)
        self._record.note("start", rank=rank.plan.rank, pid=pid, warm=bool(standby))
        runtime.console.debug(f"rank {rank.plan.rank} is pid {pid}")
        if runtime.signals.suspended:
            send_signal(rank.process, signal.SIGSTOP)

    def _supervise(self, last: Outcome | None, launched: float) -> None:
        keep_package()
        wiring = self._wiring

        def has_work() -> object:
            return self._must_end() or self._unstarted or (last and wiring.first_output)

        while True:
            if last and (wiring.first_output or self._must_end()):
                self._record.recovered(last, self._plan, launched, wiring.first_output, self._warm)
                last = None
            if self._must_end():
                break
            if self._unstarted:
                self._start_ranks()
            self._runtime.loop.run_until(
                has_work, self._standbys.tend(self._plan, self.ranks, self._must_end)
            )

    def _await_true_cause(self) -> None:
        """The first rank to exit may be a victim. Stopping the rest now would hide the cause."""
        began = time.monotonic()
        while not self._reason_to_stop():
            ranks = [rank.state() for rank in self.ranks]
            left = began + time_to_await_cause(ranks, self._job.has_peers) - time.monotonic()
            if left <= 0:
                return
            self._runtime.tree.await_change(left, unless=self._reason_to_stop)

    def _let_leftovers_finish(self) -> None:
        runtime = self._runtime
        deadline = time.monotonic() + self._job.spec.linger
        while not runtime.tree.is_empty() and not self._reason_to_stop():
            if time.monotonic() >= deadline:
                wrappers = [rank.child.pid for rank in self.ranks if rank.has_wrapper_left]
                if left := [f"{p.name} (pid {p.pid})" for p in runtime.tree.members(wrappers)[:8]]:
                    runtime.console.info(f"stopping what the ranks left behind: {', '.join(left)}")
                return
            runtime.tree.await_change(deadline - time.monotonic(), unless=self._reason_to_stop)
