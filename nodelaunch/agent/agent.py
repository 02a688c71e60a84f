"""A node's agent: it tells the coordinator what happens here, and does what it is told."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from nodelaunch.agent.attempt import LocalAttempt
from nodelaunch.agent.checkups import Checkups
from nodelaunch.agent.coldstarts import ColdStarts
from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.journal import Journal
from nodelaunch.agent.operations import Operations
from nodelaunch.agent.progress import ProgressMeter
from nodelaunch.control.agentstate import AgentState
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.monitors.health import check_health
from nodelaunch.output.results import leave_result, leave_termination_message
from nodelaunch.plan.ranks import Plan
from nodelaunch.plan.rendezvous import given_node_rank
from nodelaunch.protocol import commands as do
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.evidence import Stack
from nodelaunch.protocol.operating import Answer, Asked, News, Survey
from nodelaunch.protocol.snapshots import (
    SOCKET,
    Account,
    Baseline,
    Commit,
    Offered,
    Prune,
    Resume,
    Saved,
    WantsToLeave,
    Written,
)
from nodelaunch.report import text
from nodelaunch.report.hang import needs_records
from nodelaunch.report.hosts import describe_fault
from nodelaunch.report.narrator import Narrator
from nodelaunch.report.outcome import Outcome
from nodelaunch.report.secrets import redact_fields
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.channel import listen
from nodelaunch.system.keptpackage import keep_package
from nodelaunch.transport.link import Link, OnOrder

if TYPE_CHECKING:
    from nodelaunch.agent.snapshots import SnapshotHolder

_CHECKUP_WAIT = 2.0  # for the cause's sake. A slower answer comes with Ready
_RECORDS_WAIT = 10.0
_WRITE_ALONE_AFTER = 3.0  # a scheduler gives a stopped job only seconds, coordinator or not


class Agent:
    def __init__(self, job: NodeJob, runtime: Runtime, connect: Callable[[OnOrder], Link]) -> None:
        self._job, self._runtime, self._signals = job, runtime, runtime.signals
        self._has_driver = bool(job.driver and not job.store)  # which then tells the user
        name = job.driver.token if job.driver and self._has_driver else job.id
        self.state = AgentState(name, job.rendezvous)
        self._journal = Journal(job.log_folder, runtime.writer, job.machine.environ)
        self._narrator = Narrator(job.spec, job.typed)
        self._standbys = ColdStarts()
        self._attempt: LocalAttempt | None = None
        self._holder: SnapshotHolder | None = None  # once a rank has asked for snapshots
        self._world, self._baseline = job.world, Baseline()  # of the latest attempt
        self._meter: ProgressMeter | None = None
        self._last: Outcome | None = None  # of the last attempt that ran here
        self._unsettled: Outcome | None = None  # the same, until the coordinator gives its cause
        self._done_with = self._ready_for = self._collecting = -1
        self._recheck_at = 0.0  # of the health, while this node is unfit
        self._awaited = ""  # what we last said that we wait for
        self._examined: tuple[int, int] | None = None  # the attempt and the rank
        self._checkups = Checkups(job, runtime)
        self._is_beating, self._heard_at = False, time.monotonic()
        self._operations = Operations(job, runtime, self._pass_on, self._send)
        self._link = connect(self._on_order)

    def run(self) -> int:
        job, runtime, world = self._job, self._runtime, self._job.world
        job.describe(runtime.launchers)
        limits, node_rank = job.rendezvous.limits(job.spec), given_node_rank(job.spec, world)
        ranks = len(world.local_ranks)
        joined = on.Joined(world.host, node_rank, ranks, limits, first_rank=world.first_rank)
        self._send(joined._replace(versions=text.describe_versions(job.machine)))
        self._signals.listen(self._leave, self._forward)
        if job.driver or job.store or job.spec.samples_collectives or self._operations.is_watched:
            self._start_beating()
        if job.store and job.state_folder and not job.driver:
            from nodelaunch.monitors.stackrequests import take_requests

            take_requests(job.state_folder, runtime.loop, lambda: self._send(on.StacksAsked()))
        is_orderly = False
        try:
            self._standbys = self._keep_standbys()
            self._take_part()
            self._standbys.close()
            is_orderly = True
        except LaunchError as error:
            self._give_up(str(error), error.status)
        except OSError as error:
            self._give_up(f"cannot go on: {error}")
        return self._exit(self._hand_over_snapshots(is_orderly))

    def _keep_standbys(self) -> ColdStarts:
        if not (self._job.spec.wants_standbys or self._job.spec.preload):
            return ColdStarts()
        from nodelaunch.agent.standbys import Standbys

        return Standbys(self._job, self._runtime, self._journal)

    # Between attempts

    def _take_part(self) -> None:
        state = self.state
        while not self._is_over():
            if self._is_called():
                self._done_with = self._ready_for = state.attempt
                if state.start and not state.must_stop(state.attempt):
                    self._run_attempt(state.start)
                else:  # it has ended before we saw it begin
                    self._send(on.Stopped(state.attempt))
            elif state.attempt > self._ready_for or 0 < self._recheck_at <= time.monotonic():
                self._get_ready()
            else:
                self._wait()

    def _is_over(self) -> bool:
        return bool(self.state.finish or self._signals.stop)

    def _is_called(self) -> bool:
        state = self.state
        return state.attempt > self._done_with and bool(state.start or state.stop)

    def _get_ready(self) -> None:
        job, runtime, state, spec = self._job, self._runtime, self.state, self._job.spec
        is_new, self._ready_for = state.attempt > self._ready_for, state.attempt
        ran, prepare = self._unsettled, state.prepare if is_new else None
        if not prepare and ran and ran.cause:  # we were cut off, and have missed the verdict
            prepare = do.Prepare(ran.cause, 0, False, 0, "")
        if prepare:
            self._settle(prepare.last)
            self._tell(self._narrator.restarting(prepare), prepare.speaker)
            runtime.console.trim()
            runtime.loop.run_until(self._is_over, prepare.pause)
        if not (ran and ran.cause and ran.cause.is_failure):  # a failure has had its checkup
            self._checkups.begin()
        # Only where the coordinator has a choice of nodes is the answer worth a wait.
        patience = math.inf if job.rendezvous.assigns_ranks else 0
        fault = describe_fault(self._checkups.symptoms(self._is_over, patience))
        if ran and job.machine.gpus and spec.gpu_free_timeout and not self._checkups.is_stuck:
            from nodelaunch.monitors.gpumemory import await_gpu_memory

            pids, environ = [rank.pid for rank in ran.ranks], job.machine.environ
            await_gpu_memory(runtime, pids, environ, spec.gpu_free_timeout, self._is_over)
        if problem := not self._is_over() and check_health(
            spec, job.machine, runtime, self._is_over
        ):
            if job.rendezvous.assigns_ranks and not self._recheck_at:
                runtime.console.warning(f"{problem}; this node stays out until it passes")
            self._recheck_at = time.monotonic() + max(spec.grow_cooldown, job.rendezvous.beat)
            self._send(on.Unfit(self._ready_for, problem))
        elif not self._is_over():
            self._recheck_at, port = 0, job.claim_port() if job.rendezvous.assigns_ranks else 0
            self._send(on.Ready(self._ready_for, port, fault))

    def _wait(self) -> None:
        state, link, awaited = self.state, self._link, self.state.heartbeat.waiting_for
        if state.is_cut_off or not state.has_heard:
            trouble = link.trouble or ("no answer" if state.has_heard else "")
            awaited = trouble and f"{link.name} ({trouble})"
        elif state.heartbeat.is_running and not (state.start or self._recheck_at):
            awaited = "a place in the job, as a spare"
            keep_package()
            self._standbys.tend_as_spare()
        if awaited and awaited != self._awaited:
            self._awaited = awaited
            self._runtime.console.info(f"waiting for {awaited}")
        self._runtime.loop.run_until(
            lambda: self._is_over() or self._is_called() or state.attempt > self._ready_for, 0.5
        )

    # An attempt

    def _run_attempt(self, start: do.Start) -> None:
        job, runtime, number = self._job, self._runtime, self.state.attempt
        self._prepare_snapshots(start.baseline)
        plan = job.plan(number, start.restarts, start.place)
        self._send(on.Started(number))
        self._announce(plan)
        self._awaited, self._meter = "", None
        self._attempt = attempt = LocalAttempt(
            job, runtime, self._journal, self._standbys, plan, lambda: self._interruption(number)
        )
        self._world = plan.world
        if self._holder:
            self._holder.begin_attempt(number, self._baseline, plan.world, attempt.ranks)
        attempt.start()
        self._meter = meter = ProgressMeter(job, runtime, number, attempt.ranks)
        own = attempt.await_end(self._last)
        began = time.monotonic() - (time.time() - own.time if own and own.kind == "rank" else 0)
        if own or self.state.must_stop(number):
            self._send(
                on.Stopping(number, own, time.monotonic() - began, self._signals.is_out_of_time)
            )

        reason = own or self._interruption(number)
        is_failure = bool(reason and reason.is_failure and not self._signals.stop)
        if is_failure:
            self._checkups.begin(own.error if own else "")
        stacks = self._take_records(meter, [own, self._interruption(number)]) if is_failure else ()

        self._last = self._unsettled = outcome = attempt.stop(self._grace)
        own = own or (None if reason or self._signals.stop else outcome.cause)
        job.forget_attempt(plan)
        if self._holder:
            self._holder.end_attempt()
        if outcome.survivors:
            runtime.console.error(text.describe_survivors(outcome.survivors))
            self._give_up(f"processes on {job.world.host} have outlived SIGKILL")
        symptoms = self._checkups.symptoms(self._is_over, _CHECKUP_WAIT) if is_failure else ()
        fates, age = text.fates(outcome.ranks, outcome.cause), time.monotonic() - began
        stopped = on.Stopped(number, not outcome.cause, own, age, fates, outcome.timing)._replace(
            stacks=stacks,
            symptoms=tuple(symptoms),
            work=meter.work(outcome.first_output, outcome),
            is_out_of_time=self._signals.is_out_of_time,
        )
        self._narrator.stopped(job.world.host, stopped, time.time())
        self._send(stopped)

    def _take_records(self, meter: ProgressMeter, causes: list[Cause | None]) -> tuple[Stack, ...]:
        """Before the ranks are stopped, if they may show that another rank is to blame."""
        if not (cause := next((c for c in causes if c and needs_records(c)), None)):
            return ()
        taken: list[tuple[Stack, ...]] = []
        meter.take_stacks(taken.append, cause)
        self._runtime.loop.run_until(lambda: taken or self._signals.stop, _RECORDS_WAIT)
        return taken[0] if taken else ()

    def _announce(self, plan: Plan) -> None:
        job, console = self._job, self._runtime.console
        environ = {} if job.driver else job.machine.environ  # `run` logs no variable's value
        lines = text.describe_start(job.spec, plan, environ)
        for line in lines[:1] if self._last else lines:
            console.info(line)
        for warning in () if self._last else (*job.warnings, *plan.warnings):
            console.warning(warning)

    def _interruption(self, number: int) -> Cause | None:
        state, host = self.state, self._job.world.host
        if not state.must_stop(number):
            return None
        if state.stop and state.attempt == number:
            return state.stop.cause
        why = f"the other nodes took {host} for lost"
        if state.is_cut_off:
            why = f"on {host}, {self._link.name} has not answered for {state.heartbeat.lease:g} s"
        return Cause.now("membership", LAUNCH_FAILED, why)._replace(secondhand=True)

    def _grace(self) -> float:
        """Before a restart it is short, as the surviving ranks are mostly stuck in a collective."""
        state, spec = self.state, self._job.spec
        is_out_of_reach = self._link.is_broken or state.is_cut_off
        if self._signals.stop and not (is_out_of_reach and state.heartbeat.is_replaceable):
            return spec.grace
        if state.attempt > self._done_with:
            return 0
        if state.is_cut_off:
            return state.grace_when_left_behind(spec.restart_grace)
        is_short = self._signals.stop or (state.stop and not state.stop.has_full_grace)
        return spec.restart_grace if is_short else spec.grace

    def _settle(self, cause: Cause | None) -> None:
        if self._unsettled:
            self._journal.attempt_ended(self._unsettled._replace(cause=cause))
        self._unsettled = None

    # Snapshots

    def _prepare_snapshots(self, baseline: Baseline) -> None:
        job, self._baseline = self._job, baseline
        if job.spec.snapshot_dir and not job.snapshot_folders.job:
            job.snapshot_folders.claim(f"{baseline.job:x}")
        if job.state_folder and not os.path.exists(f"{job.state_folder}/{SOCKET}"):
            job.restore_state_folder()
            listen(job.state_folder, SOCKET, self._runtime.loop, self._on_snapshot_line)

    def _on_snapshot_line(self, line: socket.socket) -> None:
        from nodelaunch.agent.snapshots import SnapshotHolder

        if not self._holder and self._attempt:
            agent, ranks = self.state.agent, self._attempt.ranks
            self._holder = SnapshotHolder(
                self._job, self._runtime, self._journal, self._standbys, agent, self._send
            )
            self._holder.begin_attempt(self._done_with, self._baseline, self._world, ranks)
        if self._holder:
            self._holder.accept(line)

    def _note_resume(self, resume: Resume) -> None:
        copy = resume.snapshot.copy
        if resume.baseline and resume.baseline != self._baseline and (copy or resume.lost):
            self._baseline = resume.baseline
            fields = {"source": resume.whence, "steps_lost": resume.lost}
            self._journal.note(
                "resume", attempt=self._done_with, step=copy.step if copy else None, **fields
            )
        self._tell_once_for_all(self._narrator.resumed(resume))

    def _tell_once_for_all(self, notices: Iterable[do.Notice]) -> None:
        self._tell(notices, speaker="another" if self._world.node_rank else "")

    def _hand_over_snapshots(self, is_orderly: bool) -> Account:
        """Stay until the job's state is on disk, or the user has lost patience. The coordinator
        sees to that if it can be reached, and if this agent has told it of its ranks' end.
        """
        state, holder, loop = self.state, self._holder, self._runtime.loop

        def is_settled() -> bool:
            is_alone = state.is_cut_off or self._link.is_broken or not is_orderly
            return bool(state.finish or state.may_leave or is_alone or self._signals.hurry)

        if holder and holder.holds_state and not is_settled():
            self._send(WantsToLeave())
            while not is_settled():
                if self._is_called():
                    self._done_with = state.attempt
                    self._send(on.Stopped(state.attempt))
                heard = loop.run_until(
                    lambda: is_settled() or self._is_called(), _WRITE_ALONE_AFTER
                )
                if not (heard or holder.is_busy) and state.silence >= _WRITE_ALONE_AFTER:
                    holder.write_alone(with_unconfirmed=False)
        verdict = state.finish or state.may_leave
        if holder and not verdict:
            holder.write_alone(with_unconfirmed=True)
        if holder:
            loop.run_until(lambda: not holder.is_busy or self._signals.hurry)
        if verdict:
            return verdict.account
        return holder.own_account() if holder else Account()

    # The end

    def _give_up(self, why: str, status: int = LAUNCH_FAILED) -> None:
        self._signals.end_job(Cause.now("launch", status, why))

    def _exit(self, account: Account) -> int:
        job, runtime, verdict = self._job, self._runtime, self._verdict()
        finish, is_agreed = verdict._replace(account=account), verdict is self.state.finish
        self._settle(finish.last)
        for node in finish.dropped:
            if node.agent == self.state.agent and job.is_submitted:
                is_cause = node.agent in finish.sick
                from nodelaunch.agent.exclusion import mark_this_node

                mark_this_node(runtime.writer, job.machine.environ, node.why, is_cause)
        self._operations.finish()
        self._tell(self._narrator.finished(finish), finish.speaker)
        cause = finish.cause
        if runtime.tree.kill() and not cause:
            why = "the ranks succeeded, but left a process behind"
            cause = Cause.now("launch", LAUNCH_FAILED, why)
            runtime.console.error(why)
        self._journal.finish(job.run_id, job.machine.host, cause)
        leave_result(runtime.writer, job.result_folder, job.machine.environ, cause, is_agreed)
        leave_termination_message(runtime.writer, job.spec, job.machine.environ, cause)
        runtime.writer.finish(self._signals)
        exited = redact_fields(on.Exited(cause, is_agreed), job.machine.environ)
        self._link.close(self.state.report(exited), succeeded=not cause)
        self._operations.finish()  # a coordinator here may have ended the job meanwhile
        runtime.writer.finish(self._signals)
        runtime.tree.helpers.clear()  # their work is done
        if not (self._last and self._last.survivors):  # survivors have had their wait
            runtime.tree.kill()
        return cause.status if cause else 0

    def _verdict(self) -> do.Finish:
        """The coordinator's, unless this agent is leaving for a reason of its own."""
        finish, stop = self.state.finish, self._signals.stop
        is_interrupted = finish and finish.cause and finish.cause.kind in ("signal", "membership")
        if finish and not (stop and is_interrupted):
            return finish
        return do.Finish(stop, self._unsettled.cause if self._unsettled else None)

    def _tell(self, notices: Iterable[do.Notice], speaker: str) -> None:
        """Where all agents write to one log, one speaks for them."""
        notices, console = list(notices), self._runtime.console
        is_anothers = self._job.is_submitted and speaker not in ("", self.state.agent)
        if not (self._has_driver or is_anothers):
            if any(notice.level == "error" for notice in notices):
                console.catch_up(self._signals)
            for notice in notices:
                console.tell(notice)

    # At any time

    def _send(self, event: on.AgentEvent) -> None:
        if self._job.has_peers and not isinstance(
            event, on.Beat | on.Joined | Saved | Offered | Written
        ):
            event = redact_fields(event, self._job.machine.environ)
        self._link.send(self.state.report(event))

    def _start_beating(self) -> None:
        if not self._is_beating:
            self._is_beating = True
            self._runtime.loop.after(self._job.rendezvous.beat, self._beat)

    def _beat(self) -> None:
        state, rendezvous, link = self.state, self._job.rendezvous, self._link
        self._runtime.loop.after(rendezvous.beat, self._beat)
        state.count_beat()
        lease = state.heartbeat.lease
        if state.has_heard and lease - rendezvous.beat < state.silence <= lease:
            self._end_lease_on_time()
        self._send_beat()
        if not state.has_heard and state.silence > rendezvous.join_timeout:
            awaited = f"{link.name} ({link.trouble or 'no answer'})"
            self._give_up(f"gave up after {rendezvous.join_timeout:g} s of waiting for {awaited}")
        elif state.has_heard and state.silence > (limit := rendezvous.coordinator_timeout):
            why = "its host is lost, or we are cut off"
            self._give_up(f"{link.name} has not answered for {limit:g} s: {why}")

    def _end_lease_on_time(self) -> None:
        """Counted in beats alone, it would end up to a beat late, and a replacement must wait."""
        heard_at = self._heard_at
        left = heard_at + self.state.heartbeat.lease - time.monotonic()
        self._runtime.loop.after(
            max(left, 0), lambda: self.state.count_beat() if self._heard_at == heard_at else None
        )

    def _send_beat(self) -> None:
        if (meter := self._meter) and self._attempt:
            work = meter.work(self._attempt.first_output)
            self._send(on.Beat(meter.read(), meter.attempt, work))
        else:
            self._send(on.Beat())

    def _pass_on(self, asked: Asked) -> None:
        self._start_beating()
        self._send_beat()
        self._send(asked)

    def _on_order(self, order: do.Order | News) -> None:
        if not isinstance(order, do.Order):
            self._operations.take(order)
            return
        if order.term and not self.state.accept(order):  # a driver that only watches has no term
            return
        self._heard_at = time.monotonic()
        match order.command:
            case do.Stop(cause, _, signal) if signal:
                self._signals.end_job(cause, signal)
            case do.Finish() if not order.term:  # the job has ended before we could join
                self.state.finish = self.state.finish or order.command
            case do.Refuse(cause):
                self._signals.end_job(cause)
            case do.Signal(signal):
                self._signals.obey(signal)
            case do.Collect(request) if request != self._collecting:
                self._collecting = request
                self._collect(request)
            case do.Examine(rank) if self._meter and self._examined != (order.attempt, rank):
                self._examined = order.attempt, rank
                if self._meter.attempt == order.attempt:
                    self._meter.examine(rank, self._send)
            case do.Stacks(report):
                from nodelaunch.monitors.stackrequests import answer_request

                answer_request(self._job.state_folder, report)
            case Survey() if self._meter and self._meter.attempt == order.attempt:
                self._operations.survey(order.command, self._meter, self._deliver)
            case Answer():
                self._operations.answer(order.command)
            case do.Alert():
                self._on_alert(order.command)
            case Commit() if not self._holder:
                self._baseline = self._baseline._replace(commit=order.command)
            case Commit() if self._holder:
                self._holder.obey(order.command)
            case Resume() if self._holder and order.attempt == self._done_with:
                self._holder.obey(order.command)
                self._note_resume(order.command)
            case Prune() if self._holder:
                self._holder.obey(order.command)
                self._tell_once_for_all(self._narrator.written(order.command))

    def _on_alert(self, alert: do.Alert) -> None:
        job, event = self._job, alert.event
        fields = {"rank": alert.rank, "host": alert.host, "summary": alert.text}
        if alert.from_step is not None:
            fields |= {"from_step": alert.from_step, "to_step": alert.to_step}
        self._journal.note(event, attempt=self.state.attempt, **fields)
        self._tell([do.Notice("warning", alert.text)], alert.speaker)
        if event.startswith("node_") and alert.agent == self.state.agent and job.is_submitted:
            why = "" if event == "node_reinstated" else alert.text
            from nodelaunch.agent.exclusion import mark_this_node

            mark_this_node(self._runtime.writer, job.machine.environ, why)

    def _leave(self, cause: Cause) -> None:
        if self._holder:
            self._holder.hurry()
        self._send(on.Leaving(cause))

    def _collect(self, request: int) -> None:
        if (meter := self._meter) and meter.attempt == self.state.attempt:
            meter.take_stacks(
                lambda stacks: self._send(on.Collected(request, stacks, meter.read()))
            )
        else:
            self._send(on.Collected(request, (), None))

    def _forward(self, signum: int) -> None:
        if signum in self._signals.forwarded:
            self._deliver(signum)

    def _deliver(self, signum: int) -> list[int]:
        """Returns the ranks that have got it."""
        if self._holder and signum in self._signals.forwarded:
            self._holder.hurry()
        ranks = [rank for rank in self._attempt.ranks if not rank.end] if self._attempt else []
        for rank in ranks:
            rank.forward(signum)
        return [rank.plan.rank for rank in ranks]
