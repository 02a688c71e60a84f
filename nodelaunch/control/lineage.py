"""Which snapshots an attempt may resume from, and which may be deleted. Both follow from which
snapshot was trained on from which.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

from nodelaunch.control.snapshotmessages import (
    Copy,
    Lineage,
    Offered,
    Snapshot,
    Stored,
)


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
        found = [newest, *_ancestors(newest, own, copies_in_memory(offers))]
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


def copies_in_memory(offers: Collection[Offered]) -> set[Copy]:
    """Those of which any node holds any part."""
    whole = {copy for offer in offers for copy in offer.in_memory}
    return whole | {held.copy for offer in offers for held in offer.shards}


def on_other_branches(offers: Collection[Offered]) -> list[Snapshot]:
    """Every step in the job's folder, also those that it has gone back from. Latest used first."""
    steps = _merged(step for offer in offers for step in offer.on_disk if not step.is_in_source)
    return [_as_snapshot(step) for step in sorted(steps, key=precedence, reverse=True)]


def _as_snapshot(step: Stored) -> Snapshot:
    return Snapshot(step.copy, (step.lineage or Lineage())._replace(unloaded_since=0))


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
        yield (snapshot := _as_snapshot(step))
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
