"""The one place where a job's decisions are made. docs/architecture.md draws its states.

Any order may be lost or repeated. The one that holds is sent again with each tick.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from nodelaunch.config.spec import Spec
from nodelaunch.control.attempt import Attempt
from nodelaunch.control.badnodes import BadNodes, count_against_node, judge_nodes, sick_members
from nodelaunch.control.chronicle import Chronicle
from nodelaunch.control.leases import Leases
from nodelaunch.control.restarts import Budget, likeness
from nodelaunch.control.roster import Roster
from nodelaunch.control.snapshots import Ledger
from nodelaunch.control.steering import Moment, Steering
from nodelaunch.control.watch import Watch
from nodelaunch.errors import LAUNCH_FAILED, USAGE
from nodelaunch.plan.rendezvous import Rendezvous
from nodelaunch.protocol import commands as do
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.operating import (
    Answer,
    Asked,
    NodeState,
    RankState,
    Setback,
    Status,
    Surveyed,
)
from nodelaunch.protocol.snapshots import MayLeave, Offered, Resume, Saved, WantsToLeave, Written
from nodelaunch.report import snapshots as say
from nodelaunch.report.hosts import name_hosts

_NAMED_AFTER = 10.0  # seconds of silence
_STATUS_EVERY = 10.0  # for --metrics_file
_FIRST = do.Summary()


class Coordinator:
    def __init__(
        self,
        spec: Spec,
        rendezvous: Rendezvous,
        now: float,
        wall_time: float,
        term: int = 1,
        summary: do.Summary = _FIRST,
        predecessor: str = "",
    ) -> None:
        """`now` is on any steady clock, here and in `handle`. A successor gets the last `summary`,
        and the agent on whose node the last coordinator fell silent.
        """
        self._spec, self._rendezvous, self._term = spec, rendezvous, term
        self._now = self._ticked_at = self._forming_since = summary.clock
        self._offset, self._epoch = summary.clock - now, wall_time - summary.clock
        self._bad_nodes = bad = BadNodes(summary.blame)
        self._roster = roster = Roster(spec, rendezvous, bad.dropped, self._now)
        self._watch = Watch(spec, roster, bad, term, self._epoch, summary.patience)
        self._leases = Leases(spec, rendezvous, self._now, summary.dead_by)
        self._steering = Steering(roster, bad, self._watch)
        self._chronicle = Chronicle(roster, self._epoch, summary.attempt, summary.has_ended)
        self._last_cause, self._status_due = summary.last_cause, 0.0
        self._budget = Budget(spec, summary.restarts, summary.failures)
        self._number, self._members = summary.attempt, summary.members
        self._attempt = Attempt(summary.members, summary.began) if summary.is_running else None
        self._standing, self._ending = summary.standing, summary.ending
        self._setback, self._why_same_nodes = summary.setback, ""
        self._leavers: set[str] = set()  # agents that wait to hear that they may leave
        self._let_go: set[str] = set()  # and those that have been told, since the last tick
        self._unstarted: dict[str, do.Start] = {}
        self._serials: dict[str, int] = {}
        self._refused: dict[str, Cause] = {}
        self._halt: on.StopAsked | None = None
        self._departure: Cause | None = None  # of the agent whose loss left too few
        self._grown_at, self._serial = -math.inf, 0
        self._decisions: list[do.Decision] = []

        roster.drops, roster.veterans = list(summary.drops), dict.fromkeys(summary.members)
        for agent, host, node_rank in summary.agents:
            roster.add(agent, on.Joined(host, node_rank), self._now)
        for agent in summary.gone:
            roster.remove(agent)
        if predecessor in roster.silence:
            roster.silence[predecessor] = rendezvous.lost_after
        running = summary.members if summary.is_running else ()
        self._ledger = Ledger(summary.history, running, roster, spec.snapshot_interval)
        if self._attempt:
            self._watch.begin(self._attempt, self._number)
        if self._attempt and isinstance(stop := summary.standing, do.Stop):
            self._attempt.consider(stop.cause, -math.inf, stop.has_full_grace)
        if summary == _FIRST:
            self._chronicle.note("start", self._now, "the job starts")
        else:
            self._chronicle.note("takeover", self._now, "another node has become the coordinator")

    @property
    def finish(self) -> do.Finish | None:
        return self._standing if isinstance(self._standing, do.Finish) else None

    @property
    def is_over(self) -> bool:
        """Whether the job has finished, and every agent has exited or is lost."""
        return bool(self.finish) and self._roster.lost.issuperset(self._roster.silence)

    def handle(self, event: on.Event, now: float) -> list[do.Decision]:
        self._now = now + self._offset
        match event:
            case on.Report(agent, serial, told) if serial > self._serials.get(agent, 0):
                self._serials[agent] = serial
                self._on_report(agent, told)
            case on.Tick():
                self._on_tick()
            case on.Heard(agent) if agent in self._roster.silence:
                self._hear(agent)
            case on.LinkLost(agent, host, why, may_live):
                if may_live:
                    self._await_fence(agent, is_silent=False)
                self._on_link_lost(agent, host, self._cause(f"{host} is lost: {why}"))
            case on.StopAsked(cause) if not self._halt:
                self._halt = event
                if self._attempt:
                    self._attempt.consider(cause, self._now)
            case on.SignalAsked(signal):
                self._send(do.Signal(signal))
            case on.StacksAsked():
                self._watch.on_report("", event, self._now)
            case Asked():
                self._steering.on_report("", event)
        self._advance()
        if self._steering.open or self._steering.outbox:
            self._steer()
            self._advance()
        return self._take_decisions()

    def _take_decisions(self) -> list[do.Decision]:
        self._publish()
        decisions, self._decisions = self._decisions, []
        return decisions

    # What agents report

    def _on_report(self, agent: str, event: on.AgentEvent) -> None:
        roster = self._roster
        if isinstance(event, on.Joined) and agent not in self._refused:
            self._admit(agent, event)
        if agent in roster.silence:
            self._hear(agent)
        if agent in self._refused:
            self._send(do.Refuse(self._refused[agent]), agent)
        if agent not in roster.silence:
            return
        if isinstance(event, on.Stopped | on.Ready | on.Unfit | on.Exited):
            self._leases.on_stopped(agent)
        match event:
            case on.Beat() | on.Collected() | on.Examined() | on.StacksAsked():
                self._watch.on_report(agent, event, self._now)
                if isinstance(event, on.Beat) and event.work and event.attempt == self._number:
                    self._chronicle.note_work(event.work, self._now)
            case Asked() | Surveyed():
                self._steering.on_report(agent, event)
            case on.Leaving(cause):
                self._on_leaving(agent, cause)
            case on.Exited():
                self._forget(agent, self._cause(f"{roster.agents[agent].host} has left"))
            case on.Joined():
                pass
            case Saved() | Offered():
                if event.attempt == self._number and self._attempt:
                    self._on_snapshot(agent, event, self._attempt)
            case Written():
                self._ledger.on_written(agent, event)
            case WantsToLeave():
                self._leavers.add(agent)
            case _ if event.attempt == self._number:
                self._on_state(agent, event)

    def _admit(self, agent: str, joined: on.Joined) -> None:
        roster, limits = self._roster, self._rendezvous.limits(self._spec)
        if joined.limits != limits:
            form = "{}:{} nodes, --node_unit {} and --max_restarts {}".format
            problem = f"the job has {form(*limits)}, but this node {form(*joined.limits)}"
            why = f"{problem}; give every node the same flags"
            self._refused[agent] = self._cause(why, "launch", USAGE)
        elif agent not in roster.agents and (why := roster.refusal(joined.host, self._now)):
            self._refused[agent] = self._cause(why, "launch")
        elif agent not in roster.gone:
            roster.add(agent, joined, self._now)

    def _on_state(self, agent: str, event: on.State) -> None:
        attempt = self._attempt
        if attempt and agent in attempt.running:
            self._unstarted.pop(agent, None)
            if isinstance(event, on.Ready | on.Unfit):  # its Start went down with a predecessor
                cause = self._cause("the coordinator changed while the attempt was starting")
                attempt.consider(cause._replace(secondhand=True), self._now)
            if isinstance(event, on.Stopping | on.Stopped):
                attempt.stopping.add(agent)
                attempt.is_out_of_time |= event.is_out_of_time
                if event.cause:
                    attempt.consider(event.cause, self._now - event.age)
            if isinstance(event, on.Stopped):
                attempt.reports[agent] = event
                self._chronicle.note_work(event.work, self._now)
                attempt.stopped(agent, event.succeeded)
        elif isinstance(event, on.Ready):
            self._bad_nodes.note_health(agent, self._roster.agents[agent].host, event.fault)
            self._roster.answer(agent, event.port, self._now)
        elif isinstance(event, on.Unfit):
            self._roster.answer(agent, None, self._now)
            if not (self._rendezvous.assigns_ranks or self.finish):
                self._finish(self._cause(event.problem, "launch"))

    # Snapshots

    def _on_snapshot(self, agent: str, event: Saved | Offered, attempt: Attempt) -> None:
        ledger = self._ledger
        if isinstance(event, Saved):
            ledger.on_saved(agent, event, self._now)
        elif why := ledger.on_offered(agent, event):
            attempt.consider(self._cause(why), self._now)

    def _secure(self) -> bool:
        """Whether the newest state is on disk, or cannot be written."""
        is_over = self._ledger.secure(self._now)
        self._pass_on_snapshots()
        return is_over

    def _pass_on_snapshots(self) -> None:
        ledger = self._ledger
        if ledger.must_save:
            ledger.must_save = False
            self._save()
        while ledger.outbox:
            self._pass_on(command := ledger.outbox.pop(0))
            if isinstance(command, Resume) and command.action == "use":
                copy = command.snapshot.copy
                step = copy.step if copy else None
                self._chronicle.note("resume", self._now, "the ranks have loaded", step=step)

    # Agents that go, and come back

    def _on_leaving(self, agent: str, reason: Cause) -> None:
        """It stays a member until it has stopped: its ranks may be writing a checkpoint."""
        host = self._roster.agents[agent].host
        if self._rendezvous.agents == 1:
            cause = reason
        elif self._rendezvous.agents:
            cause = reason._replace(summary=f"the agent on {host} has ended: {reason.summary}")
        else:
            cause = self._cause(f"{host} has left: {reason.summary}")
        self._remove(agent, cause)
        if self._attempt and agent in self._attempt.running:
            self._attempt.dropped[agent] = False
            self._attempt.consider(cause._replace(kind="membership"), self._now, is_orderly=True)

    def _on_link_lost(self, agent: str, host: str, cause: Cause) -> None:
        roster = self._roster
        if agent not in roster.gone and agent not in roster.lost:
            self._tell_of_loss(host, cause)
        self._forget(agent, cause)

    def _tell_of_loss(self, host: str, cause: Cause) -> None:
        self._decisions.append(do.Notice("warning", cause.summary))
        self._chronicle.note("node_lost", self._now, cause.summary, host=host)

    def _forget(self, agent: str, cause: Cause) -> None:
        self._roster.silence.pop(agent, None)
        self._remove(agent, cause)
        self._drop_out(agent, cause, is_silent=False)

    def _remove(self, agent: str, cause: Cause) -> None:
        self._roster.remove(agent)
        if not self._departure and self._roster.is_hopeless():
            self._departure = cause

    def _drop_out(self, agent: str, cause: Cause, is_silent: bool) -> None:
        self._unstarted.pop(agent, None)
        self._watch.forget(agent)
        self._ledger.forget(agent)
        if self._attempt and agent in self._attempt.running:
            self._attempt.lose(agent, cause, self._now, is_silent)

    def _await_fence(self, agent: str, is_silent: bool) -> None:
        if self._attempt and agent in self._attempt.running:
            self._leases.on_lost(agent, is_silent)

    def _hear(self, agent: str) -> None:
        self._leases.on_heard(agent, self._now)
        roster, host = self._roster, self._roster.agents[agent].host
        silence, roster.silence[agent] = roster.silence[agent], 0.0
        if agent in roster.lost or silence > self._named_after():
            self._decisions.append(do.Notice("info", f"{host} answers again"))
        if agent in roster.lost:
            roster.revive(agent, self._now)
            if why := agent not in roster.gone and roster.refusal(host, self._now):
                self._refused[agent] = self._cause(why, "launch")
                self._remove(agent, self._cause(why))

    def _count_silence(self, limit: float) -> None:
        """A pause of our own, or of the store, is not held against anyone."""
        roster, rendezvous = self._roster, self._rendezvous
        passed, self._ticked_at = min(self._now - self._ticked_at, 2 * rendezvous.beat), self._now
        word, named_after = "silent" if rendezvous.agents else "no heartbeat", self._named_after()
        for agent, before in roster.silence.items():
            silence = roster.silence[agent] = before + passed
            if silence <= min(limit, named_after):
                continue
            host, waited = roster.agents[agent].host, min(limit, silence)
            cause = self._cause(f"{host} is lost: {word} for {waited:g} s")
            if silence > limit and agent not in roster.lost:
                self._tell_of_loss(host, cause)
                self._await_fence(agent, is_silent=True)
                roster.lose(agent)
                self._drop_out(agent, cause, is_silent=True)
                if not self._departure and roster.is_hopeless():
                    self._departure = cause
            elif before <= named_after and agent not in roster.lost:
                text = f"{host} has been silent for {silence:.0f} s; it is lost after {limit:g} s"
                self._decisions.append(do.Notice("warning", text))
            if rendezvous.agents and silence > rendezvous.patience:
                self._remove(agent, cause)

    def _named_after(self) -> float:
        return min(_NAMED_AFTER, self._rendezvous.patience / 2)

    # The passing of time

    def _on_tick(self) -> None:
        roster, rendezvous, attempt = self._roster, self._rendezvous, self._attempt
        lease = self._renew_lease()
        end = self.finish or self._ending
        is_failing = end.cause if end else attempt and self._is_final(attempt)
        self._count_silence(rendezvous.lost_after if is_failing else lease)

        waiting_for = "" if attempt or end else self._shortage()
        self._leavers.update(filter(roster.is_live, self._let_go))
        self._let_go = set()
        for agent, start in self._unstarted.items():
            self._send(start, agent)
        for command in filter(None, [*self._ledger.standing, self._standing]):
            self._send(command)
        # Last, or an agent could learn of a new attempt before it has the old one's cause.
        self._send(self._heartbeat(waiting_for))
        self._watch.tick(self._now)
        self._steering.tick()
        if attempt and not attempt.cause:
            self._tell_of_nodes()
            self._chronicle.note_progress(self._now)
        if not (attempt or end):
            if self._now - self._forming_since > rendezvous.join_timeout and self._secure():
                waited = f"{rendezvous.join_timeout:g} s of waiting for"
                why = f"gave up after {waited} {waiting_for or 'the nodes to get ready'}"
                # Not saved: agents that come later may try again under the same id.
                cause, account = self._cause(why, "launch"), self._ledger.account
                self._standing = do.Finish(cause, speaker=roster.speaker(), account=account)
                self._chronicle.end(cause, self._now, account.skipped)
                self._send(self._standing)
        elif attempt and not attempt.cause and len(attempt.running) == len(attempt.members):
            self._grow(attempt)

    def _renew_lease(self) -> float:
        self._leases.is_replaceable = self._roster.may_do_without_one()
        return self._leases.lease

    def _heartbeat(self, waiting_for: str = "") -> do.Heartbeat:
        leases, lost = self._leases, self._roster.lost_node_ranks()
        return do.Heartbeat(
            bool(self._attempt), leases.lease, waiting_for, lost, leases.is_replaceable
        )

    def _shortage(self) -> str:
        fit, least = (
            self._roster.fit(),
            max(self._rendezvous.min_nodes, self._roster.required_nodes),
        )
        hosts = ", ".join(self._roster.agents[agent].host for agent in fit[:8]) or "none"
        if len(fit) >= least:
            return ""
        shortage = f"more nodes: {len(fit)} of at least {least} are here ({hosts})"
        return "; ".join(filter(None, (shortage, self._why_not_smaller())))

    def _why_not_smaller(self) -> str:
        """Empty unless the job's state needs more nodes than its flags do."""
        nodes, newest = self._roster.required_nodes, self._ledger.newest
        is_bound = newest and nodes > self._rendezvous.min_nodes
        return say.cannot_shrink(newest, nodes) if is_bound else ""

    def _grow(self, attempt: Attempt) -> None:
        size, spec = len(attempt.members), self._spec
        count, hosts = self._roster.growth(size, self._now)
        if hosts and not spec.no_grow and self._now - self._grown_at >= spec.grow_cooldown:
            self._grown_at = self._now
            why = f"the job grows from {size} to {count} nodes, with {name_hosts(hosts)}"
            attempt.consider(self._cause(why), self._now, is_orderly=True)

    # From state to state

    def _advance(self) -> None:
        attempt = self._attempt
        self._watch.advance(self._now)
        while self._watch.outbox:
            self._pass_on(*self._watch.outbox.pop(0))
        self._ledger.advance(self._now)
        self._pass_on_snapshots()
        if attempt and attempt.running:
            self._stop(attempt)
            self._let_leave(self._leavers.difference(attempt.members) if self._leavers else ())
        elif attempt:
            self._settle(attempt)
        elif self.finish:
            pass
        elif self._ending:
            self._finish_once_written(self._ending)
        elif cause := self._halt.cause if self._halt else self._departure:
            self._finish(cause)
        else:
            self._form()

    def _form(self) -> None:
        """No node that holds the job's state leaves, or is left out, before that is on disk."""
        ledger, roster = self._ledger, self._roster
        if self._leavers and self._secure():
            self._let_leave(self._leavers)
        members = roster.choose(self._members, self._now)
        if not members or (ledger.must_write_before(members) and not self._secure()):
            return
        self._why_same_nodes = ""
        if holders := ledger.holders_to_keep(members):
            members, self._why_same_nodes = list(holders), "other nodes could not get its state"
        if roster.are_ready(members) and self._leases.are_over(self._now):
            self._start(members)

    def _let_leave(self, agents: Iterable[str]) -> None:
        for agent in sorted(agents):
            self._leavers.remove(agent)
            self._let_go.add(agent)
            self._send(MayLeave(self._ledger.account), agent)

    def _start(self, members: list[str]) -> None:
        self._attempt, self._members = Attempt(members, self._now), tuple(members)
        self._standing = None
        self._watch.begin(self._attempt, self._number)
        self._tell_of_nodes()
        self._chronicle.begin(self._attempt, self._number, self._budget.left(self._now))
        baseline = self._ledger.begin(members, self._epoch + self._now)
        self._save()
        self._renew_lease()
        heartbeat = self._heartbeat()
        for agent, place in self._roster.place(members).items():
            given = place if self._rendezvous.assigns_ranks else None
            start = do.Start(self._budget.restarts, given, baseline, heartbeat)
            self._unstarted[agent] = start
            self._send(start, agent)

    def _stop(self, attempt: Attempt) -> None:
        if attempt.cause:
            self._chronicle.note_stop(self._now)
            signal = self._halt.signal if self._halt else 0
            before = self._standing
            has_full_grace = attempt.is_orderly or self._is_final(attempt)
            stop = do.Stop(attempt.cause, has_full_grace, signal)
            self._standing, self._unstarted = stop, {}
            if not (isinstance(before, do.Stop) and _urgent_part(before) == _urgent_part(stop)):
                self._save()
                self._send(stop)

    def _refusal(self, attempt: Attempt) -> str:
        """A failure that a lost node may have brought about uses up no restart."""
        cause = attempt.cause
        is_counted = cause and cause.is_failure and not attempt.lost_a_node
        return self._budget.refusal(cause, self._now) if cause and is_counted else ""

    def _is_final(self, attempt: Attempt) -> bool:
        is_fatal = attempt.is_out_of_time or (attempt.cause and attempt.cause.kind == "launch")
        return bool(self._halt or self._departure or is_fatal or self._refusal(attempt))

    def _settle(self, attempt: Attempt) -> None:
        self._attempt, self._unstarted = None, {}
        if not attempt.has_failed:
            self._chronicle.end_attempt(attempt, None, self._now)
            self._ledger.close(has_succeeded=True, likeness="")
            self._finish(None)
            return
        roster = self._roster
        attempt.cause = attempt.settled_cause({a: roster.agents[a].host for a in attempt.reports})
        cause = attempt.cause or self._cause("a node has stopped its ranks")
        self._chronicle.end_attempt(attempt, cause, self._now)
        self._last_cause = cause.summary
        verdict = judge_nodes(attempt, cause, roster, self._bad_nodes)
        attempt.lost_a_node |= verdict.is_replaced
        is_own_failure = cause.is_failure and not attempt.lost_a_node
        self._ledger.close(has_succeeded=False, likeness=likeness(cause) if is_own_failure else "")
        # With no restarts and no spare in a lost node's place, a script is never run twice.
        is_wanted = self._spec.recovers or cause.kind == "request"
        is_fatal = cause.kind == "launch" or not (
            is_wanted or attempt.dropped or verdict.is_replaced or self._halt
        )
        # Where any agent may come, one may yet replace a node that is of no use.
        refusal = self._refusal(attempt) or (verdict.hopeless if self._rendezvous.agents else "")
        if attempt.is_out_of_time:
            self._finish(cause, cause)
        elif refusal or is_fatal:
            self._finish(cause, cause, refusal if self._spec.restarts else "")
        elif end := self._halt.cause if self._halt else self._departure:
            why_not_smaller = "" if self._halt else self._why_not_smaller()
            if not cause.is_failure:
                self._finish(end, end if end.summary == cause.summary else cause, why_not_smaller)
            elif end.kind == "signal" or cause.secondhand:
                self._finish(end, cause, why_not_smaller)
            else:  # a rank's own error says more than the loss that came with it
                self._finish(cause, cause, end.summary if self._spec.restarts else "")
        else:
            self._restart(attempt, cause)

    def _restart(self, attempt: Attempt, cause: Cause) -> None:
        is_counted = cause.is_failure and not attempt.lost_a_node
        if is_counted:
            self._budget = self._budget.after(cause, self._now, self._now - attempt.began)
            count_against_node(attempt, cause, self._roster, self._bad_nodes, self._now)
        pause = self._budget.delay() if is_counted else 0
        self._roster.note_drops(attempt.to_blame(), self._now)
        self._roster.reopen()
        self._number, self._forming_since = self._number + 1, self._now + pause
        speaker, lost = self._roster.speaker(), self._roster.lost_node_ranks()
        self._standing = do.Prepare(cause, self._budget.restarts, is_counted, pause, speaker, lost)
        self._save()
        self._send(self._standing)
        self._form()

    def _finish(self, cause: Cause | None, last: Cause | None = None, verdict: str = "") -> None:
        self._ending = do.Finish(cause, last, verdict)
        self._finish_once_written(self._ending)
        if self._ending:
            self._save()

    def _finish_once_written(self, ending: do.Finish) -> None:
        roster, ledger, (cause, last, verdict) = self._roster, self._ledger, ending[:3]
        if (cause or not ledger.needs_no_write_after_success()) and not self._secure():
            return
        account, self._ending = ledger.account, None
        if account.problem and not cause:
            why = f"the ranks have succeeded, but {say.describe_unwritten(account)}"
            cause, account = self._cause(why, "launch"), account._replace(step=-1, problem="")
        lost, dropped = roster.lost_node_ranks(), self._bad_nodes.saved.dropped
        sick = sick_members(dropped) if cause and cause.is_failure else ()
        # If the job needs every node, the verdict is Slurm's, which may requeue it.
        releases = bool(lost) and (self._rendezvous.agents or 0) > self._rendezvous.min_nodes
        self._standing = do.Finish(
            cause, last, verdict, roster.speaker(), lost, dropped, sick, releases, account
        )
        self._chronicle.end(cause, self._now, account.skipped)
        self._save()
        self._send(self._standing)

    def _save(self) -> None:
        roster, attempt = self._roster, self._attempt
        summary = do.Summary(
            clock=self._now,
            attempt=self._number,
            began=attempt.began if attempt else 0,
            is_running=bool(attempt),
            members=self._members,
            agents=tuple((agent, j.host, j.node_rank) for agent, j in roster.agents.items()),
            gone=tuple(sorted(roster.gone)),
            drops=tuple(roster.drops),
            restarts=self._budget.restarts,
            failures=self._budget.failures,
            standing=self._standing,
            ending=self._ending,
            history=self._ledger.history,
            blame=self._bad_nodes.saved,
            patience=self._watch.hangs.patience,
            dead_by=tuple(self._leases.dead_by.items()),
            last_cause=self._last_cause,
            setback=self._setback,
            has_ended=self._chronicle.has_ended,
        )
        self._decisions.append(summary)

    # For the owner

    def abandon(self, fatal: Cause | None) -> list[do.Decision]:
        """Call it before resigning. If the job cannot go on, no successor may live to say so.
        `fatal` is why this node leaves, if it takes the store with it.
        """
        if (end := self._departure or fatal) and not self._chronicle.has_ended:
            if attempt := self._attempt:
                self._chronicle.end_attempt(attempt, attempt.cause, self._now)
            self._chronicle.end(end, self._now, self._ledger.account.skipped)
            self._save()
        return self._take_decisions()

    def _steer(self) -> None:
        steering, finish = self._steering, self.finish
        if self._attempt and any(request.action == "report" for request in steering.open):
            self._chronicle.note_progress(self._now, is_wanted=True)
            self._publish()  # before the answer, on which the asker reads the record
        if steering.open:
            how = finish.cause.summary if finish and finish.cause else "it has succeeded"
            end, now = f"the job has ended: {how}" * bool(finish), self._now
            moment = Moment(
                now,
                self._epoch + now,
                self._attempt,
                self._number,
                not self._unstarted,
                end,
                self._why_not_smaller(),
                self._why_same_nodes,
            )
            steering.advance(moment, self._status)
        while steering.outbox:
            self._pass_on(*steering.outbox.pop(0))

    def _publish(self) -> None:
        events, self._chronicle.outbox = self._chronicle.outbox, []
        self._decisions += events
        is_due = self._now >= self._status_due and not self.finish
        if self._spec.metrics_file and (events or is_due):
            self._status_due = self._now + _STATUS_EVERY
            self._decisions.append(self._status())

    def _status(self, ranks: Mapping[str, tuple[RankState, ...]] = {}) -> Status:
        attempt, roster, work = self._attempt, self._roster, self._chronicle.work
        phase = "stopping" if self._ending else "forming"
        if attempt:
            phase = "stopping" if attempt.cause else "running"
        end, members = self.finish, set(self._members or roster.agents)
        nodes = (
            NodeState(joined.host, roster.state_of(agent, members), ranks.get(agent, ()))
            for agent, joined in roster.agents.items()
        )
        return Status(
            phase="ended" if end else phase,
            attempt=self._number,
            restarts=self._budget.restarts,
            restarts_left=self._budget.left(self._now),
            last_cause=self._last_cause,
            quiet_for=max(self._epoch + self._now - work.moved, 0) if work.basis else None,
            step=work.step,
            nodes=tuple(nodes),
            exit_status=end and (end.cause.status if end.cause else 0),
            setback=self._setback,
        )

    # Sending

    def _tell_of_nodes(self) -> None:
        for alert in self._bad_nodes.news(self._members):
            self._pass_on(alert)

    def _pass_on(self, command: do.Command, agent: str = "") -> None:
        if isinstance(command, do.Stacks | Answer) and not agent:
            self._decisions.append(command)
        elif isinstance(command, do.Alert):
            event, text, _, host, rank, _, from_step, to_step = command
            if from_step is not None and to_step is not None:
                self._setback = Setback(event, from_step, to_step)
            self._chronicle.note(
                event, self._now, text, host=host, rank=rank, from_step=from_step, to_step=to_step
            )
            self._send(command._replace(speaker=self._roster.speaker()))
        else:
            self._send(command, agent)

    def _send(self, command: do.Command, agent: str = "") -> None:
        self._serial += 1
        self._decisions.append(do.Order(agent, self._term, self._serial, self._number, command))

    def _cause(self, summary: str, kind: str = "membership", status: int = LAUNCH_FAILED) -> Cause:
        return Cause(kind, status, summary, self._epoch + self._now)


def _urgent_part(stop: do.Stop) -> tuple[object, ...]:
    """What changes an agent's conduct. A better cause alone can wait for the next tick."""
    return stop.has_full_grace, stop.signal, stop.cause.secondhand
