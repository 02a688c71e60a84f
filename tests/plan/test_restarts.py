from nodelaunch.plan.restarts import Failure, delay, refusal, remember
from nodelaunch.plan.spec import Spec


def delays(failures):
    return [delay(Spec(), failures[: count + 1]) for count in range(len(failures))]


def test_like_early_failures_back_off_up_to_the_cap():
    failures = [Failure.of(n, 1, 1, f"OSError: port {n} is busy") for n in range(60)]
    assert delays(failures)[:6] == [0, 0, 0.25, 0.5, 1, 2]
    assert delays(failures)[-1] == 30


def test_late_or_different_failures_do_not():
    assert delays([Failure.of(n, 3600, 1, "same") for n in range(5)]) == [0] * 5
    assert delays([Failure.of(n, 1, 1 + n % 2, "same") for n in range(5)]) == [0] * 5


def test_history_is_bounded_yet_the_budget_is_exact():
    for window, most in ((0, 41), (100, 101)):
        spec, failures = Spec().replace(max_restarts=500, restart_window=window), []
        for n in range(500):
            failures = remember(spec, failures, Failure.of(n, 1, 1, "same"))
            assert len(failures) <= most and not refusal(spec, failures, restarts=n)
        assert bool(refusal(spec, failures, restarts=500)) == (not window)
        assert refusal(spec.replace(max_restarts=99), failures, restarts=500)
