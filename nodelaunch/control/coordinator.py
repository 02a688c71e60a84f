"""The one place where a job's decisions are made. phases.py has its phases and transitions.

Any order may be lost or repeated, so the command that holds is sent again with each tick.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Iterable, Mapping

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control import snapshottexts as say
from nodelaunch.control.attempt import Attempt
from nodelaunch.control.badnodes import BadNodes, count_against_node, judge_nodes
from nodelaunch.control.cachemessages import CacheOffer, CacheOffers
from nodelaunch.control.causes import Cause, status_for
from nodelaunch.control.jobrecord import JobRecord
from nodelaunch.control.membership import Membership
from nodelaunch.control.news import Answer, NodeState, RankState, Setback, Status
from nodelaunch.control.phases import TRANSITIONS, Decision, Phase, Summary
from nodelaunch.control.requests import JobView, RequestHandler
from nodelaunch.control.restarts import NO_REQUEUES, OUT_OF_TIME, Budget, Requeues, signature
from nodelaunch.control.silence import Leases
from nodelaunch.control.snapshotmessages import (
    MayLeave,
    Offered,
    Replicated,
    Resume,
    Saved,
    WantsToLeave,
    Written,
)
from nodelaunch.control.snapshots import SnapshotTracker
from nodelaunch.control.watch import Watchdog
from nodelaunch.errors import LAUNCH_FAILED, USAGE
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import Rendezvous
from nodelaunch.wording import name_hosts

_WARN_OF_SILENCE_AFTER = 10.0
_BEATS_OF_DOUBT = 1.5  # A member that is silent for longer has missed two.
_STATUS_EVERY = 10.0  # Seconds between updates of --metrics_file.
_NEW_JOB = Summary()


class Coordinator:
    def __init__(
        self,
        spec: Spec,
        rendezvous: Rendezvous,
        now: float,
        wall_time: float,
        term: int = 1,
        summary: Summary = _NEW_JOB,
        predecessor: str = "",
        requeues: Requeues = NO_REQUEUES,
    ) -> None:
        """`now` is on any steady clock, here and in `handle`. A coordinator that takes over gets
        the last `summary`, and as `predecessor` the agent on whose node the last one ran.
        """
        self._spec, self._rendezvous, self._requeues = spec, rendezvous, requeues
        self._term, self._serial = term, 0
        self._decisions: list[Decision] = []
        # `_now` is on the job's clock, which goes on from where the predecessor's stood.
        self._now = self._ticked_at = self._forming_since = summary.clock
        self._offset, self._epoch = summary.clock - now, wall_time - summary.clock

        self.phase = Phase(summary.phase)
        self._number, self._members = summary.attempt, summary.members
        has_attempt = self.phase in (Phase.RUNNING, Phase.STOPPING)
        self._attempt = Attempt(summary.members, summary.began) if has_attempt else None
        self._repeated, self._ending = summary.repeated, summary.ending
        self._budget = Budget(spec, summary.restarts, summary.failures)
        self._warned_at = summary.warned_at  # When an agent reported that the time limit is near.
        self._stop_request: on.StopAsked | None = None  # From the user, through the driver.
        self._fatal_loss: Cause | None = None  # The loss of a node that has left the job too few.
        self._grown_at = -math.inf

        self._bad_nodes = bad = BadNodes(summary.nodes)
        self._membership = membership = Membership(spec, rendezvous, bad.dropped, summary)
        self._leases = Leases(spec, rendezvous, self._now, summary.dead_by)
        self._watchdog = Watchdog(spec, membership, bad, term, self._epoch, summary.pauses)
        self._record = JobRecord(membership, self._epoch, summary)
        running = summary.members if has_attempt else ()
        self._snapshots = SnapshotTracker(summary.snapshots, running, membership, spec, term)
        self._requests = RequestHandler(membership, bad, self._watchdog, self._snapshots)
        self._snapshot_folder = summary.snapshots.disk.folder  # As the job record has it.

        self._serials: dict[str, int] = {}  # Of each agent's latest report.
        self._refused: dict[str, Cause] = {}
        self._unstarted: dict[str, do.Start] = {}  # Resent until the agent reports on the attempt.
        self._waiting_to_leave: set[str] = set()  # The agents that have reported WantsToLeave.
        self._told_to_leave: set[str] = set()  # Those that were sent MayLeave since the last tick.
        self._cache_offers: dict[int, tuple[str, CacheOffer]] = {}  # By slot, each with its agent.
        self._last_cause, self._setback = summary.last_cause, summary.setback
        self._status_due, self._why_same_nodes = 0.0, ""

        if predecessor in membership.silence:  # Its silence is why there was an election.
            membership.silence[predecessor].seconds = rendezvous.lost_after
        if self._attempt:
            self._watchdog.begin(self._attempt, self._number)
        if self._attempt and isinstance(stop := summary.repeated, do.Stop):
            self._attempt.consider(stop.cause, -math.inf, stop.has_full_grace)
        if summary != _NEW_JOB:
            self._record.note("takeover", self._now, "another node has become the coordinator")
        elif not requeues.refusal():
            self._record.note("start", self._now, "the job starts")

    @property
    def finish(self) -> do.Finish | None:
        return self._repeated if isinstance(self._repeated, do.Finish) else None

    @property
    def is_over(self) -> bool:
        """Whether the job has finished, and every agent has exited or is lost."""
        membership = self._membership
        return self.phase is Phase.FINISHED and membership.lost.issuperset(membership.silence)

    def handle(self, event: on.Event, now: float) -> list[Decision]:
        self._now = now + self._offset
        match event:
            case on.Report(agent, serial, told) if serial > self._serials.get(agent, 0):
                self._serials[agent] = serial
                self._on_report(agent, told)
            case on.Tick():
                self._on_tick()
            case on.Heard(agent) if agent in self._membership.silence:
                self._on_heard(agent)
            case on.LinkLost():
                self._on_link_lost(event)
            case on.StopAsked(cause) if not self._stop_request:
                self._stop_request = event
                if self._attempt:
                    self._attempt.consider(cause, self._now)
            case on.SignalAsked(signum):
                self._send(do.Signal(signum))
            case on.Asked():
                self._requests.on_asked("", event)
        self._advance()
        if self._requests.open or self._requests.outbox:
            self._serve_requests()
            self._advance()
        return self._take_decisions()

    def resign(self, fatal: Cause | None) -> list[Decision]:
        """Call it when this node's agent exits. If the job cannot go on, there may be no successor
        to record its end. `fatal` is why the agent exits, if the store goes with it.
        """
        if (cause := self._fatal_loss or fatal) and not self._record.has_ended:
            if attempt := self._attempt:
                self._record.end_attempt(attempt, attempt.cause, self._now)
            self._record_end(cause)
            self._save()
        return self._take_decisions()

    # From phase to phase

    def _enter(self, phase: Phase) -> None:
        assert (self.phase, phase) in TRANSITIONS, f"from {self.phase} to {phase}"
        self.phase = phase

    def _advance(self) -> None:
        """After each event, take every step that has become possible."""
        self._watchdog.advance(self._now)
        while self._watchdog.outbox:
            self._pass_on(self._watchdog.outbox.pop(0))
        self._advance_snapshots()
        steps: dict[Phase, Callable[[], None]] = {
            Phase.FORMING: self._while_forming,
            Phase.RUNNING: self._while_running,
            Phase.STOPPING: self._while_stopping,
            Phase.SAVING: self._while_saving,
            Phase.FINISHED: lambda: None,
        }
        before = None
        while self.phase is not before:
            before = self.phase
            steps[before]()

    def _while_forming(self) -> None:
        if cause := self._reason_to_end():
            self._end(cause)
        elif self._is_time_up():
            self._end(self._out_of_time())
        elif members := self._choose_members():
            # These two wait until every node is here, so that all of them learn of the end.
            if why := self._requeues.refusal():
                self._end(self._cause(why, "launch"))
            elif self._requeues.reason(self._is_out_of_time):
                self._end(self._out_of_time())
            else:
                self._start(members)

    def _choose_members(self) -> list[str]:
        """Empty until an attempt can start. No node that holds the job's newest state leaves, or is
        left out, before that state is on disk.
        """
        snapshots, membership = self._snapshots, self._membership
        if self._waiting_to_leave and self._write_newest_state():
            self._let_leave(self._waiting_to_leave)
        members = membership.choose(self._members, self._now)
        if not members or (snapshots.must_write_before(members) and not self._write_newest_state()):
            return []
        self._why_same_nodes = ""
        if holders := snapshots.holders_to_keep(members):
            members, self._why_same_nodes = list(holders), "other nodes could not get its state"
        can_start = membership.are_ready(members) and self._leases.are_over(self._now)
        return members if can_start else []

    def _start(self, members: list[str]) -> None:
        self._enter(Phase.RUNNING)
        self._attempt, self._members = Attempt(members, self._now), tuple(members)
        self._repeated = None
        self._watchdog.begin(self._attempt, self._number)
        self._alert_of_bad_nodes()
        self._record.begin_attempt(self._attempt, self._number, self._budget.left(self._now))
        baseline = self._snapshots.begin(members, self._epoch + self._now)
        self._save()
        self._renew_lease()
        heartbeat = self._heartbeat()
        for agent, place in self._membership.place(members).items():
            given = place if self._rendezvous.assigns_ranks else None
            start = do.Start(self._budget.restarts, given, baseline, heartbeat)
            self._unstarted[agent] = start
            self._send(start, agent)

    def _while_running(self) -> None:
        attempt = self._attempt
        assert attempt
        if self._is_time_up():
            attempt.consider(self._out_of_time(), self._now, is_orderly=True)
        if attempt.cause or (attempt.has_failed and not attempt.running):
            self._enter(Phase.STOPPING)
        elif attempt.running:
            self._let_spares_leave(attempt)
        else:
            self._close_attempt(attempt)

    def _while_stopping(self) -> None:
        attempt = self._attempt
        assert attempt
        if not (attempt.running and attempt.cause):
            self._close_attempt(attempt)
            return
        self._record.note_stop(self._now)
        signum = self._stop_request.signal if self._stop_request else 0
        has_full_grace = attempt.is_orderly or self._is_last(attempt)
        stop = do.Stop(attempt.cause, has_full_grace, signum, self._must_delay_stop(attempt))
        before, self._repeated, self._unstarted = self._repeated, stop, {}
        if not (isinstance(before, do.Stop) and _acts_alike(before, stop)):
            self._save()
            self._send(stop)
        self._let_spares_leave(attempt)

    def _close_attempt(self, attempt: Attempt) -> None:
        """Every member has stopped or is lost. Decide between a restart and the job's end."""
        self._attempt, self._unstarted = None, {}
        if not attempt.has_failed:
            self._record.end_attempt(attempt, None, self._now)
            self._snapshots.close(has_succeeded=True, signature="")
            self._end(None)
            return
        hosts = {agent: self._membership.host(agent) for agent in attempt.reports}
        attempt.cause = attempt.final_cause(hosts, self._is_out_of_time)
        cause = attempt.cause or self._cause("a node has stopped its ranks")
        self._record.end_attempt(attempt, cause, self._now)
        self._last_cause = cause.summary
        judgement = judge_nodes(attempt, cause, self._membership, self._bad_nodes)
        attempt.lost_a_node |= judgement.is_replaced
        is_counted = _uses_a_restart(attempt)
        self._snapshots.close(False, signature(cause) if is_counted else "", cause.bad_output)

        # A script is run twice only if the flags or the owner ask for that, or a node is replaced.
        may_run_again = (
            self._spec.recovers
            or cause.kind == "request"
            or attempt.dropped_out
            or judgement.is_replaced
            or self._stop_request
        )
        refusal = self._budget_refusal(attempt)
        if self._rendezvous.agents:  # Otherwise a new agent may yet come and replace a faulty node.
            refusal = refusal or judgement.why_hopeless
        if self._is_out_of_time:
            self._end(cause, cause)
        elif refusal or cause.kind == "launch" or not may_run_again:
            self._end(cause, cause, refusal if self._spec.restarts else "")
        elif reason := self._reason_to_end():
            self._end_for(reason, last=cause)
        else:
            self._restart(attempt, cause)

    def _end_for(self, reason: Cause, last: Cause) -> None:
        """The job could restart after `last`, but a signal or the loss of a node forbids it."""
        if last.is_failure and not last.secondhand and reason.kind != "signal":
            # A rank's own error tells the user more than the loss of a node that came with it.
            self._end(last, last, reason.summary if self._spec.restarts else "")
        else:
            why_not_smaller = "" if self._stop_request else self._why_not_smaller()
            self._end(reason, reason if reason.summary == last.summary else last, why_not_smaller)

    def _restart(self, attempt: Attempt, cause: Cause) -> None:
        self._enter(Phase.FORMING)
        membership, pause = self._membership, 0.0
        if is_counted := _uses_a_restart(attempt):
            self._budget = self._budget.after(cause, self._now, self._now - attempt.began)
            pause = self._budget.pause()
            count_against_node(attempt, cause, membership, self._bad_nodes, self._now)
        membership.note_drops(attempt.drops_to_count(), self._now)
        membership.await_all()
        self._number, self._forming_since = self._number + 1, self._now + pause
        self._repeated = do.Prepare(
            cause,
            self._budget.restarts,
            is_counted,
            pause,
            membership.speaker(),
            membership.lost_node_ranks(),
            self._record.take_recent(),
        )
        self._save()
        self._send(self._repeated)

    def _end(
        self, cause: Cause | None, last: Cause | None = None, why_no_restart: str = ""
    ) -> None:
        self._enter(Phase.SAVING)
        self._ending = do.Finish(cause, last, why_no_restart)
        self._save()

    def _while_saving(self) -> None:
        ending = self._ending
        assert ending
        needs_write = ending.cause or not self._snapshots.needs_no_write_after_success()
        if needs_write and not self._write_newest_state():
            return
        snapshots, self._ending = self._snapshots.status, None
        if snapshots.problem and not ending.cause:
            why = f"the ranks have succeeded, but {say.describe_unwritten(snapshots)}"
            ending = ending._replace(cause=self._cause(why, "launch"))
            snapshots = snapshots._replace(step=-1, problem="")  # The cause says it all.
        self._finish(ending._replace(snapshots=snapshots))
        self._save()
        self._send_repeated()

    def _finish(self, ending: do.Finish) -> None:
        self._enter(Phase.FINISHED)
        membership, rendezvous, cause = self._membership, self._rendezvous, ending.cause
        self._record_end(cause)
        has_failed_on_sick_node = cause and cause.is_failure and self._bad_nodes.has_sick_member
        # A job that needs every node is left to Slurm when it loses one, as Slurm may requeue it.
        can_lose_a_node = (rendezvous.agents or 0) > rendezvous.min_nodes
        self._repeated = ending._replace(
            speaker=membership.speaker(),
            lost=membership.lost_node_ranks(),
            events=self._record.take_recent(),
            dropped=self._bad_nodes.history.dropped,
            requeue=self._requeues.reason(self._is_out_of_time, bool(has_failed_on_sick_node)),
            releases_nodes=can_lose_a_node and bool(membership.lost_node_ranks()),
        )

    def _record_end(self, cause: Cause | None) -> None:
        self._record.end(cause, self._now, self._snapshots.status.skipped, self._is_out_of_time)

    # What stands against another attempt

    def _reason_to_end(self) -> Cause | None:
        return self._stop_request.cause if self._stop_request else self._fatal_loss

    def _budget_refusal(self, attempt: Attempt) -> str:
        if attempt.cause and _uses_a_restart(attempt):
            return self._budget.refusal(attempt.cause, self._now)
        return ""

    def _is_last(self, attempt: Attempt) -> bool:
        """Whether it is already known that no attempt will follow this one."""
        cannot_start = attempt.cause and attempt.cause.kind == "launch"
        is_ending = self._is_out_of_time or self._reason_to_end()
        return bool(cannot_start or is_ending or self._budget_refusal(attempt))

    @property
    def _is_out_of_time(self) -> bool:
        return self._warned_at is not None

    def _is_time_up(self) -> bool:
        """Whether the ranks must be stopped now, to leave time for a requeue before the limit."""
        if self._warned_at is None:
            return False
        return self._now >= self._warned_at + self._requeues.stop_after

    def _out_of_time(self) -> Cause:
        return self._cause(OUT_OF_TIME, "signal", 128 + signal.SIGTERM)

    # What agents report

    def _on_report(self, agent: str, event: on.AgentEvent) -> None:
        membership = self._membership
        if isinstance(event, on.Joined) and agent not in self._refused:
            self._admit(agent, event)
        if agent in membership.silence:
            self._on_heard(agent)
        if agent in self._refused:
            self._send(do.Refuse(self._refused[agent]), agent)
        if agent not in membership.silence:  # It was never admitted, or has exited.
            return
        if isinstance(event, on.Stopped | on.Ready | on.Unfit | on.Exited):
            self._leases.on_stopped(agent)
        match event:
            case on.Beat() | on.StacksReply() | on.SlownessReply():
                self._watchdog.on_report(agent, event)
                if isinstance(event, on.Beat) and event.work and event.attempt == self._number:
                    self._record.note_work(event.work, self._now)
            case on.Asked():
                self._requests.on_asked(agent, event)
            case on.RanksReply():
                self._requests.on_reply(agent, event)
            case on.Warned() if self._warned_at is None:
                self._warned_at = self._now
                self._save()
            case on.Leaving(cause):
                self._on_leaving(agent, cause)
            case on.Exited():
                self._forget(agent, self._cause(f"{membership.host(agent)} has left"))
            case Saved() if event.attempt == self._number and self._attempt:
                self._snapshots.on_saved(agent, event, self._now)
            case Offered() if event.attempt == self._number and self._attempt:
                if why := self._snapshots.on_offered(agent, event, self._now):
                    self._attempt.consider(self._cause(why), self._now)
            case Replicated() if event.attempt == self._number and self._attempt:
                self._snapshots.on_replicated(agent, event, self._now)
            case Written():
                self._snapshots.on_written(agent, event)
            case CacheOffer(slot):
                self._cache_offers[slot] = agent, event
            case WantsToLeave():
                self._waiting_to_leave.add(agent)
            case on.Ready() | on.Unfit() | on.Started() | on.Stopping() | on.Stopped():
                if event.attempt == self._number:
                    self._on_state(agent, event)

    def _admit(self, agent: str, joined: on.Joined) -> None:
        membership, limits = self._membership, self._rendezvous.limits(self._spec)
        if joined.limits != limits:
            form = "{}:{} nodes, --node_unit {} and --max_restarts {}".format
            problem = f"the job has {form(*limits)}, but this node {form(*joined.limits)}"
            why = f"{problem}; give every node the same flags"
            self._refused[agent] = self._cause(why, "launch", USAGE)
        elif agent not in membership.agents and (why := membership.refusal(joined.host, self._now)):
            self._refused[agent] = self._cause(why, "launch")
        elif agent not in membership.gone:
            membership.add(agent, joined, self._now)

    def _on_state(self, agent: str, event: on.State) -> None:
        attempt, membership = self._attempt, self._membership
        if attempt and agent in attempt.running:
            self._unstarted.pop(agent, None)
            if isinstance(event, on.Ready | on.Unfit):
                # The last coordinator was replaced before its Start had reached this agent.
                cause = self._cause("the coordinator changed while the attempt was starting")
                attempt.consider(cause._replace(secondhand=True), self._now)
            if isinstance(event, on.Stopping | on.Stopped):
                attempt.stopping.add(agent)
                if event.cause:
                    attempt.consider(event.cause, self._now - event.age)
            if isinstance(event, on.Stopped):
                attempt.reports[agent] = event
                self._record.note_work(event.work, self._now)
                attempt.stopped(agent, event.succeeded)
        elif isinstance(event, on.Ready):
            self._bad_nodes.note_health(agent, membership.host(agent), event.fault)
            membership.on_ready(agent, event.port, self._now)
        elif isinstance(event, on.Unfit):
            membership.on_unfit(agent)
            if not self._rendezvous.assigns_ranks and self.phase is Phase.FORMING:
                self._end(self._cause(event.problem, "launch"))  # No node can take its place.

    # Snapshots

    def _advance_snapshots(self) -> None:
        self._snapshots.advance(self._now)
        self._pass_on_snapshot_commands()

    def _must_delay_stop(self, attempt: Attempt) -> bool:
        cause, members = attempt.cause, attempt.members
        is_planned = bool(cause and (attempt.is_orderly or cause.kind == "signal"))
        is_whole = len(attempt.running) == len(members)
        is_leaving = attempt.dropped_out or not self._bad_nodes.dropped.keys().isdisjoint(members)
        is_handover = bool(is_leaving) and not self._is_last(attempt)
        must_delay = self._snapshots.must_delay_stop(
            is_planned and is_whole, is_handover, self._now
        )
        self._advance_snapshots()
        return must_delay

    def _write_newest_state(self) -> bool:
        """Starts the write if need be. Returns True once it has succeeded or failed."""
        is_over = self._snapshots.write_newest(self._now)
        self._pass_on_snapshot_commands()
        return is_over

    def _pass_on_snapshot_commands(self) -> None:
        snapshots = self._snapshots
        if snapshots.must_save:
            snapshots.must_save = False
            self._save()
        if (folder := snapshots.folder) != self._snapshot_folder:
            self._snapshot_folder = folder
            self._record.note(
                "snapshot_folder", self._now, "the job keeps snapshots", folder=folder
            )
        while snapshots.outbox:
            self._pass_on(command := snapshots.outbox.pop(0))
            if isinstance(command, Resume) and command.action == "use":
                copy = command.snapshot.copy
                steps = {"step": copy.step if copy else None, "steps_lost": command.lost}
                self._record.note("resume", self._now, "the ranks have loaded", **steps)

    def _let_spares_leave(self, attempt: Attempt) -> None:
        if self._waiting_to_leave:
            self._let_leave(self._waiting_to_leave.difference(attempt.members))

    def _let_leave(self, agents: Iterable[str]) -> None:
        for agent in sorted(agents):
            self._waiting_to_leave.remove(agent)
            self._told_to_leave.add(agent)
            self._send(MayLeave(self._snapshots.status), agent)

    # Agents that leave, fall silent, and come back

    def _on_leaving(self, agent: str, reason: Cause) -> None:
        """The agent stays in the attempt until it has stopped, as its ranks may be saving."""
        host = self._membership.host(agent)
        if self._rendezvous.agents == 1:
            cause = reason
        elif self._rendezvous.agents:
            cause = reason._replace(summary=f"the agent on {host} has ended: {reason.summary}")
        else:
            cause = self._cause(f"{host} has left: {reason.summary}")
        self._remove(agent, cause)
        if self._attempt and agent in self._attempt.running:
            self._attempt.dropped_out[agent] = False
            self._attempt.consider(cause._replace(kind="membership"), self._now, is_orderly=True)

    def _on_link_lost(self, event: on.LinkLost) -> None:
        agent, membership = event.agent, self._membership
        cause = self._cause(f"{event.host} is lost: {event.why}")
        if event.may_live:
            self._await_end_of_lease(agent, is_silent=False)
        if agent not in membership.gone and agent not in membership.lost:
            self._tell_of_loss(event.host, cause)
        self._forget(agent, cause)

    def _on_heard(self, agent: str) -> None:
        self._leases.on_heard(agent, self._now)
        membership, host = self._membership, self._membership.host(agent)
        silence = membership.silence[agent]
        if agent in membership.lost or silence.seconds > self._warn_of_silence_after():
            self._decisions.append(do.Notice("info", f"{host} answers again"))
        # Agents report once a beat, so silence is counted in whole ticks.
        silence.reset(self._ticked_at)
        if agent in membership.lost:
            membership.revive(agent, self._now)
            if why := agent not in membership.gone and membership.refusal(host, self._now):
                self._refused[agent] = self._cause(why, "launch")
                self._remove(agent, self._cause(why))

    def _count_silence(self, limit: float) -> None:
        """An agent is lost after `limit` seconds. It may come back, unless it is also removed."""
        membership, rendezvous = self._membership, self._rendezvous
        word = "silent" if rendezvous.agents else "no heartbeat"
        warn_after, self._ticked_at = self._warn_of_silence_after(), self._now
        for agent, counter in membership.silence.items():
            before, silence = counter.seconds, counter.count(self._now)
            if silence <= min(limit, warn_after):
                continue
            host = membership.host(agent)
            cause = self._cause(f"{host} is lost: {word} for {min(limit, silence):g} s")
            if silence > limit and agent not in membership.lost:
                self._tell_of_loss(host, cause)
                self._await_end_of_lease(agent, is_silent=True)
                membership.lose(agent)
                self._take_out_of_attempt(agent, cause, is_silent=True)
                self._check_enough_are_left(cause)
            elif before <= warn_after and agent not in membership.lost:
                text = f"{host} has been silent for {silence:.0f} s; it is lost after {limit:g} s"
                self._decisions.append(do.Notice("warning", text))
            if rendezvous.agents and silence > rendezvous.required_node_timeout:
                self._remove(agent, cause)

    def _warn_of_silence_after(self) -> float:
        return min(_WARN_OF_SILENCE_AFTER, self._rendezvous.required_node_timeout / 2)

    def _tell_of_loss(self, host: str, cause: Cause) -> None:
        self._decisions.append(do.Notice("warning", cause.summary))
        self._record.note("node_lost", self._now, cause.summary, host=host)

    def _forget(self, agent: str, cause: Cause) -> None:
        """Nothing more will be heard from the agent."""
        self._membership.silence.pop(agent, None)
        self._remove(agent, cause)
        self._take_out_of_attempt(agent, cause, is_silent=False)

    def _remove(self, agent: str, cause: Cause) -> None:
        """The agent will be in no further attempt."""
        self._membership.remove(agent)
        self._check_enough_are_left(cause)

    def _check_enough_are_left(self, loss: Cause) -> None:
        if not self._fatal_loss and self._membership.is_too_small():
            self._fatal_loss = loss

    def _take_out_of_attempt(self, agent: str, cause: Cause, is_silent: bool) -> None:
        self._unstarted.pop(agent, None)
        self._watchdog.forget(agent)
        self._snapshots.forget(agent)
        if self._attempt and agent in self._attempt.running:
            self._attempt.lose(agent, cause, self._now, is_silent)

    def _await_end_of_lease(self, agent: str, is_silent: bool) -> None:
        if self._attempt and agent in self._attempt.running:
            self._leases.on_lost(agent, is_silent)

    # Once a beat

    def _on_tick(self) -> None:
        membership, rendezvous, attempt = self._membership, self._rendezvous, self._attempt
        lease, end = self._renew_lease(), self.finish or self._ending
        # A job that is failing anyway does not wait long for a silent node.
        is_failing = end.cause if end else attempt and self._is_last(attempt)
        self._count_silence(rendezvous.lost_after if is_failing else lease)

        waiting_for = self._shortage() if self.phase is Phase.FORMING else ""
        # MayLeave is sent again to any agent that is still here.
        self._waiting_to_leave.update(filter(membership.is_live, self._told_to_leave))
        self._told_to_leave = set()
        for agent, start in self._unstarted.items():
            self._send(start, agent)
        for command in self._snapshots.repeated:
            self._send(command)
        if offers := tuple(o for a, o in self._cache_offers.values() if membership.is_live(a)):
            self._send(CacheOffers(offers))
        self._send_repeated()
        # The heartbeat goes last. Otherwise an agent could learn the number of a new attempt
        # before it has the Prepare with the last one's cause.
        self._send(self._heartbeat(waiting_for))
        self._watchdog.tick(self._now)
        self._requests.tick()
        if attempt and not attempt.cause:
            self._alert_of_bad_nodes()
            self._record.note_progress(self._now)
            self._grow_if_possible(attempt)
        elif self.phase is Phase.FORMING:
            self._give_up_if_late(waiting_for)

    def _give_up_if_late(self, waiting_for: str) -> None:
        limit = self._rendezvous.join_timeout
        if self._now - self._forming_since > limit and self._write_newest_state():
            awaited = waiting_for or "the nodes to get ready"
            cause = self._cause(f"gave up after {limit:g} s of waiting for {awaited}", "launch")
            # No summary is saved, so that agents which come later can try again under the same id.
            self._finish(do.Finish(cause, snapshots=self._snapshots.status))
            self._send_repeated()

    def _grow_if_possible(self, attempt: Attempt) -> None:
        size, spec = len(attempt.members), self._spec
        is_due = not spec.no_grow and self._now - self._grown_at >= spec.grow_cooldown
        if is_due and len(attempt.running) == size:
            count, hosts = self._membership.growth(size, self._now)
            if hosts:
                self._grown_at = self._now
                why = f"the job grows from {size} to {count} nodes, with {name_hosts(hosts)}"
                attempt.consider(self._cause(why), self._now, is_orderly=True)

    def _renew_lease(self) -> float:
        self._leases.is_replaceable = self._membership.may_do_without_one()
        return self._leases.lease

    def _heartbeat(self, waiting_for: str = "") -> do.Heartbeat:
        return do.Heartbeat(
            is_running=bool(self._attempt),
            lease=self._leases.lease,
            waiting_for=waiting_for,
            lost=self._membership.lost_node_ranks(),
            is_replaceable=self._leases.is_replaceable,
            is_in_doubt=self._leases.is_replaceable and self._is_a_member_silent(),
        )

    def _is_a_member_silent(self) -> bool:
        silence, limit = self._membership.silence, _BEATS_OF_DOUBT * self._rendezvous.beat
        running = self._attempt.running if self._attempt else ()
        return any(silence[agent].seconds > limit for agent in running if agent in silence)

    def _shortage(self) -> str:
        """Which nodes the next attempt lacks, in words; empty if it has enough."""
        membership, fit = self._membership, self._membership.fit()
        least = max(self._rendezvous.min_nodes, membership.required_nodes)
        if len(fit) >= least:
            return ""
        hosts = ", ".join(map(membership.host, fit[:8])) or "none"
        shortage = f"more nodes: {len(fit)} of at least {least} are here ({hosts})"
        return "; ".join(filter(None, (shortage, self._why_not_smaller())))

    def _why_not_smaller(self) -> str:
        """Empty unless the job's sharded state needs more nodes than its flags do."""
        nodes, newest = self._membership.required_nodes, self._snapshots.newest
        is_bound = newest and nodes > self._rendezvous.min_nodes
        return say.cannot_shrink(newest, nodes) if is_bound else ""

    # For the owner

    def _serve_requests(self) -> None:
        requests, finish = self._requests, self.finish
        if self._attempt and any(request.action == "report" for request in requests.open):
            self._record.note_progress(self._now, at_once=True)
            self._publish_events()  # Before the answer, since the asker then reads the record.
        if requests.open:
            how = finish.cause.summary if finish and finish.cause else "it has succeeded"
            view = JobView(
                now=self._now,
                wall_time=self._epoch + self._now,
                attempt=self._attempt,
                number=self._number,
                has_started=not self._unstarted,
                end=f"the job has ended: {how}" if finish else "",
                is_out_of_time=self._is_out_of_time,
                why_not_smaller=self._why_not_smaller(),
                why_same_nodes=self._why_same_nodes,
            )
            requests.advance(view, self._status)
        while requests.outbox:
            self._pass_on(*requests.outbox.pop(0))

    def _status(self, ranks: Mapping[str, tuple[RankState, ...]] = {}) -> Status:
        membership, work, finish = self._membership, self._record.work, self.finish
        members = set(self._members or membership.agents)
        nodes = (
            NodeState(joined.host, membership.state_of(agent, members), ranks.get(agent, ()))
            for agent, joined in membership.agents.items()
        )
        shown = {Phase.SAVING: "stopping", Phase.FINISHED: "ended"}
        return Status(
            phase=shown.get(self.phase, self.phase.value),
            attempt=self._number,
            restarts=self._budget.restarts,
            restarts_left=self._budget.left(self._now),
            last_cause=self._last_cause,
            quiet_for=max(self._epoch + self._now - work.moved, 0) if work.basis else None,
            step=work.step,
            nodes=tuple(nodes),
            exit_status=status_for(finish.cause) if finish else None,
            setback=self._setback,
        )

    # Decisions

    def _take_decisions(self) -> list[Decision]:
        self._publish_events()
        decisions, self._decisions = self._decisions, []
        return decisions

    def _publish_events(self) -> None:
        events, self._record.outbox = self._record.outbox, []
        self._decisions += events
        is_due = self._now >= self._status_due and self.phase is not Phase.FINISHED
        if self._spec.metrics_file and (events or is_due):
            self._status_due = self._now + _STATUS_EVERY
            self._decisions.append(self._status())

    def _save(self) -> None:
        membership = self._membership
        summary = Summary(
            clock=self._now,
            phase=self.phase,
            attempt=self._number,
            began=self._attempt.began if self._attempt else 0,
            members=self._members,
            agents=tuple((agent, j.host, j.node_rank) for agent, j in membership.agents.items()),
            gone=tuple(sorted(membership.gone)),
            drops=tuple(membership.drops),
            restarts=self._budget.restarts,
            failures=self._budget.failures,
            repeated=self._repeated,
            ending=self._ending,
            warned_at=self._warned_at,
            snapshots=self._snapshots.history,
            nodes=self._bad_nodes.history,
            pauses=self._watchdog.hangs.learned,
            dead_by=tuple(self._leases.dead_by.items()),
            last_cause=self._last_cause,
            setback=self._setback,
            events=self._record.recent,
            has_ended=self._record.has_ended,
        )
        self._decisions.append(summary)

    def _alert_of_bad_nodes(self) -> None:
        for alert in self._bad_nodes.alerts(self._members):
            self._pass_on(alert)

    def _pass_on(self, command: do.Command, agent: str = "") -> None:
        """For a command that one of the coordinator's parts has left in its outbox."""
        if isinstance(command, Answer) and not agent:  # The request came from this very process.
            self._decisions.append(command)
        elif isinstance(alert := command, do.Alert):
            if alert.from_step is not None and alert.to_step is not None:
                self._setback = Setback(alert.event, alert.from_step, alert.to_step)
            fields = {n: getattr(alert, n) for n in ("host", "rank", "from_step", "to_step")}
            self._record.note(alert.event, self._now, alert.text, **fields)
            self._send(alert._replace(speaker=self._membership.speaker()))
        else:
            self._send(command, agent)

    def _send_repeated(self) -> None:
        if self._repeated:
            self._send(self._repeated)

    def _send(self, command: do.Command, agent: str = "") -> None:
        self._serial += 1
        self._decisions.append(do.Order(agent, self._term, self._serial, self._number, command))

    def _cause(self, summary: str, kind: str = "membership", status: int = LAUNCH_FAILED) -> Cause:
        return Cause(kind, status, summary, self._epoch + self._now)


def _uses_a_restart(attempt: Attempt) -> bool:
    """A failure that a lost node may have brought about is not counted against the script."""
    return bool(attempt.cause and attempt.cause.is_failure and not attempt.lost_a_node)


def _acts_alike(one: do.Stop, other: do.Stop) -> bool:
    """Whether agents do the same on both. If so, the newer one can wait for the next tick."""
    return (
        one.has_full_grace == other.has_full_grace
        and one.signal == other.signal
        and one.awaits_snapshot == other.awaits_snapshot
        and one.cause.secondhand == other.cause.secondhand
    )
