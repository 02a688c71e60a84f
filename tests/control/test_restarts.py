from nodelaunch.control.causes import Cause
from nodelaunch.control.restarts import Budget
from nodelaunch.spec.flags import Spec


def failure(error="same", status=1):
    return Cause("rank", status, "", 0, error=error)


def delays(causes, lasted=1):
    budget, found = Budget(Spec()), []
    for now, cause in enumerate(causes):
        budget = budget.after(cause, now, lasted)
        found.append(budget.pause())
    return found


def test_like_early_failures_back_off_up_to_the_cap():
    found = delays([failure(f"OSError: port {n} is busy") for n in range(60)])
    assert found[:6] == [0, 0, 0.25, 0.5, 1, 2] and found[-1] == 30


def test_late_or_different_failures_do_not():
    assert delays([failure()] * 5, lasted=3600) == [0] * 5
    assert delays([failure(status=1 + n % 2) for n in range(5)]) == [0] * 5


def test_history_is_bounded_yet_the_budget_is_exact():
    for window, most in ((0, 41), (100, 101)):
        budget = Budget(Spec().replace(max_restarts=500, restart_window=window))
        for now in range(500):
            assert not budget.refusal(failure(), now)
            budget = budget.after(failure(), now, 1)
            assert len(budget.failures) <= most
        assert bool(budget.refusal(failure(), 500)) == (not window)
        assert budget._replace(spec=budget.spec.replace(max_restarts=99)).refusal(failure(), 500)
