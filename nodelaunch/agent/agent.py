"""A node's agent. control/lifecycle.py decides what it does next, and this carries that out."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import partial

from nodelaunch.agent.attempt import LocalAttempt
from nodelaunch.agent.setup import JobSetup
from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.causes import Cause, status_for
from nodelaunch.control.lifecycle import (
    Exit,
    GetReady,
    Leave,
    Lifecycle,
    RunRanks,
    Step,
    WriteAlone,
)
from nodelaunch.control.news import News, RankState
from nodelaunch.control.snapshotmessages import Offered, Replicated, Saved, Written
from nodelaunch.diagnose.blame import fates
from nodelaunch.diagnose.feature import Diagnosis
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.record.feature import Records
from nodelaunch.record.plans import describe_versions
from nodelaunch.snapshot.feature import Snapshots
from nodelaunch.spec.rendezvous import given_node_rank
from nodelaunch.spec.secrets import redact_fields
from nodelaunch.system.feature import Feature, RanksReplier
from nodelaunch.system.keptpackage import keep_package
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime, describe_survivors
from nodelaunch.system.signals import cause_now
from nodelaunch.transport.link import Link
from nodelaunch.warm.caches import CompileCaches
from nodelaunch.warm.starts import ColdStarts, choose_starts

_WAIT_INTERVAL = 0.5  # How often an idle agent says what it waits for, and tends its standbys.
# These hold nothing that a rank has printed, and are too frequent to be searched for secrets.
_WITHOUT_OUTPUT = on.Beat | on.Joined | Saved | Replicated | Offered | Written


class Agent:
    def __init__(self, job: JobSetup, runtime: Runtime, link: Link) -> None:
        self._job, self._runtime, self._link = job, runtime, link
        self._signals, clocks = runtime.signals, (time.monotonic(), time.time())
        self._lifecycle = Lifecycle(job.name, job.spec, job.rendezvous, link, self._send, clocks)
        self._records = Records(job, runtime, self.pass_on)
        self._diagnosis = Diagnosis(job, runtime, self.report)
        self._snapshots = Snapshots(
            job, runtime, lambda: job.snapshot_folders, self._records.run.note, self.report
        )
        self._caches = CompileCaches(job, runtime, self._records.run.note, self.report)
        self.features: list[Feature] = [
            self._snapshots,
            self._diagnosis,
            self._caches,
            self._records,
        ]
        self._standbys = ColdStarts()
        self._number = -1  # Of the latest attempt that has started on this node.
        self._ranks: Sequence[Rank] = ()  # Of that attempt.
        self._last: Outcome | None = None  # Of the last attempt that ran on this node.
        self._signal_replier = RanksReplier(self.report)
        self._awaited = ""  # What the user was last told that this agent waits for.
        self._is_beating = False

    def run(self) -> int:
        self._join()
        with self._leaving_on_error():
            self._standbys = choose_starts(self._job, self._runtime, self._records.run.note)
            self._snapshots.share_memory_with(self._standbys)
            self._caches.on_fetched = self._standbys.expect_compiling
        while not isinstance(step := self._await_step(), Exit):
            with self._leaving_on_error():
                match step:
                    case GetReady(prepare):
                        self._get_ready(prepare)
                    case RunRanks(number, start):
                        self._run_ranks(number, start)
                    case Leave():
                        self._standbys.close()
                    case WriteAlone(with_unconfirmed):
                        self._snapshots.write_alone(with_unconfirmed)
        return self._exit(step)

    def _join(self) -> None:
        job, world = self._job, self._job.world
        job.describe(self._runtime.launchers)
        self._link.open(self)
        joined = on.Joined(
            world.host,
            given_node_rank(job.spec, world),
            ranks=len(world.local_ranks),
            limits=job.rendezvous.limits(job.spec),
            first_rank=world.first_rank,
            versions=describe_versions(job.machine),
        )
        self.report(joined)
        self._signals.listen(self._on_stop_signal, self._on_signal)
        for feature in self.features:
            feature.start()
        if self._link.needs_beats or any(feature.needs_beats for feature in self.features):
            self._start_beating()

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            self._lifecycle.on_crash(cause_now("launch", error.status, str(error)))
        except OSError as error:
            self._lifecycle.on_crash(cause_now("launch", LAUNCH_FAILED, f"cannot go on: {error}"))
        self._stop_if_leaving()

    def _await_step(self) -> Step:
        lifecycle, due = self._lifecycle, 0.0
        while True:
            step = lifecycle.next_step(
                now := time.monotonic(), self._snapshots, self._signals.hurry
            )
            if step is not None:
                return step
            if now < due:
                self._runtime.loop.step(due)
            else:
                due = now + _WAIT_INTERVAL
                with self._leaving_on_error():
                    self._while_waiting()

    def _while_waiting(self) -> None:
        lifecycle = self._lifecycle
        if lifecycle.is_spare:
            keep_package()
            self._standbys.tend_as_spare()
            if lifecycle.heartbeat.is_in_doubt:
                self._diagnosis.check_ahead(unless=lambda: lifecycle.must_exit)
        if (awaited := lifecycle.describe_wait()) and awaited != self._awaited:
            self._awaited = awaited
            self._runtime.console.info(f"waiting for {awaited}")

    # The steps

    def _get_ready(self, prepare: do.Prepare | None) -> None:
        job, runtime, lifecycle = self._job, self._runtime, self._lifecycle

        def must_exit() -> bool:
            return lifecycle.must_exit

        if prepare:
            self._records.on_restart(prepare)
            runtime.console.trim()
            runtime.loop.run_until(must_exit, prepare.pause)
        fault, problem = self._diagnosis.check_node(unless=must_exit)
        result: on.Ready | on.Unfit
        if problem:
            if job.rendezvous.assigns_ranks and not lifecycle.is_unfit:
                runtime.console.warning(f"{problem}; this node stays out until it passes")
            result = on.Unfit(lifecycle.attempt, problem)
        else:
            port = job.claim_port() if job.rendezvous.assigns_ranks else 0
            result = on.Ready(lifecycle.attempt, port, fault)
        lifecycle.on_checked(result, time.monotonic())

    def _run_ranks(self, number: int, start: do.Start) -> None:
        job, runtime, lifecycle = self._job, self._runtime, self._lifecycle
        interruption = partial(lifecycle.interruption, job.world.host)
        plan = job.begin_attempt(number, start)
        attempt = LocalAttempt(job, runtime, self._records.run, self._standbys, plan, interruption)
        self._number, self._ranks, self._awaited = number, attempt.ranks, ""
        self.report(on.Started(number))
        for feature in self.features:
            feature.begin_attempt(plan, start, attempt.ranks)
        attempt.start()
        self._diagnosis.watch(number, attempt.ranks, lambda: attempt.first_output)

        own = attempt.await_end(self._last)
        began = time.monotonic()
        if own and own.kind == "rank":  # Its traceback may have come long before its exit.
            began -= time.time() - own.time
        if reason := own or interruption():
            self.report(on.Stopping(number, own, time.monotonic() - began))
        has_failed = bool(reason and reason.is_failure and not self._signals.stop)
        stacks = self._diagnosis.on_failure(own, interruption()) if has_failed else ()

        waited = self._await_last_save(attempt) if reason or self._signals.stop else 0
        self._last = outcome = attempt.stop(lambda: max(lifecycle.grace() - waited, 0))
        if not (reason or self._signals.stop):  # --fail_on can match a last line with no end.
            own = outcome.cause
        job.end_attempt(plan)
        for feature in self.features:
            feature.end_attempt(outcome)
        if outcome.survivors:
            runtime.console.error(describe_survivors(outcome.survivors))
            why = f"processes on {job.world.host} have outlived SIGKILL"
            self._signals.end_job(cause_now("launch", LAUNCH_FAILED, why))
        symptoms = self._diagnosis.symptoms(lambda: lifecycle.must_exit) if has_failed else ()
        stopped = on.Stopped(
            number,
            succeeded=not outcome.cause,
            cause=own,
            age=time.monotonic() - began,
            fates=fates(outcome.ranks, outcome.cause),
            stacks=stacks,
            symptoms=symptoms,
            work=self._diagnosis.work(outcome),
        )
        self._records.on_stopped(stopped)
        lifecycle.on_stopped(stopped, outcome.cause)

    def _await_last_save(self, attempt: LocalAttempt) -> float:
        """It may take half of the grace. Returns the seconds that it has taken."""
        lifecycle, signals, began = self._lifecycle, self._signals, time.monotonic()

        def is_over() -> bool:
            can_save = attempt.is_whole and not (signals.hurry or signals.suspended)
            return not (can_save and lifecycle.awaits_snapshot)

        self._snapshots.before_stop(is_over, lifecycle.grace() / 2)
        return time.monotonic() - began

    def _exit(self, exit: Exit) -> int:
        runtime, finish = self._runtime, exit.finish
        if not exit.has_snapshot_status:
            finish = finish._replace(snapshots=self._snapshots.own_status())
        if runtime.tree.kill() and not finish.cause:
            why = "the ranks succeeded, but left a process behind"
            finish = finish._replace(cause=cause_now("launch", LAUNCH_FAILED, why), speaker="")
        for feature in self.features:
            feature.finish(exit._replace(finish=finish))
        runtime.writer.finish(self._signals)
        exited = redact_fields(on.Exited(finish.cause, exit.is_decided), self._job.machine.environ)
        self._link.close(self._lifecycle.number(exited), succeeded=not finish.cause)
        for feature in self.features:
            feature.close()
        runtime.writer.finish(self._signals)
        runtime.tree.helpers.clear()  # Their work is done, so they are killed with the rest.
        if not (self._last and self._last.survivors):  # Those have already been waited for.
            runtime.tree.kill()
        return status_for(finish.cause)

    # From the link

    def on_order(self, order: do.Order) -> None:
        if not self._lifecycle.on_order(order, time.monotonic()):
            return
        self._stop_if_leaving()
        match order.command:
            case do.Signal(signum):
                self._signals.obey(signum)
            case do.SignalRanks(request, signum) if order.attempt == self._number:
                if self._signal_replier.is_new(request):
                    self._signal_replier.reply(request, map(RankState, self._signal_ranks(signum)))
        for feature in self.features:
            feature.on_order(order)

    def on_news(self, news: News) -> None:
        self._records.on_news(news)

    def on_finish(self, finish: do.Finish) -> None:
        self._lifecycle.finish = self._lifecycle.finish or finish

    def on_link_lost(self, why: str, status: int) -> None:
        self._lifecycle.on_link_lost(cause_now("launch", status, why))
        self._stop_if_leaving()

    # To the link

    def report(self, event: on.AgentEvent) -> None:
        self._lifecycle.report(event)

    def pass_on(self, asked: on.Asked) -> None:
        """The answer needs fresh measurements, and may need ticks, so the agent beats from now."""
        self._start_beating()
        self.report(self._diagnosis.beat())
        self.report(asked)

    def _send(self, report: on.Report) -> None:
        if self._job.has_peers and not isinstance(report.event, _WITHOUT_OUTPUT):
            report = report._replace(event=redact_fields(report.event, self._job.machine.environ))
        self._link.send(report)

    def _start_beating(self) -> None:
        if not self._is_beating:
            self._is_beating = True
            self._runtime.loop.after(self._job.rendezvous.beat, self._beat)

    def _beat(self) -> None:
        loop, beat = self._runtime.loop, self._job.rendezvous.beat
        loop.after(beat, self._beat)
        self._count_silence()
        if 0 <= (left := self._lifecycle.lease_left) < beat:
            loop.after(left, self._count_silence)  # A spare waits for the lease, so end it on time.
        self.report(self._diagnosis.beat())

    def _count_silence(self) -> None:
        self._lifecycle.count_silence(time.monotonic())
        self._stop_if_leaving()

    # Signals

    def _stop_if_leaving(self) -> None:
        """Everything that waits, here and in the features, gives up once `signals.stop` is set."""
        if cause := self._lifecycle.exit_cause:
            self._signals.end_job(cause, self._lifecycle.exit_signal)

    def _on_stop_signal(self, cause: Cause) -> None:
        for feature in self.features:
            feature.hurry()
        self._lifecycle.leave(cause)

    def _on_signal(self, signum: int) -> None:
        if signum in self._signals.forwarded:
            self._signal_ranks(signum)

    def _signal_ranks(self, signum: int) -> list[int]:
        """Returns the ranks that have got it."""
        if signum in self._signals.forwarded:
            for feature in self.features:
                feature.hurry()
        running = [rank for rank in self._ranks if not rank.end]
        for rank in running:
            rank.forward(signum)
        return [rank.plan.rank for rank in running]
