"""The coordinator keeps its promises in any history, and would not without each of its guards."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation, make_scenario, remove_guard

from nodelaunch.control.badnodes import BadNodes
from nodelaunch.control.causes import claim_about_attempt
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.lifecycle import Lifecycle
from nodelaunch.control.phases import TRANSITIONS, may_act_on
from nodelaunch.control.restarts import Budget
from nodelaunch.control.silence import Leases
from nodelaunch.control.watch import Watchdog


@settings(max_examples=600)
@given(st.data())
def test_promises_hold(data):
    done = Simulation(make_scenario(lambda *bounds: data.draw(st.integers(*bounds)))).run()
    assert not any(node.is_alive for node in done.nodes)


GUARDS = {
    "old orders": (Lifecycle.on_order, "(order.term, order.serial) <= self._latest_order", "False"),
    "lease": (Lifecycle._must_stop, " or self.is_cut_off", ""),
    "no grace once replaced": (Lifecycle.grace, "return 0", "return 9"),
    "a lease is waited for": (Leases.are_over, "return not self.dead_by", "return True"),
    "one coordinator at a time": (may_act_on, "not has_successor()", "True"),
    "victims last": (claim_about_attempt, "if not cause.secondhand", "if True"),
    "no host's clock": (Coordinator._on_state, "self._now - event.age", "event.cause.time"),
    "a cause's age": (Coordinator._on_state, "self._now - event.age", "self._now"),
    "budget": (Budget.refusal, "not self.left(now)", "False"),
    "saved start": (Coordinator._start, "self._save()", "pass"),
    "saved restart": (Coordinator._restart, "self._save()", "pass"),
    "all stop first": (Coordinator._while_stopping, "not (attempt.running and attempt.cause)", "1"),
    "silence": (Coordinator._count_silence, "silence > limit and", "False and"),
    "stale progress": (Watchdog._note_progress, " and progress.attempt == self._number", ""),
    "sick nodes": (BadNodes.note_health, "if fault and not", "if False and not"),
    "the slow rank's node": (Watchdog._report_straggler, "owners[r] for", "owners[0] for"),
}


def test_histories_have_every_kind_of_cause_and_every_transition(monkeypatch):
    taken, enter = set(), Coordinator._enter

    def note_and_enter(coordinator, phase):
        taken.add((coordinator.phase, phase))
        enter(coordinator, phase)

    monkeypatch.setattr(Coordinator, "_enter", note_and_enter)
    done = [Simulation(make_scenario(random.Random(seed).randint)).run() for seed in range(1000)]
    kinds = {cause.kind for history in done for cause in history.causes.values()}
    assert kinds >= {"rank", "hang", "straggler", "request", "membership"}
    assert taken == TRANSITIONS.keys()


@pytest.mark.parametrize("guard", GUARDS)
def test_simulation_fails_without_a_guard(guard, monkeypatch):
    remove_guard(monkeypatch, *GUARDS[guard])
    with pytest.raises(AssertionError):
        for seed in range(20_000):
            Simulation(make_scenario(random.Random(seed).randint)).run()
