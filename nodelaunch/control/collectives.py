"""Compares the ranks' collectives within each process group, and finds who holds up the rest.

It names a rank only where the records leave no other choice.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from nodelaunch.control.evidence import Call, Stack, collective_of, whereabouts, without_frames
from nodelaunch.wording import name_hosts, name_ranks

LONG_WAIT = 1.0  # the ranks are not read at one instant, so a shorter wait shows nothing
_EQUAL_INPUTS = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


class Finding(NamedTuple):
    text: str
    rank: int | None = None


class _Collective(NamedTuple):
    """One place in one group's sequence, with what each rank has called there."""

    group: str
    members: Sequence[int]
    number: int
    calls: dict[int, Call]
    entered: Mapping[int, int]  # how far each rank with records has come in this group

    @property
    def waiters(self) -> list[int]:
        return [rank for rank, call in self.calls.items() if call.waited is not None]

    @property
    def absent(self) -> list[int]:
        """With those that gave no records."""
        return [rank for rank in self.members if self.entered.get(rank, -1) < self.number]


def has_long_wait(stacks: Iterable[Stack]) -> bool:
    waits = (call.waited for s in stacks for group in s.groups or () for call in group.calls)
    return max(filter(None, waits), default=0) >= LONG_WAIT


def find_culprit(stacks: Collection[Stack]) -> Finding | None:
    """Of a hang."""
    if not has_long_wait(stacks):
        return None
    records = _Records(stacks)
    return records.find_mismatch(only_unfinished=True) or records.follow_waits()


def find_wrong_size(stacks: Collection[Stack], aborted: int) -> Finding | None:
    """Gloo aborts the rank that is sent more than it expects, and that may be an innocent one."""
    records = _Records(stacks)
    if mismatch := records.find_mismatch(only_unfinished=False):
        return mismatch
    shared = [c for c in records.collectives if c.waiters and c.absent == [aborted]]
    if not shared or records.stacks.get(aborted, Stack(0, "", ())).groups is not None:
        return None
    last = min(shared, key=lambda c: min(call.waited or 0 for call in c.calls.values()))
    (rank, call), *rest = last.calls.items()
    if not rest and call.is_unusual:
        passed = f"passed {_inputs(call)} to {records.name(last)}, as it never had before"
        return Finding(f"{records.who([rank])} {passed}, and rank {aborted} expected less", rank)
    others = f"where {name_ranks(last.calls)} passed {_inputs(call)}"
    return Finding(
        f"{records.who([aborted])} passed less to {records.name(last)}, {others}", aborted
    )


