"""The supervisor's side of the rendezvous: waits for a seat, and says how each round went."""

from __future__ import annotations

import time
from collections.abc import Callable

from nodelaunch.elastic.contact import Contact
from nodelaunch.elastic.view import Seat
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.node.health import check_health
from nodelaunch.node.node import Node
from nodelaunch.node.rounds import Rounds
from nodelaunch.plan.meeting import Meeting
from nodelaunch.plan.ranks import Plan
from nodelaunch.report.outcome import Cause, Outcome
from nodelaunch.report.text import describe_cause
from nodelaunch.wording import counted

_GOODBYE_WAIT = 0.5


class ElasticRounds(Rounds):
    def __init__(self, node: Node, meeting: Meeting) -> None:
        super().__init__(node)
        self.has_peers, self.agreed = True, False
        self._meeting, self._host = meeting, node.job.world.host
        self._news = 0  # grows with whatever could change what we wait for
        self._round = self._answered = -1  # the last that we ran in, and got ready for
        self._recheck_at = 0.0
        self._said = ""  # what we last said we were waiting for
        self._running = self._cause_untold = self._has_left = self._is_unfit = False
        self._contact = Contact(node, meeting, self._on_news)
        node.orders.on_stop.append(self._leave)

    def next_plan(self, last: Outcome | None, as_spare: Callable[[], object]) -> Plan | None:
        self._running, self._cause_untold = False, bool(last and not last.cause)
        if last:
            self._tell("stopped" if last.cause else "done", self._round, self._own(last.cause))
            if last.survivors:
                self._contact.fail("processes here have outlived SIGKILL")
        waiting_since = time.monotonic()
        while not self._is_over():
            view = self._contact.view
            if view.seat and view.round > self._round:
                if plan := self._take_seat(view.seat):
                    return plan
            elif view.round > self._round and self._must_get_ready():
                self._get_ready()
            else:
                if view.running:  # a spare may wait for as long as the job runs
                    waiting_since = time.monotonic()
                if view.running and view.round > self._round and not self._is_unfit:
                    seen = self._news
                    as_spare()
                    if self._news != seen:
                        continue
                self._wait(waiting_since + self._meeting.join_timeout - time.monotonic())
        return None

    def ending(self, cause: Cause | None) -> None:
        if own := self._own(cause):
            self._tell("stopping", self._round, own)

    def grace(self) -> float:
        spec, view = self.node.spec, self._contact.view
        short = self._contact.is_cut_off or (view.ending and not view.patient)
        return spec.restart_grace if short and not self.node.orders.stop else spec.grace

    def close(self) -> None:
        contact, orders, stop = self._contact, self.node.orders, self.node.orders.stop
        self._leave()
        self.node.loop.run_until(
            lambda: not contact.view.is_awaited or contact.trouble or orders.stop is not stop,
            _GOODBYE_WAIT if stop else 2 * self._meeting.lost_after,
        )

    def _is_over(self) -> bool:
        view, stop = self._contact.view, self.node.orders.stop
        if view.closed and not stop:
            self.cause, self.verdict, self.agreed = view.ending, view.verdict, True
            return True
        self.cause = stop or self._contact.fatal
        return bool(self.cause)

    def _must_get_ready(self) -> bool:
        recheck = self._is_unfit and time.monotonic() >= self._recheck_at
        return self._contact.view.round > self._answered or recheck

    def _get_ready(self) -> None:
        node, view = self.node, self._contact.view
        self._answered = view.round
        if self._cause_untold and view.ending:
            node.console.error(describe_cause(view.ending))  # no rank here has failed with it
        self._cause_untold = False
        if view.restarts > self._restarts and self._round >= 0:
            self.pause_for_restart(view.restarts, view.pause)
        self._restarts = view.restarts
        problem = check_health(node)
        if problem and not self._is_unfit:
            node.console.warning(f"{problem}; this node stays out until it passes")
        self._is_unfit = bool(problem)
        self._recheck_at = time.monotonic() + max(node.spec.grow_cooldown, self._meeting.beat)
        self._tell("unfit" if problem else "ready", self._answered, port=node.job.claim_port())

    def _take_seat(self, seat: Seat) -> Plan | None:
        view, job = self._contact.view, self.node.job
        self._round, self.interruption = view.round, None
        if view.ending:  # it ended before we saw it begin
            self._cause_untold = True
            self._tell("stopped", self._round)
            return None
        self._tell("running", self._round)
        self._running, self._said = True, ""
        origin = f"round {self._round}, {counted(seat.nodes, 'node')}"
        world = job.world._replace(**seat._asdict(), origin=origin)
        return job.plan(self._round, world, view.restarts)

    def _wait(self, left: float) -> None:
        what, seen = self._awaited(), self._news
        if left <= 0:
            what = what or f"a round to form at {self._contact.store}"
            limit = self._meeting.join_timeout
            self._contact.fail(f"gave up after {limit:g} s of waiting for {what}")
            return
        if what and what != self._said:
            self._said = what
            self.node.console.info(f"waiting for {what}")
        self.node.loop.run_until(lambda: self._news != seen or self.node.orders.stop, min(left, 1))

    def _awaited(self) -> str:
        """Empty for a wait that is a matter of course."""
        contact, view, least = self._contact, self._contact.view, self._meeting.least
        if not view.is_known or contact.is_cut_off:
            trouble = contact.trouble or ("no answer" if view.is_known else "")
            return trouble and f"{contact.store} ({trouble})"
        if not view.running and len(view.hosts) < least:
            hosts = ", ".join(view.hosts[:8]) or "none"
            return f"more nodes: {len(view.hosts)} of at least {least} are here ({hosts})"
        if view.running and view.round > self._round and not self._is_unfit:
            return "a place in the job, as a spare"
        return ""

    def _on_news(self) -> None:
        self._news += 1
        if self._running:
            self.interruption = self.interruption or self._reason_to_interrupt()

    def _reason_to_interrupt(self) -> Cause | None:
        contact, view = self._contact, self._contact.view
        if cause := contact.fatal or view.ending:
            return cause
        if not view.seat or view.round > self._round:
            why = f"the other nodes took {self._host} for lost"
        elif contact.is_cut_off:  # they will have gone on, and our ranks must not outlive that
            silence = self._meeting.lost_after
            why = f"on {self._host}, {contact.store} has not answered for {silence:g} s"
        else:
            return None
        return Cause.now("membership", LAUNCH_FAILED, why)

    def _tell(self, state: str, round: int, cause: Cause | None = None, **more: int) -> None:
        self._contact.send(state={"state": state, "round": round, **more}, cause=cause)

    def _own(self, cause: Cause | None) -> Cause | None:
        """What the other nodes should hear of it. A reason to leave comes with the goodbye."""
        if not cause or cause is self._contact.fatal or cause.kind == "signal":
            return None
        return cause._replace(error=cause.error[-8000:])

    def _leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            reason = self.node.orders.stop or self._contact.fatal
            why = f"{self._host} has left" + (f": {reason.summary}" if reason else "")
            self._contact.send(goodbye=Cause.now("membership", LAUNCH_FAILED, why))
