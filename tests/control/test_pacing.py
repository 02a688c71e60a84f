"""The pacer's arithmetic, against a job with a fake clock."""

from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nodelaunch.control.pacing import Pacer
from nodelaunch.control.slots import Slots
from nodelaunch.control.snapshotmessages import Baseline, Commit, Cost, Pace, Saved


def saves_of(percent, stall, setup, step_time, count):
    """The step and stall of each. As a rank does, it reads the pace before its save is complete."""
    pacer, step, saves = Pacer(percent, 1), 1, []
    for number in range(count):
        pace, once = pacer.pace, setup if number < 2 else 0
        cost = Cost(stall + once, once, step_time if number else 0)
        pacer.on_complete(step, [Saved(0, cost=cost)], 0)
        saves.append((step, cost.stall))
        step = pace.next_after(step) if pace else step + 1
    return saves


@given(
    percent=st.floats(0.5, 20),
    stall=st.floats(0.01, 5),
    setup=st.floats(0, 10),
    step_time=st.floats(0.001, 0.03),
)
@example(percent=0.5, stall=0.7, setup=3.0, step_time=0.001)
def test_saves_take_their_share_of_the_time_and_leave_no_long_gap(percent, stall, setup, step_time):
    *saves, (end, _) = saves_of(percent, stall, setup * stall, step_time, 60)
    stalled = sum(each for _, each in saves)
    assert 100 * stalled / (stalled + end * step_time) == pytest.approx(percent, rel=0.03)
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(saves)]
    usual = stall * (100 / percent - 1)
    assert max(gaps) <= (usual + max(usual, 30)) / step_time + 1


def test_cheap_saves_are_made_at_every_step():
    assert [step for step, _ in saves_of(2, 0.01, 0, 1, 9)] == list(range(1, 10))


def test_steps_that_turn_out_slow_bring_an_extra_save():
    pacer = Pacer(2, 1)
    pacer.on_complete(2, [Saved(0, cost=Cost(1, 0, 0.001))], now=0)
    pacer.on_complete(3, [Saved(0, cost=Cost(1, 0, 0.001))], now=0)
    pacer.advance(now=200)
    assert not pacer.extra
    pacer.advance(now=300)
    for agent, reached in (("a", 41), ("b", 40)):
        assert pacer.extra.after is None
        pacer.on_saved(agent, Saved(0, reached=reached, extra_save=pacer.extra.id), nodes=2)
    assert pacer.extra.after == 41


def test_one_slow_save_makes_no_long_gap():
    pacer = Pacer(2, 1)
    for step, stall in ((1, 0.1), (2, 0.1), (3, 20)):
        pacer.on_complete(step, [Saved(0, cost=Cost(stall, 0, 1))], now=0)
    assert pacer.pace.interval == 5 + 30


def test_pace_outlasts_a_takeover_but_not_the_attempt():
    """A spare knows no pace, so the survivors must forget theirs, or would save other steps."""
    slots = Slots("a", 1, False, lambda *_: True)
    slots.begin_attempt(0, 0, 2, Baseline(commit=Commit(1, pace=Pace(9, 5))))
    slots.on_commit(Commit(1))
    assert slots.commit.pace == Pace(9, 5)
    slots.end_attempt()
    slots.begin_attempt(1, 0, 2, Baseline(commit=Commit(2)))
    assert slots.commit.pace is None