class _Records:
    def __init__(self, stacks: Collection[Stack]) -> None:
        self.stacks = {stack.rank: stack for stack in stacks}
        found: dict[tuple[object, int], _Collective] = {}
        groups: dict[object, tuple[list[int], dict[int, int]]] = {}
        self._transfers: dict[int, list[Call]] = {}  # the sends and receives that ranks wait in
        self._unfinished: dict[int, list[Call]] = {}  # with the collectives
        for stack in sorted(stacks, key=lambda stack: stack.rank):
            for group in stack.groups or ():
                if (key := (group.name, group.backend, group.spans)) not in groups:
                    groups[key] = group.ranks, {}
                members, entered = groups[key]
                entered[stack.rank] = group.entered
                for call in group.calls:
                    if call.waited is not None:
                        self._unfinished.setdefault(stack.rank, []).append(call)
                    if call.number:
                        new = _Collective(group.name, members, call.number, {}, entered)
                        found.setdefault((key, call.number), new).calls[stack.rank] = call
                    elif call.waited is not None:
                        self._transfers.setdefault(stack.rank, []).append(call)
        self.collectives = sorted(found.values(), key=lambda collective: collective.number)
        self._world = max((len(members) for members, _ in groups.values()), default=0)

    def who(self, ranks: Collection[int]) -> str:
        hosts = dict.fromkeys(self.stacks[r].host for r in sorted(ranks) if r in self.stacks)
        return name_ranks(ranks) + (f" on {name_hosts(list(hosts))}" if hosts else "")

    def name(self, collective: _Collective, call: str = "") -> str:
        call = call or next(iter(collective.calls.values())).name
        is_world = len(collective.members) == self._world and collective.group == "0"
        group = "" if is_world else f" of the group of {name_ranks(collective.members)[:80]}"
        return f"{call} #{collective.number}{group}"

    def find_mismatch(self, only_unfinished: bool) -> Finding | None:
        for collective in self.collectives:
            kinds: dict[object, list[int]] = {}
            for rank, call in collective.calls.items():
                kinds.setdefault(_kind(call), []).append(rank)
            if len(kinds) > 1 and (collective.waiters or not only_unfinished):
                return self._describe_mismatch(collective, sorted(kinds.values(), key=len))
        return None

    def _describe_mismatch(self, collective: _Collective, sides: list[list[int]]) -> Finding:
        calls = collective.calls
        usual = [side for side in sides if not any(calls[rank].is_unusual for rank in side)]
        is_clear = 2 * len(sides[-1]) > len(calls) or len(usual) == 1
        if 2 * len(sides[-1]) <= len(calls) and len(usual) == 1:
            sides.sort(key=lambda side: side is usual[0])
        odd, common = calls[sides[0][0]], calls[sides[-1][0]]
        rest = (
            "the others" if is_clear and sides[-1][1:] and not sides[2:] else name_ranks(sides[-1])
        )
        if odd.name != common.name:
            what = f"called {odd.name} where {rest} called {self.name(collective, common.name)}"
        else:
            differing = "sizes" if odd.elements != common.elements else "dtypes"
            passed = f"passed {_inputs(odd)} to {self.name(collective)}"
            what = f"{passed} where {rest} passed {_inputs(common)}: the {differing} differ"
        is_one = is_clear and len(sides) == 2 and len(sides[0]) == 1
        return Finding(f"{self.who(sides[0])} {what}", sides[0][0] if is_one else None)

    def follow_waits(self) -> Finding | None:
        firsts: dict[int, _Collective] = {}  # each rank's oldest unfinished call
        for collective in self.collectives:
            for rank in collective.waiters:
                known, waited = firsts.get(rank), collective.calls[rank].waited or 0
                if not known or waited > (known.calls[rank].waited or 0):
                    firsts[rank] = collective
        waits = sorted({id(c): c for c in firsts.values()}.values(), key=lambda c: -len(c.waiters))
        roots: dict[int, _Collective] = {}  # absent, and not held up by another rank
        for collective in sorted(waits, key=lambda c: len(c.absent)):  # the nearest to its start
            for rank in collective.absent:
                if rank not in firsts:
                    roots.setdefault(rank, collective)
        is_further = roots.keys() <= self._transfers.keys()  # those are held up themselves
        if is_further and (finding := self._follow_transfers() or self._find_stuck_gpu()):
            return finding
        if roots:
            return self._describe_roots(roots, firsts)
        for collective in waits:
            if not collective.absent:
                return self._describe_unfinished(collective)
        if waits:
            return self._describe_deadlock(waits, firsts)
        return Finding(f"{self.who(self._transfers)} wait for each other in sends and receives")

    def _follow_transfers(self) -> Finding | None:
        """To the peers that wait in nothing themselves."""
        ends: dict[int, str] = {}
        for rank, calls in self._transfers.items():
            for call in calls:
                if call.peer is not None and call.peer not in self._unfinished:
                    verb = "sent to" if call.name == "recv" else "received from"
                    ends.setdefault(call.peer, f"{verb} rank {rank}")
        stacks = {rank: self.stacks.get(rank) or Stack(rank, "?", ()) for rank in ends}
        ranks = [rank for rank in ends if stacks[rank].state != "X"] or list(ends)
        if len(ranks) != 1:
            awaited = f"{name_ranks(self._transfers)} in sends and receives"
            return Finding(f"{self.who(ranks)} hold up {awaited}") if ranks else None
        (rank,) = ranks
        text = f"{self.who(ranks)} never {ends[rank]}, and {whereabouts(stacks[rank])}"
        return Finding(f"{text}; that holds up {name_ranks(self._unfinished)}", rank)

    def _find_stuck_gpu(self) -> Finding | None:
        """With timing on, a GPU that has started none of its calls is stuck in a kernel."""
        started = [r for r, calls in self._unfinished.items() if any(c.is_started for c in calls)]
        stuck = [
            rank
            for rank, calls in self._unfinished.items()
            if all(call.is_started is False for call in calls)
        ]
        if not (started and stuck):
            return None
        call = max(self._unfinished[stuck[0]], key=lambda call: call.waited or 0)
        name = f"{call.name} #{call.number}" if call.number else call.name
        text = f"{self.who(stuck)} called {name}, but the GPU never started it, and so is stuck in"
        text += f" the work before it; that holds up {name_ranks(started)}"
        return Finding(text, None if stuck[1:] else stuck[0])

    def _describe_roots(
        self, roots: Mapping[int, _Collective], waiting: Collection[int]
    ) -> Finding:
        stacks = {rank: self.stacks.get(rank) or Stack(rank, "?", ()) for rank in roots}
        # A rank that waits in a send or a receive is held up itself. Gloo records neither.
        free = [r for r in roots if r not in self._transfers and not collective_of(stacks[r])]
        ranks = [rank for rank in free if stacks[rank].state != "X"] or free or list(roots)
        stack, collective = stacks[ranks[0]], roots[ranks[0]]
        if ranks[1:]:
            text = f"{self.who(ranks)} never entered {self.name(collective)}"
            if any(roots[rank] is not collective for rank in ranks):
                text += " and other collectives"
        # A call needs no GIL to finish, so a rank that runs and gives no records has not made it.
        elif stack.groups is None and (without_frames(stack) or collective_of(stack)):
            awaited = f"{name_ranks(collective.waiters)} in {self.name(collective)}"
            text = f"{self.who(ranks)} {whereabouts(stack)}, and holds up {awaited}"
        else:
            text = f"{self.who(ranks)} never entered {self.name(collective)}"
            text += f", and {whereabouts(stack)}"
        if further := set(waiting).difference(*(roots[rank].waiters for rank in ranks)):
            text += (
                f"; through {name_ranks(collective.waiters)} that holds up {name_ranks(further)}"
            )
        return Finding(text, ranks[0] if free and not ranks[1:] else None)

    def _describe_unfinished(self, collective: _Collective) -> Finding:
        stopped = [rank for rank in collective.members if self.stacks[rank].state in "Tt"]
        if stopped:
            what = f"is stopped by a signal or a tracer, inside {self.name(collective)}"
            return Finding(f"{self.who(stopped)} {what}", None if stopped[1:] else stopped[0])
        rest = "none" if len(collective.waiters) == len(collective.members) else "not all"
        return Finding(
            f"all of {self.who(collective.members)} entered {self.name(collective)} and {rest} "
            "finished, which points at the network or a GPU"
        )

    def _describe_deadlock(
        self, waits: Sequence[_Collective], firsts: Mapping[int, _Collective]
    ) -> Finding:
        """Seen once, a rank that skips a call looks the same as a peer that swaps two. Only their
        earlier calls tell them apart.
        """
        circle = [waits[0]]
        while not any(firsts[circle[-1].absent[0]] is c for c in circle):
            circle.append(firsts[circle[-1].absent[0]])
        back = firsts[circle[-1].absent[0]]
        circle = circle[next(n for n, c in enumerate(circle) if c is back) :]
        links = (
            f"{self.name(c)} has {name_ranks(c.waiters)} and lacks {name_ranks(c.absent)}"
            for c in circle[:4]
        )
        text = f"a deadlock between groups: {'; '.join(links)}"
        unusual = [r for r, collective in firsts.items() if collective.calls[r].is_unusual]
        if len(unusual) != 1:
            return Finding(text)
        odd = f"{self.who(unusual)} called {self.name(firsts[unusual[0]])} out of its usual order"
        return Finding(f"{odd}, which made {text}", unusual[0])


def _kind(call: Call) -> tuple[object, ...]:
    return (call.name, call.elements, call.dtype) if call.name in _EQUAL_INPUTS else (call.name,)


def _inputs(call: Call) -> str:
    return f"{call.elements:,} x {_DTYPES.get(call.dtype, call.dtype.lower())}"
