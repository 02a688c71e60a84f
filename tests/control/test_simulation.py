"""The coordinator keeps its promises in any history, and would not without each of its guards."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation, make_scenario, remove_guard

from nodelaunch.control.agentstate import AgentState
from nodelaunch.control.attempt import Attempt
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.restarts import Budget
from nodelaunch.control.watch import Watch


@settings(max_examples=600)
@given(st.data())
def test_promises_hold(data):
    done = Simulation(make_scenario(lambda *bounds: data.draw(st.integers(*bounds)))).run()
    assert not any(node.is_alive for node in done.nodes)


GUARDS = {
    "old orders": (AgentState.accept, "(order.term, order.serial) <= self._latest", "False"),
    "lease": (AgentState.must_stop, " or self.is_cut_off", ""),
    "victims last": (Attempt.consider, "cause.secondhand * (1 + cause.is_failure)", "0"),
    "no host's clock": (Coordinator._on_state, "self._now - event.age", "event.cause.time"),
    "a cause's age": (Coordinator._on_state, "self._now - event.age", "self._now"),
    "budget": (Budget.refusal, "not self.left(now)", "False"),
    "saved start": (Coordinator._start, "self._save()", "pass"),
    "saved restart": (Coordinator._restart, "self._save()", "pass"),
    "all stop first": (Coordinator._advance, "t.running:", "t.running and not attempt.cause:"),
    "silence": (Coordinator._count_silence, "silence > limit and", "False and"),
    "stale progress": (Watch._note_progress, " and progress.attempt == self._number", ""),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_simulation_fails_without_a_guard(guard, monkeypatch):
    remove_guard(monkeypatch, *GUARDS[guard])
    with pytest.raises(AssertionError):
        for seed in range(20_000):
            Simulation(make_scenario(random.Random(seed).randint)).run()
