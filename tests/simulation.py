"""The real coordinator and agents' lifecycle, on a fake clock, a bad network and bad nodes.

A history follows from its `Scenario` alone. `Simulation.run` raises AssertionError if a promise
is broken.
"""

import heapq
import inspect
import itertools
import math
import random
import textwrap
from functools import partial
from typing import NamedTuple

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.causes import Cause
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.events import Asked
from nodelaunch.control.evidence import Progress, Symptom, describe_fault
from nodelaunch.control.lifecycle import Exit, GetReady, Lifecycle, RunRanks
from nodelaunch.control.news import Request
from nodelaunch.control.phases import Summary, may_act_on
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import Rendezvous
from nodelaunch.transport.link import Link
from nodelaunch.transport.mailboxes import with_report

FAULTS = ("rank", "rank", "two ranks", "hang", "crash", "partition", "leave", "takeover", "pause")
FAULTS += ("restart", "drain")  # the owner's
FAULTS += ("slow", "sick", "unfit")  # of one node
HARMLESS = {"rank", "two ranks", "hang", "sick"}  # with only these, every node stays available
TICK = 1.001  # a real timer is always a little late
SLOW_WORK = 45  # long enough for a straggler to be found
WORK, HANG_TIMEOUT, GRACE, HORIZON = 6, 3, 2, 600


class Fault(NamedTuple):
    time: float
    kind: str
    node: int
    lasts: float


class Scenario(NamedTuple):
    least: int
    most: int
    nodes: int
    is_closed: bool  # as under run and submit, where no more agents can come
    restarts: int
    delay: float  # the longest that a message takes
    faults: tuple[Fault, ...]
    seed: int  # for the delays, the duplicates and the clocks


def make_scenario(choose):
    """`choose(least, most)` gives a whole number."""
    least = choose(1, 3)
    most = least + choose(0, 1)
    nodes = most + choose(0, 2)
    faults = [
        Fault(
            choose(0, 150) / 10,
            FAULTS[choose(0, len(FAULTS) - 1)],
            choose(0, nodes - 1),
            choose(1, 120) / 10,
        )
        for _ in range(choose(0, 5))
    ]
    terms = (bool(choose(0, 1)), choose(0, 2), (0.01, 0.2, 0.8)[choose(0, 2)])
    return Scenario(least, most, nodes, *terms, tuple(faults), choose(0, 1 << 30))


def remove_guard(monkeypatch, function, old, new):
    """Replace some of a function's text, for every caller."""
    source, defined = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    source = "from __future__ import annotations\n" + source.replace(old, new)
    exec(source, function.__globals__, defined)
    changed = defined[function.__name__]
    monkeypatch.setattr(function, "__code__", getattr(changed, "fget", changed).__code__)


class Term:
    def __init__(self, sim, number, predecessor):
        self.number, self.paused_until = number, 0
        summary = sim.summaries[max(sim.summaries)]
        self.skew = sim.chance.uniform(-1000, 1000)
        clocks = (sim.now + self.skew, sim.epoch + sim.now + self.skew)
        self.coordinator = Coordinator(
            sim.spec, sim.rendezvous, *clocks, number, summary, predecessor
        )
        self.is_alive, self.node = True, None


