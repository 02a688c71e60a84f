"""Answers the coordinator's queries about this node's ranks. Each answer takes a while to find,
so a child process finds it, and `then` is called with it from the loop.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.control.causes import Cause
from nodelaunch.control.events import SlownessReply
from nodelaunch.control.evidence import Stack
from nodelaunch.control.news import RankState
from nodelaunch.diagnose.blame import lost_peer
from nodelaunch.diagnose.flightrecorder import read_groups
from nodelaunch.diagnose.stacks import take_stacks
from nodelaunch.diagnose.usage import find_clues, measure_ranks
from nodelaunch.system.rank import Rank
from nodelaunch.system.spawn import in_background
from nodelaunch.system.tree import Tree
from nodelaunch.wording import describe_exit

_RECENT = 20.0  # A process group with no call for so many seconds has no rank waiting in it.


class Queries:
    def __init__(self, tree: Tree, ranks: Sequence[Rank], environ: Mapping[str, str]) -> None:
        self._tree, self._ranks, self._environ = tree, ranks, environ

    def take_stacks(
        self, then: Callable[[tuple[Stack, ...]], object], failure: Cause | None = None
    ) -> None:
        """After a `failure` the restart waits for the stacks, so py-spy is not used."""

        def take() -> Sequence[Stack]:
            # An abort closes the rank's connections at once, which fails any other rank's call.
            is_abort = bool(failure and not failure.secondhand)
            ends = [rank.state() for rank in self._ranks] if failure else []
            failed = [end.rank for end in ends if is_abort or end.code or lost_peer(end)]
            live = [rank.live for rank in self._ranks]
            return take_stacks(live, self._environ, failed, may_trace=not failure)

        in_background(self._tree, take, lambda stacks: then(tuple(stacks or ())))

    def find_slowness(self, number: int, then: Callable[[SlownessReply], object]) -> None:
        """If that rank runs here: why it may be slow, and which ranks could be waiting for it."""
        if not (rank := next((rank for rank in self._ranks if rank.plan.rank == number), None)):
            return

        def find() -> SlownessReply:
            clues, is_hardware = find_clues(rank.process.pid, rank.plan.devices, self._environ)
            groups = read_groups(rank.plan.state_file, can_answer=True, has_failed=False) or ()
            in_use = tuple(g for g in groups if g.idle_for is not None and g.idle_for < _RECENT)
            return SlownessReply(number, tuple(clues), in_use or None, is_hardware)

        in_background(self._tree, find, lambda reply: then(reply or SlownessReply(number)))

    def measure(self, then: Callable[[Sequence[RankState]], object]) -> None:
        def measure() -> Sequence[RankState]:
            ranks = [
                (_state_of(rank), 0 if rank.end else rank.process.pid, rank.plan.devices)
                for rank in self._ranks
            ]
            return measure_ranks(ranks, self._environ)

        in_background(self._tree, measure, lambda states: then(states or ()))


def _state_of(rank: Rank) -> RankState:
    now, moved, waiting_since = time.monotonic(), rank.progress_at(), rank.sample().waiting_since
    steps = [mark.step for mark in (*rank.saves, *rank.beats()) if mark.step is not None]
    state = "in a collective" if 0 < waiting_since < now - 1 else "running"
    if rank.end and rank.end.code is not None:
        state = describe_exit(rank.end.code)
    step, quiet_for = steps[-1] if steps else None, now - moved if moved else None
    return RankState(rank.plan.rank, state, step, quiet_for)
