"""The real coordinator and the agents' real state, on a fake clock, a bad network and bad nodes.

A history follows from its `Scenario` alone. `Simulation.run` raises AssertionError if a promise
is broken.
"""

import heapq
import inspect
import itertools
import random
import textwrap
from typing import NamedTuple

from nodelaunch.config.spec import Spec
from nodelaunch.control.agentstate import AgentState
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.plan.rendezvous import Rendezvous
from nodelaunch.protocol import commands as do
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.evidence import Progress
from nodelaunch.protocol.operating import Asked, Request
from nodelaunch.transport.mailboxes import with_report

FAULTS = ("rank", "rank", "two ranks", "hang", "crash", "partition", "leave", "takeover", "pause")
FAULTS += ("restart", "drain")  # the owner's
WORK, HANG_TIMEOUT, GRACE, HORIZON = 6, 3, 2, 400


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
        Fault(choose(0, 150) / 10, FAULTS[choose(0, 10)], choose(0, nodes - 1), choose(1, 120) / 10)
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
    monkeypatch.setattr(function, "__code__", defined[function.__name__].__code__)


class Term:
    def __init__(self, sim, number, predecessor):
        self.number, self.summary, self.paused_until = number, sim.summary, 0
        self.skew = sim.chance.uniform(-1000, 1000)
        clocks = (sim.now + self.skew, sim.epoch + sim.now + self.skew)
        self.coordinator = Coordinator(
            sim.spec, sim.rendezvous, *clocks, number, sim.summary, predecessor
        )
        self.is_alive, self.node = True, None


