"""The supervisor's side of the rendezvous: waits for a seat, and says how each round went."""

from __future__ import annotations

import json
import os
import socket
import time

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.node.channel import LineReader, Message, encode
from nodelaunch.node.health import check_health
from nodelaunch.node.node import Node
from nodelaunch.node.outlet import Outlet
from nodelaunch.node.rounds import Rounds
from nodelaunch.node.spawn import own_python, spawn
from nodelaunch.plan.meeting import Meeting
from nodelaunch.plan.ranges import counted
from nodelaunch.plan.ranks import Plan
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import Cause, Outcome
from nodelaunch.report.secrets import redact_fields
from nodelaunch.report.text import describe_cause, endpoint

_GOODBYE_WAIT = 0.5


class ElasticRounds(Rounds):
    def __init__(self, node: Node, meeting: Meeting) -> None:
        super().__init__(node)
        self.has_peers, self.agreed = True, False
        self._meeting = meeting
        self._where = endpoint(meeting.host, meeting.port)
        self._view: Message = {}
        self._news = 0  # grows with whatever could change what we wait for
        self._round = self._answered = -1  # the last that we ran in, and got ready for
        self._restarts = self._progress = self._missed_beats = 0
        self._progress_told = self._recheck_at = 0.0
        self._fatal: Cause | None = None
        self._trouble = self._said = ""
        self._running = self._cause_untold = self._has_left = self._is_unfit = False
        node.orders.on_stop.append(self._leave)
        self._start_helper()
        self._count_silence()

    def next_plan(self, last: Outcome | None) -> Plan | None:
        self._running, self._cause_untold = False, bool(last and not last.cause)
        if last:
            self._tell("stopped" if last.cause else "done", self._round, self._own(last.cause))
            if last.survivors:
                self._fail("processes here have outlived SIGKILL")
        waiting_since = time.monotonic()
        while not self._is_over():
            view = self._view
            if view.get("seat") and view["round"] > self._round:
                if plan := self._take_seat():
                    return plan
            elif view and view["round"] > self._round and self._must_get_ready():
                self._get_ready()
            else:
                if view.get("running"):  # a spare may wait for as long as the job runs
                    waiting_since = time.monotonic()
                self._wait(waiting_since + self._meeting.join_timeout - time.monotonic())
        return None

    def ending(self, cause: Cause | None) -> None:
        if own := self._own(cause):
            self._tell("stopping", self._round, own)

    def grace(self) -> float:
        spec, ending = self.node.spec, self._view.get("ending")
        short = self._is_cut_off() or (ending and not self._view["patient"])
        return spec.restart_grace if short and not self.node.orders.stop else spec.grace

    def close(self) -> None:
        node = self.node
        self._leave()
        if not self._view:
            return
        # The others must hear of our leaving; and if we hold the store, of the job's end.
        patience = _GOODBYE_WAIT if node.orders.stop else 2 * self._meeting.lost_after
        needed = "others" if self._view["holds_store"] else "present"
        stop = node.orders.stop
        node.loop.run_until(
            lambda: not self._view[needed] or self._trouble or node.orders.stop is not stop,
            patience,
        )

    # Between rounds

    def _is_over(self) -> bool:
        self.cause = self.node.orders.stop or self._fatal
        if self._view.get("closed") and not self.node.orders.stop:
            self.cause, self.verdict = Cause.from_json(self._view["ending"]), self._view["verdict"]
            self.agreed = True
            return True
        return bool(self.cause)

    def _must_get_ready(self) -> bool:
        recheck = self._is_unfit and time.monotonic() >= self._recheck_at
        return self._view["round"] > self._answered or recheck

    def _get_ready(self) -> None:
        node, view = self.node, self._view
        self._answered = view["round"]
        if self._cause_untold and (cause := Cause.from_json(view["ending"])):
            node.console.error(describe_cause(cause))  # no rank here has failed with it
        self._cause_untold = False
        if view["restarts"] > self._restarts and self._round >= 0:
            self.pause_for_restart(view["restarts"], view["pause"])
        self._restarts = view["restarts"]
        problem = check_health(node)
        if problem and not self._is_unfit:
            node.console.warning(f"{problem}; this node stays out until it passes")
        self._is_unfit = bool(problem)
        self._recheck_at = time.monotonic() + max(node.spec.grow_cooldown, self._meeting.beat)
        self._tell("unfit" if problem else "ready", self._answered, port=node.job.claim_port())

    def _take_seat(self) -> Plan | None:
        view, job = self._view, self.node.job
        self._round, self.interruption = view["round"], None
        if view["ending"]:  # it ended before we saw it begin
            self._cause_untold = True
            self._tell("stopped", self._round)
            return None
        self._tell("running", self._round)
        self._running, self._said = True, ""
        address, port = view["master"]
        world = job.world._replace(**view["seat"], master_addr=address, master_port=port)
        origin = f"round {self._round}, {counted(world.nodes, 'node')}"
        return job.plan(self._round, world._replace(origin=origin), view["restarts"])

    def _wait(self, left: float) -> None:
        view, least, seen = self._view, self._meeting.least, self._news
        what = ""
        if not view or self._is_cut_off():
            trouble = self._trouble or ("no answer" if view else "")
            what = trouble and f"the rendezvous store at {self._where} ({trouble})"
        elif not view["running"] and len(view["hosts"]) < least:
            hosts = ", ".join(view["hosts"][:8]) or "none"
            what = f"more nodes: {len(view['hosts'])} of at least {least} are here ({hosts})"
        elif view["running"] and view["round"] > self._round and not self._is_unfit:
            what = "a place in the job, as a spare"
        if left <= 0:
            what = what or f"a round to form at {self._where}"
            self._fail(f"gave up after {self._meeting.join_timeout:g} s of waiting for {what}")
            return
        if what and what != self._said:
            self._said = what
            self.node.console.info(f"waiting for {what}")
        self.node.loop.run_until(lambda: self._news != seen or self.node.orders.stop, min(left, 1))

    # The helper

    def _start_helper(self) -> None:
        node, job = self.node, self.node.job
        self._line, theirs = socket.socketpair()
        self._log = os.memfd_create("helper")
        with theirs:
            stdio = (theirs.fileno(), theirs.fileno(), self._log)
            argv = own_python("nodelaunch.elastic.helper")
            node.tree.adopt(spawn(argv, node.machine.environ, stdio), self._on_exit, spare=True)
        self._out = Outlet(node.loop, self._line.fileno())
        LineReader(node.loop, self._line.fileno(), self._on_line, lambda: None)
        setup: Message = {"given": node.spec.given, "meeting": self._meeting, "id": job.id}
        setup |= {"run_id": job.run_id, "host": job.world.host, "ranks": job.world.local_size}
        self._out.write(encode(setup))

    def _send(self, **message: object) -> None:
        self._out.write(encode(redact_fields(message, self.node.machine.environ)))

    def _tell(self, state: str, round: int, cause: Cause | None = None, **more: int) -> None:
        self._send(state={"state": state, "round": round, **more}, cause=cause)

    def _own(self, cause: Cause | None) -> Cause | None:
        """What the other nodes should hear of it. A reason to leave comes with the goodbye."""
        if not cause or cause is self._fatal or cause.kind == "signal":
            return None
        return cause._replace(error=cause.error[-8000:])

    def _leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            reason = self.node.orders.stop or self._fatal
            why = f"{self.node.job.world.host} has left" + (f": {reason.summary}" if reason else "")
            self._send(goodbye=Cause.now("membership", LAUNCH_FAILED, why))

    def _on_line(self, line: bytes) -> None:
        message = json.loads(line)
        self._news += "beat" not in message
        if "view" in message:
            self._on_view(message["view"])
        elif "beat" in message:
            self._on_beat(message["beat"])
        elif "fatal" in message:
            self._fail(message["fatal"], message["status"])
            self._trouble = message["fatal"]
        else:
            self._trouble = message["trouble"]
            if message["gone"] and self._meeting.store_is_a_node:
                self._fail(f"the rendezvous store at {self._where} has gone with its host's agent")

    def _on_view(self, view: Message) -> None:
        if view["warning"] and not self._view.get("warning"):
            self.node.console.warning(view["warning"])
        self._view = view
        if self._running and (view["ending"] or not view["seat"] or view["round"] > self._round):
            dropped = f"the other nodes took {self.node.job.world.host} for lost"
            self._interrupt(
                Cause.from_json(view["ending"]) or Cause.now("membership", LAUNCH_FAILED, dropped)
            )

    def _on_beat(self, progress: int) -> None:
        self._missed_beats, self._trouble = 0, ""
        if progress != self._progress:
            self._progress, self.node.progress_elsewhere = progress, time.monotonic()
        if self._running and self.node.spec.watches_for_hangs:
            latest = max((rank.progress_at() for rank in self.node.ranks), default=0)
            self._send(progressed=latest > self._progress_told)
            self._progress_told = latest

    def _count_silence(self) -> None:
        """In beats, so that a pause of this whole machine is not held against the store."""
        meeting = self._meeting
        self.node.loop.after(meeting.beat, self._count_silence)
        self._missed_beats += bool(self._view)
        silence = f"the rendezvous store at {self._where} has not answered for"
        if self._missed_beats * meeting.beat > meeting.store_timeout:
            self._trouble = self._trouble or "no answer"
            self._fail(
                f"{silence} {meeting.store_timeout:g} s: its host is lost, or we are cut off"
            )
        elif self._is_cut_off():
            # The others will have gone on without us. Our ranks must not outlive that.
            why = f"on {self.node.job.world.host}, {silence} {meeting.lost_after:g} s"
            self._interrupt(Cause.now("membership", LAUNCH_FAILED, why))

    def _is_cut_off(self) -> bool:
        return self._missed_beats * self._meeting.beat > self._meeting.lost_after

    def _on_exit(self, code: int, _: object) -> None:
        size = os.fstat(self._log).st_size
        said = last_words(os.pread(self._log, 4000, max(size - 4000, 0))).text.rpartition("\n")[2]
        self._trouble = f"the rendezvous helper ended with status {code}: {said}"
        self._fail(self._trouble)

    def _interrupt(self, cause: Cause) -> None:
        self.interruption = self.interruption or cause

    def _fail(self, why: str, status: int = LAUNCH_FAILED) -> None:
        self._fatal = self._fatal or Cause.now("launch", status, why)
        self._news += 1
        self._interrupt(self._fatal)
