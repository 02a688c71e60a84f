"""A series of jobs that share one snapshot folder, on top of tests/simulation.py.

The coordinator, each node's slots, choosing and pruning are the real ones. The disk is a dict, and
a state is only its identity and what it was trained on from, which the product never sees.
"""

from typing import NamedTuple

from simulation import Fault, Node, Scenario, Simulation

from nodelaunch.control import commands as do
from nodelaunch.control import lineage
from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.guests import SendReplicas, Slot, StartReplicator
from nodelaunch.control.lifecycle import WriteAlone
from nodelaunch.control.news import JobEvent
from nodelaunch.control.slots import Reply, Slots, Task

FAULTS = ("rank", "rank", "crash", "partition", "leave", "takeover", "restart", "drain", "drain")
FAULTS += ("warning", "preemption", "power cut", "full disk", "damage", "outage", "bad node")
LOSSES = {"crash", "partition", "takeover", "power cut", "full disk", "damage"}  # may cost steps
STEPS, KEEP = 8, 3


class Job(NamedTuple):
    scenario: Scenario
    calls_load: bool
    write_time: float
    has_room: bool  # for a third copy
    transfer_time: float  # of a replica; 0 for no replicas


class Story(NamedTuple):
    is_replicated: bool
    jobs: tuple[Job, ...]


def make_story(choose):
    """`choose(least, most)` gives a whole number."""
    least, jobs = choose(1, 2), []
    most = least + choose(0, 1)
    for _ in range(choose(1, 3)):
        nodes = most + choose(0, 2)
        faults = tuple(
            Fault(
                choose(20, 150) / 10,
                FAULTS[choose(0, len(FAULTS) - 1)],
                choose(0, nodes - 1),
                choose(1, 120) / 10,
            )
            for _ in range(choose(0, 4))
        )
        terms = (bool(choose(0, 1)), 12, (0.01, 0.2)[choose(0, 1)], faults, choose(0, 1 << 30))
        disk = ((0.1, 1, 4)[choose(0, 2)], bool(choose(0, 1)), (0, 0.1, 2)[choose(0, 2)])
        jobs.append(Job(Scenario(least, most, nodes, *terms), choose(0, 5) > 0, *disk))
    return Story(bool(choose(0, 1)), tuple(jobs))


class State:
    """What all ranks hold after one step."""

    def __init__(self, step, parent, run):
        self.step, self.parent, self.run, self.saved_by = step, parent, run, set()

    def descends_from(self, other):
        state = self
        while state and state is not other:
            state = state.parent
        return state is other


class Step:
    """A folder on the disk."""

    def __init__(self, record, state):
        self.record, self.state, self.ranks = record, state, set()

    @property
    def is_whole(self):
        return len(self.ranks) == (self.record.copy.world or 1)


class Disk:
    def __init__(self):
        self.steps, self.deleted = {}, 0
        self.newest = None  # whole, and of the run that loads: what a new job must get

    def listed(self, first_rank, size):
        for copy, step in self.steps.items():
            own = {first_rank, first_rank + 1} if copy.world == size else range(copy.world or 1)
            yield step.record._replace(problem="" if step.ranks.issuperset(own) else "a file")

    def mark_whole(self, copy, used_by=0):
        if step := self.steps.get(copy):
            used_by = max(used_by, step.record.used_by)
            step.record = step.record._replace(was_whole=True, used_by=used_by)

    def prune(self, order, has_damage):
        self.mark_whole(order.copy, order.used_by)
        records = [step.record for step in self.steps.values()]
        for copy in lineage.to_prune(records, order.copy, KEEP) if order.may_delete else ():
            state, self.deleted = self.steps.pop(copy).state, self.deleted + 1
            heirs = [step for step in self.steps.values() if step.state.descends_from(state)]
            assert any(step.is_whole or has_damage for step in heirs), (
                "a step was deleted that has no whole descendant on disk"
            )


