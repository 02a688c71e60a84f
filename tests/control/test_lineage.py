"""Choosing, pruning and going back, as plain functions."""

from hypothesis import given
from hypothesis import strategies as st

from nodelaunch.control import rollback
from nodelaunch.control.lineage import candidates, to_prune
from nodelaunch.control.snapshotmessages import Copy, Lineage, Offered, Rollback, Snapshot, Stored


def stored(origin, step, *ancestors, was_whole=True, **lineage):
    return Stored(Copy(origin, step), Lineage(ancestors, **lineage), was_whole, origin)


def kept_after(steps, keep):
    disk = []
    for step in steps:
        disk.append(stored(1, step))
        unneeded = to_prune(disk, Copy(1, step), keep)
        disk = [each for each in disk if each.copy not in unneeded]
    return [each.copy.step for each in disk]


@given(st.sets(st.integers(0, 10**6), min_size=1), st.integers(1, 9))
def test_the_newest_stay_within_the_limit_and_so_does_the_oldest(steps, keep):
    steps = sorted(steps)
    kept = kept_after(steps, keep)
    recent = min(keep, max(2, (keep + 1) // 2))
    assert len(kept) == min(keep, len(steps)) and kept[-recent:] == steps[-recent:]
    assert keep < 3 or kept[0] == steps[0]


def test_a_month_of_writes_leaves_steps_from_hours_and_days_ago():
    for writes in range(4000, 4320, 40):  # one every ten minutes
        first, days, hours, *recent = (writes - step for step in kept_after(range(writes + 1), 6))
        assert (first, recent) == (writes, [2, 1, 0])
        assert 3 <= hours <= 300 and hours < days and 20 <= days <= 3000, (hours, days)


def test_nothing_goes_for_a_step_that_is_not_whole_or_is_no_descendant():
    old = [stored(1, step) for step in range(5)]
    assert not to_prune([*old, stored(1, 9, was_whole=False)], Copy(1, 9), 1)
    assert not to_prune([*old, stored(2, 9)], Copy(2, 9), 1)
    unneeded = to_prune([*old, stored(2, 9, Copy(1, 2))], Copy(2, 9), 1)
    assert sorted(copy.step for copy in unneeded) == [0, 1, 2]


def steps_offered(on_disk, source=""):
    offer = Offered(0, 0, 0, 1, 1, (), (), tuple(on_disk), True, source=source)
    return [each.copy.step for each in candidates([offer], Snapshot())]


def test_new_job_takes_the_branch_that_was_last_in_use_and_then_only_its_ancestors():
    steps = [stored(1, 100), stored(1, 399), stored(2, 150, Copy(1, 100))]
    assert steps_offered(steps) == [150, 100]
    steps[1] = steps[1]._replace(used_by=3)
    assert steps_offered(steps) == [399, 100]


def test_resume_from_counts_until_the_run_has_steps_that_came_from_it():
    source, unrelated = stored(1, 7)._replace(is_in_source=True), stored(2, 50)
    assert steps_offered([source, unrelated], "/a") == [7]
    assert steps_offered([source, unrelated, stored(3, 9, source="/a")], "/a") == [9, 7]
    assert steps_offered([source, stored(3, 9, source="/b")], "/a") == [7]


def resumed(outcomes, steps=(10, 99, 100)):
    """Each outcome is an attempt's error, and the step that it reaches if it gets anywhere."""
    state, newest, found = Rollback(), Snapshot(Copy(1, steps[-1])), []
    for error, reached in outcomes:
        kept = [Snapshot(Copy(1, step)) for step in reversed(steps)]
        if older := rollback.is_due(state, newest) and rollback.targets(state, newest, kept):
            state = rollback.after_load(state, newest, older[0].copy.step, has_gone_back=True)
            newest = older[0]
        found.append(newest.copy.step)
        newest = Snapshot(Copy(2, reached)) if reached else newest
        state, newest = rollback.after_attempt(state, newest, bool(reached), error)
    return found


def test_job_returns_to_its_newest_when_older_state_fails_alike_and_tries_again_much_later():
    assert resumed([("down", None)] * 13) == [100, 100, 99, *[100] * 8, 10, 100]
    assert resumed([("down", None)] * 12 + [("down", 50), ("", None)])[-1] == 100


def test_getting_back_to_the_same_step_is_no_way_out():
    stuck = [("nan", None)] * 2
    assert resumed([*stuck, ("nan", 100), *stuck, ("nan", None)]) == [100, 100, 99, 100, 100, 10]


def test_older_state_that_gets_further_is_kept():
    assert resumed([("nan", None)] * 2 + [("nan", 300), ("", None)]) == [100, 100, 99, 300]
