"""How the nodes can get a snapshot: from their own memory, from each other's, or from disk."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import cycle

from nodelaunch.control.snapshotmessages import Choice, Copy, Held, Offered, Snapshot
from nodelaunch.wording import name_ranks


def choose(offers: Collection[Offered], snapshots: Iterable[Snapshot]) -> Choice:
    """The first of `snapshots` that every node can get. If there is none, the choice is to "use"
    no copy, which means to start afresh.
    """
    passed_over: list[tuple[Copy, str]] = []
    for snapshot in snapshots:
        if not snapshot.copy.world:
            found = _way_to_replicated(offers, snapshot)
        elif snapshot.copy.world == next(iter(offers)).size:
            found = _way_to_shards(offers, snapshot)
        else:
            found = _way_to_other_world(offers, snapshot)
        if isinstance(found, Choice):
            return found._replace(passed_over=tuple(passed_over))
        passed_over.append((snapshot.copy, found))
    return Choice("use", passed_over=tuple(passed_over))


# Each of the next three returns the next thing to do, or else why the snapshot is out of reach.


def _way_to_replicated(offers: Collection[Offered], snapshot: Snapshot) -> Choice | str:
    holders = [offer.first_rank for offer in offers if snapshot.copy in offer.in_memory]
    problems = [_why_unreadable(o, snapshot) for o in offers if snapshot.copy not in o.in_memory]
    if not problems:
        return Choice("use", snapshot)
    if holders and all(offer.has_group for offer in offers):
        return Choice("fetch", snapshot, min(holders))
    # If only some nodes can read it, the rest fetch it in the next turn.
    if not any(problems) or not (holders or all(problems)):
        return Choice("read", snapshot)
    return Choice("refuse", snapshot) if holders else problems[0]


def _way_to_shards(offers: Collection[Offered], snapshot: Snapshot) -> Choice | str:
    copy = snapshot.copy
    failure = _failure(offers, copy)
    senders = {} if failure else _senders(offers, copy)
    fetched: list[tuple[int, int]] = []
    lost: list[int] = []
    problem = ""
    for offer in offers:
        ranks = range(offer.first_rank, offer.first_rank + offer.ranks)
        lacking = sorted(set(ranks).difference(_held(offer, copy).own))
        fetched += [(shard, senders[shard]) for shard in lacking if shard in senders]
        to_read = [shard for shard in lacking if shard not in senders]
        if to_read and (why := _why_unreadable(offer, snapshot)):
            lost, problem = [*lost, *to_read], problem or why
    if lost:
        return failure or _describe_loss(lost, problem, has_memory=bool(senders))
    if fetched:
        has_store = any(offer.store_port for offer in offers)
        return Choice("fetch" if has_store else "meet", snapshot, senders=tuple(sorted(fetched)))
    return Choice("use" if all(copy in offer.in_memory for offer in offers) else "read", snapshot)


def _way_to_other_world(offers: Collection[Offered], snapshot: Snapshot) -> Choice | str:
    """Each old shard is brought into some node's memory, where one rank serves it to the rest."""
    copy = snapshot.copy
    senders = _senders(offers, copy)
    lacking = [shard for shard in range(copy.world) if shard not in senders]
    readers = [offer for offer in offers if not _why_unreadable(offer, snapshot)]
    if lacking and (failure := _failure(offers, copy)):
        return failure
    if lacking and not readers:
        problem = _why_unreadable(next(iter(offers)), snapshot)
        return _describe_loss(lacking, problem, has_memory=bool(senders))
    if not all(offer.can_reshard for offer in offers):
        return Choice("other_world", snapshot)
    if lacking:
        ranks = sorted(o.first_rank + local_rank for o in readers for local_rank in range(o.ranks))
        return Choice("read", snapshot, senders=tuple(zip(lacking, cycle(ranks))))
    return Choice("use", snapshot, senders=tuple(sorted(senders.items())))


def _held(offer: Offered, copy: Copy) -> Held:
    return next((held for held in offer.shards if held.copy == copy), Held(copy))


def _senders(offers: Collection[Offered], copy: Copy) -> dict[int, int]:
    """For each shard that is in some node's memory, a rank of that node."""
    senders = {}
    for offer in sorted(offers, key=lambda offer: offer.first_rank):
        for shard in _held(offer, copy).others:
            senders[shard] = offer.first_rank + shard % offer.ranks
    # A rank that has the shard of its own number needs most of it itself.
    return senders | {shard: shard for offer in offers for shard in _held(offer, copy).own}


def _failure(offers: Collection[Offered], copy: Copy) -> str:
    return next((why for offer in offers for failed, why in offer.failures if failed == copy), "")


def _describe_loss(shards: list[int], problem: str, has_memory: bool) -> str:
    if not has_memory:
        return problem
    return f"no node has the state of {name_ranks(shards)} in memory, and {problem}"


def _why_unreadable(offer: Offered, snapshot: Snapshot) -> str:
    for step in offer.on_disk:
        if (step.copy, step.is_in_source) == (snapshot.copy, snapshot.is_in_source):
            return step.problem
    return f"the node of rank {offer.first_rank} does not have it on its disk"