class HoldingNode(Node):
    """Does what snapshot/holder.py and snapshot/client.py do, for two ranks."""

    def __init__(self, sim, number):
        self.slots = Slots(f"node{number}", 2, True, lambda *_: sim.job.has_room)
        self.memory, self.states = {}, {}  # by slot; by local rank
        self.has_begun, self.ranks_in = False, {}  # by attempt
        self.round, self.arriving = object(), []  # of the replicator
        self.written_alone = set()
        self.writing, self.pruned, self.saves = 0, 0, [0, 0]
        super().__init__(sim, number)

    @property
    def holds_state(self):
        return bool(self.slots.copies)

    @property
    def is_writing(self):
        return bool(self.writing)

    def obey(self, order):
        if not self.has_begun:
            return
        match order.command:
            case m.Commit():
                replicate = order.command.replicate
                if replicate and replicate.port and not self.slots.has_slots_for_replicas:
                    self.slots.make_slots_for_replicas([[Slot(), Slot()] for _ in "01"], [])
                self.slots.on_commit(order.command)
                if replicate and replicate.protected.origin == order.command.origin:
                    held = self.slots.shards_of(replicate.protected)
                    is_member = self.attempt == order.attempt
                    assert len(held) == 4 or not is_member, "a protected copy lacks a shard"
            case m.Resume() if self.runs(order.attempt):
                self.slots.on_resume(order.command)
            case m.Prune(serial) if serial > self.pruned:
                self.pruned = serial
                self.sim.disk.prune(order.command, self.sim.shelf.has_damage)
        self.drain()

    def drain(self):
        while self.slots.outbox:
            item = self.slots.outbox.pop(0)
            if isinstance(item, Reply):
                self.sim.after(0.01, self.on_reply, self.attempt, *item)
            elif isinstance(item, Task):
                self.writing += 1
                seconds = self.sim.job.write_time * self.sim.chance.uniform(0.5, 1)
                self.sim.after(seconds, self.write, item)
            elif isinstance(item, StartReplicator):
                self.round = object()
                self.sim.after(0.2, self.on_replicator_ready, self.round)
            elif isinstance(item, SendReplicas):
                self.sim.after(0.01, self.offer_replicas, self.round, self.attempt, item)
            else:
                self.send(item)

    # Replicas

    def on_replicator_ready(self, round):
        if self.is_alive and round is self.round:
            self.slots.guests.on_ready(1)
            self.drain()

    def offer_replicas(self, round, attempt, order):
        sim, (node_rank, nodes, *_) = self.sim, self.place
        if not (self.is_alive and round is self.round):
            return
        members = (node for node in sim.nodes if node.runs(attempt))
        partner = next((n for n in members if n.place.node_rank == (node_rank + 1) % nodes), None)
        ranks, complete = (
            [slot.rank for slot in order.slots],
            partner and partner.slots.commit.complete,
        )
        if partner and (given := partner.slots.guests.accept(order.copy, ranks, complete)):
            partner.memory.update(dict.fromkeys(given))
            partner.arriving += given
            seconds = sim.job.transfer_time * sim.chance.uniform(0.5, 1)
            sim.after(seconds, self.deliver, round, order, partner, partner.round, given)
        else:
            sim.after(0.1, self.offer_replicas, round, attempt, order)

    def deliver(self, round, order, partner, partners_round, given):
        if (
            self.is_alive
            and partner.is_alive
            and (round, partners_round) == (self.round, partner.round)
        ):
            for slot, guest in zip(order.slots, given, strict=True):
                assert slot.copy == order.copy, "a copy changed while it was sent"
                partner.memory[guest] = self.memory[slot]
            partner.slots.guests.on_arrived(given)
            partner.drain()

    # The ranks

    def start(self, start):
        sim = self.sim
        self.has_begun, self.states, self.goals = True, {}, {}
        self.ranks_in[self.attempt] = self.own_ranks
        self.slots.begin_attempt(self.attempt, *self.place[2:4], start.baseline)
        for rank in (0, 1):
            if sim.job.calls_load:
                self.offer(rank)
            else:
                self.train_from(rank, None)
        self.drain()

    def offer(self, rank):
        steps = tuple(self.sim.disk.listed(*self.place[2:4]))
        origins = tuple(step.copy.origin for step in steps)
        self.slots.on_offer(m.Offer(rank, True, steps, origins, store_port=1), "d", "")

    def train_from(self, rank, state):
        self.states[rank], self.goals[rank] = state, (state.step if state else 0) + STEPS
        self.sim.after(self.sim.chance.uniform(0.1, 0.6), self.train_step, self.attempt, rank)

    def train_step(self, attempt, rank):
        sim, state = self.sim, self.states.get(rank)
        if not self.runs(attempt) or attempt in sim.broken:
            return
        is_bad = self.name in sim.bad_nodes and state and state.step % 2
        if sim.now < sim.outage_until or is_bad:
            self.fail(attempt)
        elif state and state.step >= self.goals[rank]:
            del self.goals[rank]
            if not self.goals:
                self.end_ranks()
                self.succeed(attempt)
        else:
            self.states[rank], self.saves[rank] = (
                sim.next_state(attempt, state),
                self.saves[rank] + 1,
            )
            self.slots.on_begin(m.Begin(rank, self.states[rank].step, sim.is_replicated))
            sim.after(3, self.lose_patience, attempt, rank, self.saves[rank])
            self.drain()

    def lose_patience(self, attempt, rank, save):
        if (
            self.runs(attempt)
            and self.saves[rank] == save
            and self.slots.waits_for(rank) == "peers"
        ):
            self.slots.give_up_on_peers(rank)
            self.drain()

    def on_reply(self, attempt, rank, grant, slot):
        if not self.runs(attempt):
            return
        own = self.place.first_rank + rank
        if grant.resume:
            self.go_on_loading(rank, grant, slot)
        else:
            if grant.must_fill:
                self.memory[slot] = (self.states[rank], own)
                self.states[rank].saved_by.add(own)
                self.sim.shelf.states[self.slots._savers[rank].last] = self.states[rank]
                self.slots.on_end(m.End(rank))
            self.sim.after(self.sim.chance.uniform(0.1, 0.6), self.train_step, attempt, rank)
        self.drain()

    def go_on_loading(self, rank, grant, slot):
        sim, resume, own = self.sim, grant.resume, self.place.first_rank + rank
        copy = resume.snapshot.copy
        if resume.action == "refuse":
            sim.check_refusal(resume)
            self.fail(self.attempt)
        elif resume.action == "use":
            state, saver = self.memory[slot] if slot else (None, own)
            assert not copy.world or saver == own, "a rank has got another rank's shard"
            assert state is sim.loaded[resume.baseline.commit.origin], "the wrong bytes"
            self.train_from(rank, state)
        else:
            if grant.must_fill:
                step, problem = sim.disk.steps.get(copy), ""
                if resume.action == "fetch" and copy.world:
                    sender = dict(resume.senders)[own]
                    (node,) = (n for n in sim.nodes if sender in n.ranks_in.get(self.attempt, ()))
                    self.memory[slot] = node.memory[node.slots.shards_of(copy)[own]]
                elif resume.action == "fetch":
                    self.memory[slot] = (sim.shelf.states[copy], own)
                elif step and (own if copy.world else 0) in step.ranks:
                    self.memory[slot] = (step.state, own)
                else:
                    problem = "a file"
                self.slots.on_end(m.End(rank, problem))
            self.offer(rank)

    def end_ranks(self):
        self.round = object()
        self.slots.guests.on_replicator_gone(self.arriving)
        self.slots.end_attempt()
        self.drain()

    def stop(self, own, slow_by=0):
        self.end_ranks()
        super().stop(own, slow_by)

    def cause(self, kind, summary, secondhand=False):
        cause = super().cause(kind, summary, secondhand)
        if kind != "rank":
            return cause
        error = "nodelaunch.errors.SnapshotError: " if self.sim.is_refused else ""
        return cause._replace(error=error)

    # The disk, and the end

    def write(self, task):
        sim, copy, problem = self.sim, task.write.copy, ""
        if not self.is_alive:
            return
        for rank, slot in task.slots.items():
            step, rank = sim.disk.steps.get(copy), rank if copy.world else 0
            if step and rank in step.ranks:
                continue
            if not slot or sim.now < sim.full_until:
                problem = "no room" if slot else "not in memory"
                break
            state, saver = self.memory[slot]
            assert slot.copy == copy and state.step == copy.step, "a copy changed while written"
            assert not copy.world or saver == rank
            record = m.Stored(copy, slot.snapshot.lineage, False, copy.origin)
            step = sim.disk.steps.setdefault(copy, Step(record, state))
            step.ranks.add(rank)
            if step.is_whole:
                sim.disk.mark_whole(copy)
        self.writing -= 1
        self.slots.on_written(task)
        if task.write.serial:
            ranks = sim.disk.steps[copy].ranks if copy in sim.disk.steps else ()
            shards = f"{sum(1 << rank for rank in ranks):x}"
            self.send(m.Written(task.write.serial, "d", problem, shards=shards))
        self.drain()
        self.act()

    def take_step(self, step):
        if isinstance(step, WriteAlone):
            for write in self.slots.unwritten(step.with_unconfirmed):
                if write.copy not in self.written_alone:
                    self.written_alone.add(write.copy)
                    self.slots.write(write)
            self.drain()
        super().take_step(step)