class Node:
    """Carries out the steps of a real `Lifecycle`, with two ranks that are only a state."""

    holds_state = is_writing = False

    def __init__(self, sim, number):
        self.sim, self.name = sim, f"node{number}"
        self.skew = sim.chance.uniform(-1000, 1000)
        self.lifecycle = Lifecycle(
            self.name, sim.spec, sim.rendezvous, Link(), self.post, (self.now, self.now)
        )
        self.send = self.lifecycle.report
        self.term, self.reports = sim.terms[0], ()
        self.is_alive, self.cut_until, self.heard_at = True, -1, 0
        self.unheard_at = -100  # when the coordinator last had reason to take it for lost
        self.attempt, self.ranks = -1, "none"  # or running, stopping
        self.own, self.failed_at, self.progress_at = None, 0, 0
        self.is_slow, self.symptoms, self.unfit_until, self.told_fault_in = False, (), -1, -1
        self.send(on.Joined(self.name, number, 2, sim.rendezvous.limits(sim.spec)))
        self.act()
        sim.after(sim.chance.random(), self.beat)

    @property
    def now(self):
        return self.sim.now + self.skew

    def post(self, report):
        self.reports = with_report(self.reports, report)
        if self.sim.now >= self.cut_until:
            self.sim.transmit(self.sim.handle, self.term, self.reports)

    def receive(self, order):
        is_reached = self.is_alive and self.sim.now >= self.cut_until
        if is_reached and self.lifecycle.on_order(order, self.now):
            self.heard_at = self.sim.now
            self.sim.check_order(order)
            self.obey(order)
            self.act()

    def obey(self, order):
        match order.command:
            case do.StacksQuery(number):
                self.send(on.StacksReply(number, (), self.progress()))
            case do.SlownessQuery(rank) if self.runs(order.attempt) and rank in self.own_ranks:
                self.send(on.SlownessReply(rank, ("heat",), is_hardware=True))

    def beat(self):
        sim, lifecycle = self.sim, self.lifecycle
        if not self.is_alive:
            return
        sim.after(1, self.beat)
        if self.term is not sim.terms[-1]:
            self.unheard_at = sim.now
            if sim.now >= self.cut_until and sim.chance.random() < 0.7:
                self.term = sim.terms[-1]
        self.count_silence()
        if 0 <= lifecycle.lease_left < 1:
            sim.after(lifecycle.lease_left + 0.001, self.count_silence)
        self.send(on.Beat(self.progress()))
        is_overdue = sim.now - self.heard_at > lifecycle.heartbeat.lease + 0.01
        assert not (self.ranks == "running" and is_overdue), "ranks have outlived their lease"

    def count_silence(self):
        self.lifecycle.count_silence(self.now)
        self.act()

    def progress(self):
        if self.attempt < 0:
            return None
        if self.ranks == "running" and self.attempt not in self.sim.hung:
            self.progress_at = self.sim.now
        quiet, shares = self.sim.now - self.progress_at, (0.9 if self.is_slow else 0.3, 0.3)
        if self.is_slow and self.ranks == "running":
            self.sim.slow.setdefault(self.attempt, set()).add(self.name)
        work = tuple(zip(self.own_ranks, shares, strict=True))
        return Progress(self.attempt, quiet, quiet, True, work=work)

    def act(self):
        lifecycle = self.lifecycle
        if self.ranks == "running":
            told = lifecycle.interruption(self.name)
            if lifecycle.exit_cause:
                self.stop(None)
            elif told:
                self.stop(told if told.secondhand and told.kind != "rank" else None)
        if self.ranks == "stopping":  # the grace may have shrunk
            left = self.failed_at + lifecycle.grace() - self.sim.now
            self.sim.after(max(left, 0), self.report_stopped, self.attempt)
        while self.is_alive and (step := lifecycle.next_step(self.now, self)) is not None:
            self.take_step(step)

    def take_step(self, step):
        match step:
            case GetReady():
                self.sim.after(self.sim.chance.uniform(0, 0.1), self.finish_check)
            case RunRanks(attempt, start):
                self.sim.check_start(self, attempt, start)
                self.attempt, self.ranks, self.progress_at = attempt, "running", self.sim.now
                self.place = start.place
                self.own_ranks = (start.place.first_rank, start.place.first_rank + 1)
                self.send(on.Started(attempt))
                self.start(start)
            case Exit(finish, is_decided):
                self.send(on.Exited(finish.cause, is_decided))
                self.is_alive = False

    def finish_check(self):
        if not self.is_alive:
            return
        result = on.Ready(0, 20_000, describe_fault(self.symptoms))
        if self.sim.now < self.unfit_until:
            result = on.Unfit(0, "its health check fails")
        elif self.symptoms:
            self.told_fault_in = self.lifecycle.attempt
        self.lifecycle.on_checked(result, self.now)
        self.act()

    def start(self, start):
        self.sim.after(WORK, self.succeed, self.attempt, self.sim.now)

    def succeed(self, attempt, began=-math.inf):
        sim = self.sim
        if attempt in sim.slow and sim.now < began + SLOW_WORK:
            sim.after(1, self.succeed, attempt, began)
        elif self.runs(attempt) and attempt not in sim.hung | sim.broken:
            self.ranks = "none"
            self.lifecycle.on_stopped(on.Stopped(attempt, succeeded=True), None)
            self.act()

    def runs(self, attempt):
        return self.is_alive and self.ranks == "running" and self.attempt == attempt

    def fail(self, attempt, secondhand=False):
        if self.runs(attempt):
            cause = self.cause("rank", f"{self.name} at {self.sim.now}", secondhand)
            if not secondhand:
                self.sim.failures.setdefault(attempt, []).append((self.sim.now, self, cause))
            self.stop(cause, slow_by=0 if secondhand else self.sim.chance.choice([0, 0, 1.5]))

    def stop(self, own, slow_by=0):
        """A culprit may be slow to exit, and so be reported after its victims."""
        sim = self.sim
        self.ranks, self.own, self.failed_at = "stopping", own, sim.now
        sim.after(slow_by, self.report_stopping, self.attempt)
        sim.after(slow_by + sim.chance.uniform(0, GRACE), self.report_stopped, self.attempt)
        sim.lose_peer(self.attempt)

    def is_stopping(self, attempt):
        return self.is_alive and self.ranks == "stopping" and self.attempt == attempt

    def report_stopping(self, attempt):
        if self.is_stopping(attempt):
            self.send(on.Stopping(attempt, self.own, self.sim.now - self.failed_at))

    def report_stopped(self, attempt):
        if self.is_stopping(attempt):
            self.ranks, age = "none", self.sim.now - self.failed_at
            stopped = on.Stopped(attempt, False, self.own, age, symptoms=self.symptoms)
            self.lifecycle.on_stopped(stopped, self.own)
            self.act()

    def cause(self, kind, summary, secondhand=False):
        rank = self.own_ranks[0] if kind == "rank" else None
        return Cause(kind, 1, summary, self.now, rank, secondhand=secondhand)