class Node:
    """Does what agent/agent.py does, with ranks that are only a state."""

    def __init__(self, sim, number):
        self.sim, self.name = sim, f"node{number}"
        self.state = AgentState(self.name, sim.rendezvous)
        self.skew = sim.chance.uniform(-1000, 1000)
        self.term, self.reports = sim.terms[0], ()
        self.is_alive, self.leaving, self.cut_until, self.heard_at = True, None, -1, 0
        self.unheard_at = -100  # when the coordinator last had reason to take it for lost
        self.attempt = self.done_with = self.ready_for = -1
        self.ranks = "none"  # or running, stopping
        self.own, self.failed_at, self.progress_at = None, 0, 0
        self.send(on.Joined(self.name, number, 2, sim.rendezvous.limits(sim.spec)))
        self.act()
        sim.after(sim.chance.random(), self.beat)

    def send(self, event=None):
        if event:
            self.reports = with_report(self.reports, self.state.report(event))
        if self.sim.now >= self.cut_until:
            self.sim.transmit(self.sim.handle, self.term, self.reports)

    def receive(self, order):
        if self.is_alive and self.sim.now >= self.cut_until and self.state.accept(order):
            self.heard_at = self.sim.now
            self.sim.check_order(order)
            if isinstance(order.command, do.Collect):
                self.send(on.Collected(order.command.request, (), self.progress()))
            if isinstance(order.command, do.Refuse):
                self.leave(order.command.cause)
            self.act()

    def beat(self):
        sim, state = self.sim, self.state
        if not self.is_alive:
            return
        sim.after(1, self.beat)
        if self.term is not sim.terms[-1]:
            self.unheard_at = sim.now
            if sim.now >= self.cut_until and sim.chance.random() < 0.7:
                self.term = sim.terms[-1]
        state.count_beat()
        self.send(on.Beat(self.progress()))
        if state.silence > sim.rendezvous.coordinator_timeout:
            self.leave(self.cause("launch", "no coordinator"))
        self.act()
        is_overdue = sim.now - self.heard_at > state.heartbeat.lease + 2
        assert not (self.ranks == "running" and is_overdue), "ranks have outlived their lease"

    def progress(self):
        if self.attempt < 0:
            return None
        if self.ranks == "running" and self.attempt not in self.sim.hung:
            self.progress_at = self.sim.now
        quiet = self.sim.now - self.progress_at
        return Progress(self.attempt, quiet, quiet, True)

    def act(self):
        state = self.state
        if self.ranks == "running" and (self.leaving or state.must_stop(self.attempt)):
            is_alone = state.is_cut_off or state.attempt > self.attempt
            self.stop(self.cause("membership", "cut off", secondhand=True) if is_alone else None)
        elif self.ranks != "none" or not self.is_alive:
            pass
        elif state.finish or self.leaving:
            self.send(on.Exited())
            self.is_alive = False
        elif state.attempt > self.done_with and (state.start or state.stop):
            self.done_with = self.ready_for = state.attempt
            if state.start and not state.must_stop(state.attempt):
                self.start(state.start)
            else:
                self.send(on.Stopped(state.attempt))
        elif state.attempt > self.ready_for:
            self.ready_for = state.attempt
            self.send(on.Ready(state.attempt, 20_000))

    def start(self, start):
        self.sim.check_start(self, self.state.attempt, start)
        self.attempt, self.ranks, self.progress_at = self.state.attempt, "running", self.sim.now
        self.send(on.Started(self.attempt))
        self.sim.after(WORK, self.succeed, self.attempt)

    def succeed(self, attempt):
        if self.runs(attempt) and attempt not in self.sim.hung | self.sim.broken:
            self.ranks = "none"
            self.send(on.Stopped(attempt, succeeded=True))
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
        self.ranks, self.own, self.failed_at = "stopping", own, self.sim.now
        self.sim.after(slow_by, self.report_stop, on.Stopping)
        self.sim.after(slow_by + self.sim.chance.uniform(0, GRACE), self.report_stop, on.Stopped)
        self.sim.lose_peer(self.attempt)

    def report_stop(self, kind):
        if self.is_alive:
            self.send(kind(self.attempt, cause=self.own, age=self.sim.now - self.failed_at))
            if kind is on.Stopped:
                self.ranks = "none"
                self.act()

    def leave(self, cause):
        if not self.leaving:
            self.leaving = cause
            self.send(on.Leaving(cause))

    def cause(self, kind, summary, secondhand=False):
        return Cause(kind, 1, summary, self.sim.now + self.skew, secondhand=secondhand)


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
        self.summary = do.Summary()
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
        return Spec().replace(**flags, hang_timeout=HANG_TIMEOUT, grow_cooldown=5)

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
            for decision in term.coordinator.handle(event, self.now + term.skew):
                self.observe(decision)
                if isinstance(decision, do.Summary):  # as transport/leader.py does it
                    if term is not self.terms[-1]:
                        term.is_alive = False
                        return None
                    self.summary = decision
                elif isinstance(decision, do.Order):
                    for node in self.nodes:
                        if node.term is term and decision.agent in ("", node.name):
                            self.transmit(node.receive, decision)
        return None

    def observe(self, decision):
        pass

    def tick(self, term):
        if term.node and not term.node.is_alive and not term.coordinator.finish:
            term.is_alive = False
        if term.is_alive:
            self.after(max(1, term.paused_until - self.now), self.tick, term)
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
            node.leave(node.cause("signal", "stopped by SIGTERM"))
            node.act()
        elif fault.kind == "takeover":  # on a false suspicion: the last coordinator lives on
            self.take_over(term)
        elif fault.kind in ("restart", "drain") and node.is_alive:
            drained = self.nodes[int(fault.lasts * 10) % len(self.nodes)].name
            node.send(Asked((Request(str(fault), fault.kind, drained),)))
        elif fault.kind == "pause":
            term.paused_until = self.now + fault.lasts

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
                # A node that cannot be heard stops by itself, and gets its lease for that.
                earlier = min(node, other, key=lambda n: attempt if n is node else n.attempt)
                assert self.now - earlier.unheard_at < 15, "two attempts run at once"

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
