"""Which snapshot an attempt resumes from, when it rolls back to an older one, and which may be
deleted. All follow from which snapshot was trained on from which.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

from nodelaunch.control.snapshotmessages import (
    Choice,
    Copy,
    Lineage,
    Offered,
    Rollback,
    Snapshot,
    Stored,
)

_PATIENCE_FACTOR = 4


def is_ancestor(older: Copy, copy: Copy, lineage: Lineage) -> bool:
    """Whether `copy`, which has that lineage, was trained on from `older`."""
    tips = (*lineage.ancestors, copy)
    return older != copy and any(older.origin == tip.origin and older <= tip for tip in tips)


def lineage_after(loaded: Snapshot, origins: Collection[int]) -> Lineage:
    """The lineage of the saves that follow a load. It names only the `origins` of which a copy
    still exists, and so stays short over thousands of restarts.
    """
    inherited = (*loaded.lineage.ancestors, loaded.copy) if not loaded.is_in_source else ()
    return loaded.lineage._replace(ancestors=tuple(c for c in inherited if c.origin in origins))


# Choosing


def candidates(offers: Collection[Offered], newest: Snapshot) -> list[Snapshot]:
    """What the job may resume from, best first. `newest` is its own state, if it has any yet."""
    stored = _merged(step for offer in offers for step in offer.on_disk)
    own, source = [step for step in stored if not step.is_in_source], next(iter(offers)).source
    if newest.copy:
        in_memory = {copy for offer in offers for copy in offer.in_memory}
        found = [newest, *_ancestors(newest, own, in_memory)]
    else:
        found = list(_in_folder(own))
        if source:  # Own steps count only if they began from this same --resume_from.
            found = list(takewhile(lambda each: each.lineage.source == source, found))
    if source and (not newest.copy or newest.lineage.source == source):
        in_source = _in_folder([step for step in stored if step.is_in_source])
        copies = [each.copy for each in in_source]
        if newest.is_in_source:
            copies = [copy for copy in copies if copy < newest.copy]
        found += [Snapshot(copy, Lineage(source=source), is_in_source=True) for copy in copies]
    return found


def choose(offers: Collection[Offered], snapshots: Iterable[Snapshot]) -> Choice:
    """The first of `snapshots` that every node can get. If there is none, the choice is to "use"
    no copy, which means to start afresh.
    """
    passed_over: list[tuple[Copy, str]] = []
    for snapshot in snapshots:
        copy, problems = snapshot.copy, [_why_unreadable(offer, snapshot) for offer in offers]
        holders = [offer.first_rank for offer in offers if copy in offer.in_memory]
        lacking = (p for p, o in zip(problems, offers, strict=True) if copy not in o.in_memory)
        problem = next(filter(None, lacking), "")
        can_fetch = bool(holders) and not copy.world
        if copy.world not in (0, next(iter(offers)).size):
            action = "other_world" if not all(problems) else ""
        elif len(holders) == len(offers):
            action = "use"
        elif can_fetch and all(offer.has_group for offer in offers):
            action = "fetch"
        elif not problem or not (copy.world or holders or all(problems)):
            action = "read"  # If only some nodes can read replicated state, the rest then fetch it.
        else:
            action = "refuse" if can_fetch else ""
        if action:
            return Choice(action, snapshot, min(holders, default=0), tuple(passed_over))
        passed_over.append((copy, problem))
    return Choice("use", passed_over=tuple(passed_over))


def _why_unreadable(offer: Offered, snapshot: Snapshot) -> str:
    for step in offer.on_disk:
        if (step.copy, step.is_in_source) == (snapshot.copy, snapshot.is_in_source):
            return step.problem
    lacks = "it" if not snapshot.copy.world else "its shards"
    return f"the node of rank {offer.first_rank} has {lacks} neither in memory nor on its disk"


def _merged(steps: Iterable[Stored]) -> list[Stored]:
    """One record for each step. Where nodes do not share the folder, their records can differ."""
    found: dict[tuple[Copy, bool], Stored] = {}
    for step in sorted(steps, key=lambda step: (bool(step.lineage), step.was_whole, step.used_by)):
        found[step.copy, step.is_in_source] = step
    return list(found.values())


def precedence(step: Stored) -> tuple[int, int, Copy]:
    """A new job resumes from the step for which this is greatest. Steps that were saved without a
    load must not hide those that were there before them.
    """
    return -(step.lineage.unloaded_since if step.lineage else 0), step.used_by, step.copy


def _in_folder(steps: Sequence[Stored]) -> Iterator[Snapshot]:
    """For a job with no state of its own: the step that was last in use, then its ancestors."""
    for step in sorted(steps, key=precedence, reverse=True):
        snapshot = Snapshot(step.copy, (step.lineage or Lineage())._replace(unloaded_since=0))
        yield snapshot
        if step.was_whole:
            yield from _ancestors(snapshot, steps, ())
            return


def _ancestors(
    snapshot: Snapshot, steps: Sequence[Stored], in_memory: Collection[Copy]
) -> Iterator[Snapshot]:
    """Newest first. A step with no record may be an ancestor, and so is tried too."""
    copy, lineage, is_in_source = snapshot
    known = {*in_memory, *(step.copy for step in steps)}
    found = {older for older in known if is_ancestor(older, copy, lineage) and not is_in_source}
    if not (lineage.source or lineage.unloaded_since):
        found |= {step.copy for step in steps if not step.lineage and step.copy < copy}
    for older in sorted(found, reverse=True):
        ancestors = tuple(each for each in lineage.ancestors if each.origin < older.origin)
        yield Snapshot(older, lineage._replace(ancestors=ancestors))


# Pruning


def to_prune(steps: Collection[Stored], newest: Copy, keep: int) -> list[Copy]:
    """The steps to delete, now that `newest` is whole on disk. With it, `keep` of its ancestors
    stay: the latest few, the oldest, and between those some at distances that grow steadily.
    """
    record = next((step for step in steps if step.copy == newest), None)
    if not (record and record.lineage and record.was_whole):
        return []
    ancestors = [step for step in steps if is_ancestor(step.copy, newest, record.lineage)]
    # Of a step that was saved twice, the later copy replaces the earlier.
    whole = sorted([*(step.copy for step in ancestors if step.was_whole), newest])
    kept = list({copy.step: copy for copy in whole}.values())
    unneeded = [step.copy for step in ancestors if step.copy not in kept]
    recent = min(keep, max(2, (keep + 1) // 2))
    while len(kept) > keep:
        ages = [newest.step - copy.step + 1 for copy in kept]
        gaps = {n: ages[n - 1] / ages[n + 1] for n in range(1, len(kept) - recent)}
        unneeded.append(kept.pop(min(gaps, key=gaps.__getitem__) if keep > recent else 0))
    return unneeded


# Rolling back


def step_to_go_below(rollback: Rollback, newest: Snapshot) -> int | None:
    """The step below which to look for a snapshot; None unless a rollback is due. Each rollback
    goes further back than the one before.
    """
    if not newest.copy or rollback.failures < rollback.limit:
        return None
    return newest.copy.step if rollback.tried < 0 else min(newest.copy.step, rollback.tried)


def after_going_back(rollback: Rollback, left: Snapshot, step: int) -> Rollback:
    left = max(left, rollback.left, key=lambda snapshot: snapshot.copy.step)
    return rollback._replace(failures=0, left=left, tried=step)


def after_attempt(
    rollback: Rollback, newest: Snapshot, has_advanced: bool, signature: str
) -> tuple[Rollback, Snapshot]:
    """For an attempt that has not succeeded. `signature` is that of its failure, if it had one.
    Also returns the state that the job goes on from.
    """
    left = rollback.left
    if left.copy and newest.copy.step > left.copy.step:
        return Rollback(), newest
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
