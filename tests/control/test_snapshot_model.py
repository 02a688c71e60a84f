"""The promises of snapshots hold in any history, and would not without each of their guards."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import remove_guard
from snapshotmodel import make_story, run_story

from nodelaunch.control import lineage
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.guests import Guests
from nodelaunch.control.membership import Membership
from nodelaunch.control.replication import Replication
from nodelaunch.control.slots import Slots
from nodelaunch.control.snapshots import SnapshotTracker


@settings(max_examples=300)
@given(st.data())
def test_promises_hold(data):
    jobs = run_story(make_story(lambda *bounds: data.draw(st.integers(*bounds))))
    assert not any(node.is_alive for job in jobs for node in job.nodes)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_promises_hold_in_ten_thousand_stories():
    events = set()
    for seed in range(10_000):
        events.update(*(job.events for job in run_story(make_story(random.Random(seed).randint))))
    assert {
        "rollback",
        "state_lost",
        "write_failed",
        "node_dropped",
        "node_kept",
        "rescued",
    } <= events


GUARDS = {
    "only ancestors go": (
        (lineage.to_prune, "is_ancestor(step.copy, newest, record.lineage)", "step.copy < newest"),
        "no whole descendant",
    ),
    "unloaded runs hide nothing": (
        (lineage.precedence, "step.lineage.unloaded_since if step.lineage else 0", "0"),
        "another run's state",
    ),
    "written before a node is dropped": (
        (SnapshotTracker.must_write_before, "self._is_out_of_reach(members) or", "False or"),
        "lost for no reason",
    ),
    "written at the end": (
        (Coordinator._while_saving, "and not self._write_newest_state()", "and False"),
        "has not reached the disk",
    ),
    "a failed last write fails the job": (
        (Coordinator._while_saving, "snapshots.problem and not ending.cause", "False"),
        "has not reached the disk",
    ),
    "written before going back": (
        (SnapshotTracker._choose, " and may_leave", ""),
        "has destroyed the state",
    ),
    "going back is told": (
        (SnapshotTracker._use, "elif choice.passed_over:", "elif False:"),
        "without a word",
    ),
    "every rank has reached it": (
        (Slots.on_end, "all(each.finished ==", "any(each.finished =="),
        "has not reached that step",
    ),
    "a copy is kept while it is written": (
        (Slots._free_slot, "for task in self.tasks", "for task in ()"),
        "changed while written",
    ),
    "a copy is kept while it is sent": (
        (Guests.kept.fget, "self._protected, self._sending.copy", "self._protected"),
        "changed while it was sent",
    ),
    "the protected copy is kept": (
        (Guests.kept.fget, "self._protected, self._sending.copy", "self._sending.copy"),
        "a protected copy lacks a shard",
    ),
    "protected means that all replicas have arrived": (
        (Replication.advance, "len(self._arrived) == len(self._members)", "self._arrived"),
        "a protected copy lacks a shard|changed while it was sent",
    ),
    "shards keep their world": (
        (Membership.usable, "if self.required_nodes:", "if False:"),
        "is sharded over|does not end",
    ),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_model_fails_without_a_guard(guard, monkeypatch):
    change, broken_promise = GUARDS[guard]
    remove_guard(monkeypatch, *change)
    with pytest.raises(AssertionError, match=broken_promise):
        for seed in range(3000):
            run_story(make_story(random.Random(seed).randint))
