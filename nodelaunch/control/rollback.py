"""When a job goes back to an older snapshot, and how far. There are three reasons: its owner asks,
--fail_on has matched, or its newest state keeps failing. Only the last is a guess, and only then
does the job return to the newest by itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from nodelaunch.control.snapshotmessages import Fault, Rollback, Snapshot

_PATIENCE_FACTOR = 4


def is_due(rollback: Rollback, newest: Snapshot) -> bool:
    has_reason = rollback.requested >= 0 or rollback.fault.below >= 0
    return bool(newest.copy) and (has_reason or rollback.failures >= rollback.limit)


def overrules(rollback: Rollback, own_step: int) -> bool:
    """Whether a rollback goes past the script's own checkpoint of that step, which may hold the
    very fault that the job is leaving.
    """
    fault = rollback.fault
    has_come_again = 0 <= fault.tried == fault.below
    return rollback.requested >= 0 or 0 <= fault.below <= own_step or has_come_again


def targets(rollback: Rollback, newest: Snapshot, older: Sequence[Snapshot]) -> list[Snapshot]:
    """Where a rollback that is due may go, best first. `older` is in that order too."""
    if rollback.requested >= 0:
        return [each for each in older if each.copy.step == rollback.requested]
    if (below := rollback.fault.below) >= 0:
        # With nothing from before the fault, the oldest is the best chance.
        return [each for each in older if each.copy.step < below] or list(reversed(older))
    below = newest.copy.step if rollback.tried < 0 else min(newest.copy.step, rollback.tried)
    return [each for each in older if each.copy.step < below]


def after_load(rollback: Rollback, left: Snapshot, step: int, has_gone_back: bool) -> Rollback:
    if rollback.requested >= 0:
        return Rollback(is_final=has_gone_back)
    if rollback.fault.below >= 0:
        fault = rollback.fault._replace(below=-1, tried=step)
        return Rollback(fault=fault, is_final=has_gone_back)
    if not has_gone_back:
        return rollback
    left = max(left, rollback.left, key=lambda snapshot: snapshot.copy.step)
    return rollback._replace(failures=0, left=left, tried=step)


def after_bad_output(
    rollback: Rollback, newest: Snapshot, reached: int, has_seen_nan: bool
) -> Rollback:
    """A rank has printed a line that --fail_on matches, when the job had `reached` that step."""
    last, step = rollback.fault, newest.copy.step
    if last.tried >= 0 and step <= last.reached:  # The same fault has come again.
        below, reached = last.tried, max(reached, last.reached)
    elif has_seen_nan:  # The fault has been seen in the weights, and came after the newest.
        below = step + 1
    else:
        below = step
    return Rollback(fault=Fault(reached, max(below, 0)), requested=rollback.requested)


def after_attempt(
    rollback: Rollback, newest: Snapshot, has_advanced: bool, signature: str
) -> tuple[Rollback, Snapshot]:
    """For an attempt that has not succeeded. `signature` is that of its failure, if it had one.
    Also returns the state that the job goes on from.
    """
    left = rollback.left
    if left.copy and newest.copy.step > left.copy.step:
        return Rollback(requested=rollback.requested), newest
    if left.copy and newest.copy.step < left.copy.step:
        if signature and signature == rollback.signature:
            # The older state has failed in the same way, so the state is probably not the fault.
            return rollback._replace(failures=0, limit=rollback.limit * _PATIENCE_FACTOR), left
        if not has_advanced:
            return rollback._replace(failures=0), left
    if has_advanced:
        return rollback._replace(failures=0), newest
    if signature and newest.copy:
        return rollback._replace(failures=rollback.failures + 1, signature=signature), newest
    return rollback, newest