class Simulation:
    node_class, epoch = Node, 0

    def __init__(self, scenario):
        self.scenario, self.chance = scenario, random.Random(scenario.seed)
        self.spec = self.spec_for(scenario)
        agents = scenario.nodes if scenario.is_closed else None
        self.rendezvous = Rendezvous(
            scenario.least, scenario.most, agents, True, 1, 5, 10, 40, 20, 2
        )
        self.now, self.queue, self.count = 0.0, [], itertools.count()
        self.summaries = {0: Summary()}  # by term
        self.slow = {}  # by attempt: the nodes that have slowed it
        self.hung, self.broken, self.failures = set(), set(), {}  # by attempt, as are these two
        self.causes, self.places = {}, {}
        self.counted, self.finishes = set(), set()
        self.terms, self.nodes = [], []
        self.take_over(None)
        self.nodes += [self.node_class(self, number) for number in range(scenario.nodes)]
        self.terms[0].node = None if scenario.is_closed else self.nodes[0]
        for fault in scenario.faults:
            self.after(fault.time, self.inject, fault)

    def spec_for(self, scenario):
        flags = {"nnodes": f"{scenario.least}:{scenario.most}", "max_restarts": scenario.restarts}
        return Spec().replace(
            **flags, hang_timeout=HANG_TIMEOUT, grow_cooldown=5, on_straggler="drop"
        )

    def run(self):
        while any(node.is_alive for node in self.nodes):
            self.now, _, action, arguments = heapq.heappop(self.queue)
            assert self.now < HORIZON, "the job does not end"
            action(*arguments)
        if not self.scenario.faults:
            assert self.finishes == {None}, "a job that nothing disturbed has failed"
        return self

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.queue, (self.now + seconds, next(self.count), action, arguments))

    def transmit(self, action, *arguments):
        self.after(self.chance.uniform(0, self.scenario.delay), action, *arguments)
        if self.chance.random() < 0.1:  # a duplicate, maybe much later
            self.after(self.chance.uniform(0, 3), action, *arguments)

    def handle(self, term, events):
        if self.now < term.paused_until:
            return self.after(term.paused_until - self.now, self.handle, term, events)
        for event in events if term.is_alive else ():
            decisions = term.coordinator.handle(event, self.now + term.skew)
            save = partial(self.summaries.__setitem__, term.number)
            if not may_act_on(decisions, save, lambda: term is not self.terms[-1]):
                term.is_alive = False
                break
            for decision in decisions:
                self.observe(decision)
                for node in self.nodes if isinstance(decision, do.Order) else ():
                    if node.term is term and decision.agent in ("", node.name):
                        self.transmit(node.receive, decision)
        return None

    def observe(self, decision):
        pass

    def tick(self, term):
        if term.node and not term.node.is_alive and not term.coordinator.finish:
            term.is_alive = False
        if term.is_alive:
            self.after(max(TICK, term.paused_until - self.now), self.tick, term)
            self.handle(term, [on.Tick()])
        elif term is self.terms[-1]:
            self.after(3, self.take_over, term)

    def take_over(self, last):
        if not last or last is self.terms[-1]:
            term = Term(self, len(self.terms) + 1, last.node.name if last and last.node else "")
            term.node = next((node for node in reversed(self.nodes) if node.is_alive), None)
            self.terms.append(term)
            self.after(0, self.tick, term)
            for node in self.nodes:
                node.unheard_at = self.now

    def lose_peer(self, attempt):
        if attempt not in self.broken:
            self.broken.add(attempt)
            for node in self.nodes:
                self.after(self.chance.choice([0.1, 1, 30]), node.fail, attempt, True)

    def inject(self, fault):
        node, term = self.nodes[fault.node], self.terms[-1]
        if fault.kind in ("rank", "two ranks"):
            node.fail(node.attempt)
            if fault.kind == "two ranks":
                self.after(fault.lasts / 10, self.nodes[fault.node - 1].fail, node.attempt)
        elif fault.kind == "hang" and node.ranks == "running":
            self.hung.add(node.attempt)
        elif fault.kind == "crash":
            if node.runs(node.attempt):
                self.lose_peer(node.attempt)
            node.is_alive, node.ranks, node.unheard_at = False, "none", HORIZON
            term.is_alive &= term.node is not node
        elif fault.kind == "partition":
            node.cut_until = max(node.cut_until, self.now + fault.lasts)
            node.unheard_at = max(node.unheard_at, node.cut_until)
        elif fault.kind == "leave" and node.is_alive:
            node.lifecycle.leave(node.cause("signal", "stopped by SIGTERM"))
            node.act()
        elif fault.kind == "takeover":  # on a false suspicion: the last coordinator lives on
            self.take_over(term)
        elif fault.kind in ("restart", "drain") and node.is_alive:
            drained = self.nodes[int(fault.lasts * 10) % len(self.nodes)].name
            node.send(
                Asked((Request(str(fault), fault.kind, drained if fault.kind == "drain" else ""),))
            )
        elif fault.kind == "pause":
            term.paused_until = self.now + fault.lasts
        elif fault.kind == "slow":
            node.is_slow = True
        elif fault.kind == "sick":
            node.symptoms = (Symptom("damage", "an Xid"),)
            node.fail(node.attempt)
        elif fault.kind == "unfit":
            node.unfit_until = self.now + fault.lasts

    def check_start(self, node, attempt, start):
        place, places = start.place, self.places.setdefault(attempt, {})
        assert place.node_rank not in places, "a rank was given twice"
        assert self.scenario.least <= place.nodes <= self.scenario.most
        assert (place.first_rank, place.size) == (2 * place.node_rank, 2 * place.nodes)
        assert all(other[3:] == place[3:] for other in places.values()), "two worlds in one attempt"
        places[place.node_rank] = place
        assert start.restarts <= self.scenario.restarts, "the budget was exceeded"
        for other in self.nodes:
            if other.is_alive and other.ranks != "none" and other.attempt != attempt:
                # Only a node that still listens to a replaced coordinator can outlive its lease.
                earlier = min(node, other, key=lambda n: attempt if n is node else n.attempt)
                is_excused = len(self.terms) > 1 and self.now - earlier.unheard_at < 15
                assert is_excused, "two attempts run at once"
        faults = self.scenario.faults
        sound = self.scenario.nodes - len({fault.node for fault in faults if fault.kind == "sick"})
        if all(fault.kind in HARMLESS for fault in faults) and sound >= self.scenario.least:
            assert node.told_fault_in != attempt, "a sick node runs ranks without need"

    def check_order(self, order):
        command = order.command
        if isinstance(command, do.Prepare):
            self.check_cause(order.attempt - 1, command.last)
            assert not (command.is_counted and command.last.kind == "request")
            self.counted |= {order.attempt} if command.is_counted else set()
            assert len(self.counted) <= self.scenario.restarts, "the budget was exceeded"
        elif isinstance(command, do.Finish):
            if command.last:
                self.check_cause(order.attempt, command.last)
            if not (command.cause and command.cause.summary.startswith("gave up")):
                self.finishes.add(command.cause)
            assert len(self.finishes) <= 1, "the job has ended in two ways"
            assert command.cause or order.attempt not in self.failures, "a failure was lost"

    def check_cause(self, attempt, cause):
        if attempt in self.causes:
            assert self.causes[attempt] == cause, "an attempt has two causes"
            return
        self.causes[attempt] = cause
        if cause.kind == "hang":
            assert attempt in self.hung | self.broken, "ranks that made progress were called hung"
        if cause.kind == "straggler":
            assert cause.host in self.slow.get(attempt, ()), "a node that kept pace was called slow"
        heard = [
            (at, own) for at, node, own in self.failures.get(attempt, ()) if node.unheard_at < 0
        ]
        if heard:
            assert not cause.secondhand, "a victim was blamed"
            failed_at = {own: at for at, _, own in self.failures[attempt]}.get(cause, 0)
            pauses = sum(f.lasts for f in self.scenario.faults if f.kind == "pause")
            assert failed_at <= heard[0][0] + self.scenario.delay + pauses, (
                "a later failure was blamed"
            )
