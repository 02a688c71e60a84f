"""Says who is slow, by how much, since when, and what is known of why."""

from __future__ import annotations

import time
from collections.abc import Sequence

from nodelaunch.config.ranges import name_ranks
from nodelaunch.report.hosts import name_hosts


def describe_straggler(
    ranks: Sequence[int],
    hosts: Sequence[str],
    shares: tuple[float, float],
    since: float,
    clues: Sequence[str] | None,
) -> str:
    """`shares` are those of their time that it and the others spend outside collectives."""
    work, usual = shares
    who = f"{name_ranks(ranks)} on {name_hosts(hosts)} " + ("are" if ranks[1:] else "is a")
    subject = f"rank {ranks[0]}" if ranks[1:] else "it"
    ratio = f"{work / usual:.1f} times" if usual >= work / 10 else "more than 10 times"
    known = "its node has not said why" if clues is None else " and ".join(clues)
    return (
        f"{who} straggler{'s' * bool(ranks[1:])}: since about "
        f"{time.strftime('%H:%M:%S', time.localtime(since))} {subject} takes {ratio} as long as "
        f"the others between collectives, and they wait for it {work - usual:.0%} of the time; "
        + (known or "no throttling, CPU contention or I/O wait was seen")
    )
