"""Which snapshot an attempt resumes from, and when one goes to disk."""

from nodelaunch.control.snapshots import Ledger
from nodelaunch.protocol.snapshots import Copy, Offered, Saved, SnapshotHistory


def attempts(*each):
    """Each has the steps that it is offered, and the one that it completes. All of them fail."""
    history, resumed = SnapshotHistory(), []
    for steps, completed in each:
        ledger, copies = Ledger(1, history, 600, 0), tuple(Copy(0, step, 1) for step in steps)
        resumed.append(ledger.offered("a", Offered(0, 0, 0, 1, copies, (), (), True)).copy.step)
        if completed:
            ledger.saved("a", Saved(0, completed, completed), 0)
        history = ledger.close(has_failed=True)
    return resumed


def test_bad_state_is_left_further_behind_each_time():
    assert attempts(*[((10, 99, 100), None)] * 5) == [100, 100, 99, 100, 10]


def test_getting_back_to_the_trap_is_no_way_out():
    stuck = [((10, 99, 100), None)] * 2
    assert attempts(*stuck, ((10, 99, 100), 100), *stuck, stuck[0])[2:] == [99, 100, 100, 10]


def test_progress_below_an_earlier_peak_is_kept():
    history = [((5000,), 5001), ((1000,), 3000), ((1000, 3000), 4000), ((1000, 4000), None)]
    assert attempts(*history) == [5000, 1000, 3000, 4000]


def test_interval_runs_across_attempts():
    history, written = SnapshotHistory(), []
    for now in range(0, 700, 60):
        ledger = Ledger(1, history, 600, now)
        written += [now] * (ledger.saved("a", Saved(0, now, now), now + 1).write >= 0)
        history = ledger.close(has_failed=True)
    assert written == [600]
