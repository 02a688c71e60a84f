"""When a job that keeps failing tries an older snapshot, and when it returns to the newer one."""

from __future__ import annotations

from nodelaunch.protocol.snapshots import Rollback, Snapshot

_PATIENCE_FACTOR = 4


def step_to_go_below(rollback: Rollback, newest: Snapshot) -> int | None:
    """None unless it is time to go back. Each time, it goes further."""
    if not newest.copy or rollback.failures < rollback.limit:
        return None
    return newest.copy.step if rollback.tried < 0 else min(newest.copy.step, rollback.tried)


def after_going_back(rollback: Rollback, left: Snapshot, step: int) -> Rollback:
    left = max(left, rollback.left, key=lambda snapshot: snapshot.copy.step)
    return rollback._replace(failures=0, left=left, tried=step)


def after_attempt(
    rollback: Rollback, newest: Snapshot, has_advanced: bool, likeness: str
) -> tuple[Rollback, Snapshot]:
    """For an attempt that has not succeeded. `likeness` is that of its failure, if it had one.
    Also returns the state that the job goes on from.
    """
    left = rollback.left
    if left.copy and newest.copy.step > left.copy.step:
        return Rollback(), newest
    if left.copy and newest.copy.step < left.copy.step:
        if likeness and likeness == rollback.likeness:
            # The older state has failed in the same way, so the state is probably not the fault.
            return rollback._replace(failures=0, limit=rollback.limit * _PATIENCE_FACTOR), left
        if not has_advanced:
            return rollback._replace(failures=0), left
    if has_advanced:
        return rollback._replace(failures=0), newest
    if likeness and newest.copy:
        return rollback._replace(failures=rollback.failures + 1, likeness=likeness), newest
    return rollback, newest
