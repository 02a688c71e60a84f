"""The rules of membership, without processes."""

from dataclasses import replace

import pytest

from nodelaunch.elastic.board import Board, Member, Rules, Waited
from nodelaunch.elastic.liveness import Liveness
from nodelaunch.errors import LaunchError
from nodelaunch.plan.meeting import plan_meeting
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.world import World
from nodelaunch.report.outcome import Cause

LONG = Waited(1000, 1000)
LOST = Cause("membership", 125, "lost", 5.0)


class Job:
    def __init__(self, **flags):
        spec = Spec().replace(**flags)
        self.rules = Rules(spec, plan_meeting(spec, World("h", 1, 1, "h", 1)))
        self.board = Board(self.rules.terms)

    def join(self, *ids, rank=None, waited=LONG):
        for id in ids:
            self.rules.admit(self.board, id, Member(id, 1, "10.0.0.1", "10.0.0.1", rank), 5.0)
        self.say("ready", *ids, waited=waited)

    def say(self, state, *ids, cause=None, waited=LONG):
        for id in ids:
            member = replace(self.board.nodes[id], state=state, round=self.board.round)
            self.rules.report(self.board, id, member, cause)
        self.rules.advance(self.board, waited, 5.0)
        self.board = Board.decode(self.board.encode())

    def next_round(self):
        self.say("stopped", *filter(None, self.board.seated))
        self.say("ready", *self.board.nodes)
        return "".join(self.board.seated)

    def lose(self, id):
        self.rules.remove(self.board, id, LOST, orderly=False)


def test_round_below_the_most_waits_for_the_last_call():
    job = Job(nnodes="2:3")
    job.join("a", "b", waited=Waited(0, 0))
    assert not job.board.seated
    job.join("c", waited=Waited(0, 0))
    assert job.board.seated == ["a", "b", "c"]


def test_node_unit_keeps_a_multiple():
    job = Job(nnodes="2:6", node_unit=2)
    job.join("a", "b", "c")
    assert job.board.seated == ["a", "b"] and not job.board.ending
    job.join("d")
    assert job.next_round() == "abcd"
    job.lose("b")
    assert job.next_round() == "ac"


def test_growth_has_a_cooldown_and_can_be_turned_off():
    job = Job(nnodes="1:4")
    job.join("a")
    job.join("b", waited=Waited(5, 0))
    assert job.board.patient and job.next_round() == "ab"
    job.join("c", waited=Waited(5, 59))
    assert not job.board.ending
    job.say("running", "a", waited=Waited(5, 60))
    assert job.board.ending
    fixed = Job(nnodes="1:4", no_grow=1)
    fixed.join("a")
    fixed.join("b")
    assert not fixed.board.ending


def test_given_ranks_are_honoured():
    job = Job(nnodes="3")
    job.join("a", rank=2)
    job.join("m")
    job.join("z", rank=0)
    assert job.board.seated == ["z", "m", "a"]


def test_failure_that_a_lost_node_explains_is_no_restart():
    job = Job(nnodes="1:2")
    job.join("a", "b")
    job.say("stopped", "a", cause=Cause("rank", 1, "connection reset", 4.0))
    job.lose("b")
    assert job.next_round() == "a" and job.board.restarts == 0


def test_true_cause_replaces_a_victims_error():
    job = Job(nnodes="2")
    job.join("a", "b")
    job.say("stopped", "a", cause=Cause("rank", 1, "victim", 4.0, secondhand=True))
    job.say("stopped", "b", cause=Cause("rank", 7, "culprit", 4.5))
    assert job.board.closed and job.board.ending.status == 7


def test_fixed_job_without_restarts_does_not_wait_for_a_replacement():
    job = Job(nnodes="2")
    job.join("a", "b")
    job.lose("b")
    job.say("stopped", "a")
    assert job.board.closed and job.board.ending.status == 125


def test_node_that_keeps_dropping_out_is_kept_out():
    job = Job(nnodes="1:2", max_node_drops=2)
    job.join("a")
    for _ in range(2):
        job.join("b")
        assert job.next_round() == "ab"
        job.lose("b")
        assert job.next_round() == "a"
    with pytest.raises(LaunchError, match="b is kept out"):
        job.join("b")


def test_node_with_other_terms_is_refused():
    with pytest.raises(LaunchError, match=r"the job has 2:3 nodes.*but this node 2:4"):
        Job(nnodes="2:4").rules.admit(Job(nnodes="2:3").board, "a", None, 0)


def test_neighbours_that_die_together_are_found_together():
    watcher, beats, lost = Liveness("a", 5), 0, set()
    for beats in range(10):
        lost.update(watcher.lost(list("abcd"), lambda id, now=beats: now if id == "d" else 1))
    assert lost == {"b", "c"}