class Shelf:
    """What outlasts a job, beside the disk."""

    def __init__(self):
        self.states = {}  # by copy
        self.has_damage = self.may_lose = False


class JobSimulation(Simulation):
    node_class = HoldingNode

    def __init__(self, job, number, is_replicated, disk, shelf):
        self.job, self.is_replicated, self.disk, self.shelf = job, is_replicated, disk, shelf
        # A later job's clock may be behind an earlier one's, unless it never reads the folder.
        self.epoch = 1e6 - 5000 * number if job.calls_load else 1e7 + 5000 * number
        self.full_until = self.outage_until = 0
        self.bad_nodes, self.is_refused = set(), False
        self.made, self.setbacks, self.loaded = {}, {}, {}  # by attempt, and the last by origin
        self.newest, self.finish, self.events = None, None, []
        self.protected = None  # A state, with the attempt that has saved it.
        self.may_lose = any(fault.kind in LOSSES for fault in job.scenario.faults)
        super().__init__(job.scenario)

    def spec_for(self, scenario):
        flags = {"snapshot_interval": 1, "snapshot_replicas": int(self.job.transfer_time > 0)}
        return super().spec_for(scenario).replace(**flags, hang_timeout=None)

    def next_state(self, attempt, parent):
        """The same on every rank."""
        run = parent.run if parent and not self.job.calls_load else object()
        step, run = (parent.step if parent else 0) + 1, "main" if self.job.calls_load else run
        return self.made.setdefault((attempt, step), State(step, parent, run))

    def inject(self, fault):
        node = self.nodes[fault.node]
        if fault.kind == "full disk":
            self.full_until = self.now + fault.lasts * 3
        elif fault.kind == "outage":
            self.outage_until = self.now + fault.lasts * 2
        elif fault.kind == "bad node":
            self.bad_nodes.add(node.name)
        elif fault.kind == "damage" and (steps := list(self.disk.steps.values())):
            self.shelf.has_damage = True
            steps[-1].ranks.discard(fault.node % 2)
        elif fault.kind in ("preemption", "power cut", "warning"):
            for number, each in enumerate(self.nodes):
                if each.is_alive and each.has_begun and fault.kind != "power cut":
                    each.slots.hurry()
                    each.drain()
                if fault.kind != "warning":
                    kind = "leave" if fault.kind == "preemption" else "crash"
                    super().inject(fault._replace(kind=kind, node=number))
        else:
            super().inject(fault)

    def observe(self, decision):
        if isinstance(decision, JobEvent):
            self.events.append(decision.event)
        command = decision.command if isinstance(decision, do.Order) else None
        order = isinstance(command, m.Commit) and command.replicate
        if order and order.protected.origin == command.origin:
            self.protected = self.shelf.states[order.protected], decision.attempt
        if isinstance(command, m.Commit) and command.complete.origin == command.origin:
            state = self.shelf.states[command.complete]
            size = next(iter(self.places[max(self.places)].values())).size
            assert len(state.saved_by) == size or self.may_lose, "a rank has not reached that step"
            if not (self.newest and self.newest.descends_from(state)):
                self.newest = state
        elif isinstance(command, m.Resume) and command.baseline:
            if (origin := command.baseline.commit.origin) not in self.loaded:
                self.loaded[origin] = self.shelf.states.get(command.snapshot.copy)
                self.check_load(decision.attempt, self.loaded[origin])
        elif isinstance(command, do.Alert) and command.event in ("rollback", "state_lost"):
            self.setbacks[decision.attempt] = command
        elif isinstance(command, do.Finish):
            self.finish = command

    def check_load(self, attempt, state):
        before, setback = self.newest or self.disk.newest, self.setbacks.get(attempt)
        step = state.step if state else 0
        own = [s.state for s in self.disk.steps.values() if s.is_whole and s.state.run == "main"]
        if state and state.run != "main" and own:
            is_adopted = any(each.descends_from(state) for each in own)
            assert is_adopted, "a job has started from another run's state"
        if before and step < before.step and not self.is_unknown_to_a_successor(before):
            assert setback, f"it has gone back from {before.step} to {step} without a word"
            assert setback.to_step == step
            is_deliberate = "attempts have failed" in setback.text
            assert is_deliberate or self.shelf.may_lose, "a step was lost for no reason"
            if is_deliberate and not self.shelf.has_damage:
                kept = [each.state for each in self.disk.steps.values() if each.is_whole]
                assert before in kept, "going back has destroyed the state that it left"
        if self.protected and not (setback and "attempts have failed" in setback.text):
            protected, saved_in = self.protected
            holders = [node for node in self.nodes if saved_in in node.ranks_in]
            absent = sum(attempt not in node.ranks_in for node in holders)
            if absent <= 1 and not self.has_left(protected):
                assert step >= protected.step, "the loss of one node has cost a protected step"
                self.events += ["rescued"] * absent
        self.protected = None
        if not state:
            was_whole = [each for each in self.disk.steps.values() if each.record.was_whole]
            assert not was_whole, "a job has started afresh, with steps on disk"
        self.newest, self.disk.newest = state, None

    def has_left(self, state):
        return not (self.newest and self.newest.descends_from(state))

    def is_unknown_to_a_successor(self, state):
        """A coordinator can die with a decision that only lost nodes have heard, or none."""
        return len(self.terms) > 1 and all(s.state is not state for s in self.disk.steps.values())

    def check_refusal(self, resume):
        self.is_refused = True
        is_other_world = "is sharded over" in resume.problem
        assert (is_other_world and not self.newest) or self.shelf.has_damage, resume.problem

    def run(self):
        self.shelf.may_lose |= self.may_lose
        self.scenario = self.scenario._replace(faults=self.scenario.faults or (Fault(0, "", 0, 0),))
        super().run()
        whole = [step.state for step in self.disk.steps.values() if step.is_whole]
        has_succeeded = self.finish and not self.finish.cause
        if self.newest and (has_succeeded or not self.may_lose) and not self.shelf.has_damage:
            assert self.newest in whole or any(s.step >= self.newest.step for s in whole), (
                "the newest complete state has not reached the disk"
            )
        if self.job.calls_load and self.newest in whole and not self.shelf.has_damage:
            self.disk.newest = self.newest
        return self


def run_story(story):
    disk, shelf = Disk(), Shelf()
    return [
        JobSimulation(job, number, story.is_replicated, disk, shelf).run()
        for number, job in enumerate(story.jobs)
    ]
