"""The job's shared state, and the rules by which any node may change it. No I/O happens here.

A round is first formed, from the nodes that have answered for it; then it runs; then something
ends it; and once all of its members have stopped it is settled, which closes the job or opens the
next round. Every node applies the same rules and writes by compare-and-swap, so there is no leader.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.network import is_loopback
from nodelaunch.plan import restarts
from nodelaunch.plan.meeting import Meeting
from nodelaunch.plan.restarts import Failure
from nodelaunch.plan.spec import Spec
from nodelaunch.report.outcome import Cause

VERSION = 1
DROP_MEMORY = 3600.0


@dataclass
class Member:
    host: str
    ranks: int
    address: str  # its own, towards the store
    store_address: str  # the store's, as it sees it
    wanted_rank: int | None
    round: int = -1  # the round that `state` is about
    state: str = "new"  # then ready or unfit; running; stopping; stopped or done
    port: int = 0  # free on this node, should it become the master


class Waited(NamedTuple):
    """Seconds on the observer's own clock, as the nodes' clocks need not agree."""

    since_join: float
    since_growth: float


@dataclass
class Board:
    terms: list[int]  # fewest nodes, most nodes, unit, restarts
    nodes: dict[str, Member] = field(default_factory=dict)  # the living, oldest first
    round: int = 0
    seated: list[str] = field(default_factory=list)  # by node rank; empty while a round forms
    sizes: list[int] = field(default_factory=list)
    master: tuple[str, int] = ("", 0)
    previous: list[str] = field(default_factory=list)  # seated in the last round
    began: float = 0.0
    ending: Cause | None = None
    patient: bool = False  # whether that ending gives the ranks their full grace
    failures: list[Failure] = field(default_factory=list)
    restarts: int = 0
    pause: float = 0.0
    joins: int = 0
    growths: int = 0
    drops: list[tuple[str, float]] = field(default_factory=list)
    closed: bool = False  # `ending` is then the job's cause
    verdict: str = ""
    touches: int = 0  # grows only to have the value written again

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @staticmethod
    def decode(data: bytes) -> Board:
        fields: dict[str, Any] = json.loads(data)
        if fields.pop("version") != VERSION:
            raise LaunchError("other nodes run another version of nodelaunch", LAUNCH_FAILED)
        board = Board(**fields)
        board.nodes = {id: Member(**member) for id, member in fields["nodes"].items()}
        board.failures = [Failure(*failure) for failure in fields["failures"]]
        board.ending = Cause.from_json(fields["ending"])
        return board

    def members(self) -> list[Member]:
        return [self.nodes[id] for id in self.seated if id in self.nodes]

    def answered(self, *states: str) -> list[str]:
        return [id for id, m in self.nodes.items() if m.round == self.round and m.state in states]


class Rules:
    def __init__(self, spec: Spec, meeting: Meeting) -> None:
        self._spec, self._meeting = spec, meeting
        self.terms = [meeting.least, meeting.most, spec.node_unit, spec.restarts]

    def admit(self, board: Board, id: str, member: Member, now: float) -> None:
        if board.terms != self.terms:
            form = "{}:{} nodes, --node_unit {} and --max_restarts {}".format
            raise LaunchError(
                f"the job has {form(*board.terms)}, but this node {form(*self.terms)}; "
                "give every node the same flags"
            )
        drops = sum(host == member.host and now - at < DROP_MEMORY for host, at in board.drops)
        if 0 < self._spec.max_node_drops <= drops:
            raise LaunchError(
                f"{member.host} is kept out: it has dropped out {drops} times within an hour "
                "(--max_node_drops)",
                LAUNCH_FAILED,
            )
        board.nodes[id] = member

    def report(self, board: Board, id: str, member: Member, cause: Cause | None) -> None:
        """A node's word about itself. Saying it again changes nothing."""
        before = board.nodes[id]
        board.nodes[id] = member
        if member.state == "ready" and before.state in ("new", "unfit"):
            board.joins += 1
        if not (cause and id in board.seated and member.round == board.round):
            return
        known = board.ending
        # A failure can be bettered by its own cause. Whatever else ended the round explains it.
        if not known or (
            known.is_failure
            and cause.is_failure
            and (cause.secondhand, cause.time) < (known.secondhand, known.time)
        ):
            board.ending = cause
            board.patient = cause.is_failure and bool(self._refusal(board, cause))

    def remove(self, board: Board, id: str, why: Cause, orderly: bool) -> None:
        member = board.nodes.pop(id, None)
        if not member or id not in board.seated or board.closed:
            return
        board.seated[board.seated.index(id)] = ""  # it may come back, but not to this round
        if member.state == "done":
            return
        board.drops = [drop for drop in board.drops if why.time - drop[1] < DROP_MEMORY]
        board.drops.append((member.host, why.time))
        known = board.ending
        if not (known and known.is_failure and board.patient and orderly and not known.secondhand):
            board.ending, board.patient = why, orderly

    def close(self, board: Board, cause: Cause | None, verdict: str = "") -> None:
        if not board.closed:
            board.closed, board.ending, board.verdict, board.patient = True, cause, verdict, True

    def advance(self, board: Board, waited: Waited, now: float) -> None:
        if board.closed:
            return
        if not board.seated:
            self._form(board, waited, now)
        elif all(
            m.round == board.round and m.state in ("stopped", "done") for m in board.members()
        ):
            self._settle(board)
        elif not board.ending:
            self._grow(board, waited, now)

    def _usable(self, count: int) -> int:
        unit = self._spec.node_unit
        count = min(count, self._meeting.most) // unit * unit
        return count if count >= self._meeting.least else 0

    def _last_call_is_over(self, count: int, waited: Waited) -> bool:
        full = count == self._usable(self._meeting.most)
        return full or waited.since_join >= self._meeting.last_call

    def _form(self, board: Board, waited: Waited, now: float) -> None:
        ready = board.answered("ready")
        silent = set(board.nodes) - set(board.answered("ready", "unfit"))
        count = self._usable(len(ready))
        if not count or not self._last_call_is_over(count, waited):
            return
        # A living node will answer soon. Only a full round goes on without it, if it is no member.
        if silent and (count < self._usable(self._meeting.most) or silent & set(board.previous)):
            return
        ready.sort(key=lambda id: (id not in board.previous, _wish(board.nodes[id])))
        board.seated = _in_order(board, ready[:count])
        members = board.members()
        board.sizes = [member.ranks for member in members]
        board.master = (_reachable_address(members), members[0].port)
        board.began, board.ending = now, None

    def _grow(self, board: Board, waited: Waited, now: float) -> None:
        members = board.members()
        spares = [board.nodes[id] for id in board.answered("ready") if id not in board.seated]
        count = self._usable(len(members) + len(spares))
        if self._spec.no_grow or count <= len(board.seated) or board.answered("done"):
            return
        cooled = not board.growths or waited.since_growth >= self._spec.grow_cooldown
        if cooled and self._last_call_is_over(count, waited):
            hosts = ", ".join(spare.host for spare in spares[:8])
            why = f"the job grows from {len(members)} to {count} nodes, with {hosts}"
            board.ending, board.patient = Cause("membership", LAUNCH_FAILED, why, now), True
            board.growths += 1

    def _settle(self, board: Board) -> None:
        cause, meeting = board.ending, self._meeting
        board.pause = 0
        if not cause or cause.kind == "launch":
            self.close(board, cause)
        elif cause.is_failure:
            if verdict := self._refusal(board, cause):
                self.close(board, cause, verdict if self._spec.restarts else "")
            else:
                board.failures = self._with_failure(board, cause)
                board.restarts += 1
                board.pause = restarts.delay(self._spec, board.failures)
        elif meeting.least == meeting.most > len(board.nodes) and not self._spec.restarts:
            self.close(board, cause)  # nobody asked this job to wait for a replacement
        if not board.closed:
            board.previous, board.seated = board.seated, []
            board.round += 1

    def _with_failure(self, board: Board, cause: Cause) -> list[Failure]:
        failure = Failure.of(cause.time, cause.time - board.began, cause.status, cause.error)
        return restarts.remember(self._spec, board.failures, failure)

    def _refusal(self, board: Board, cause: Cause) -> str | None:
        return restarts.refusal(self._spec, self._with_failure(board, cause), board.restarts)


def _wish(member: Member) -> float:
    return float("inf") if member.wanted_rank is None else member.wanted_rank


def _in_order(board: Board, chosen: list[str]) -> list[str]:
    """Survivors as they were, then newcomers; and each given node rank as near as it can be."""
    earlier = {id: place for place, id in enumerate(board.previous)}
    chosen = sorted(chosen, key=lambda id: earlier.get(id, len(earlier)))
    order = [id for id in chosen if board.nodes[id].wanted_rank is None]
    place = -1
    for id in sorted(set(chosen) - set(order), key=lambda id: (_wish(board.nodes[id]), id)):
        place = max(board.nodes[id].wanted_rank or 0, place + 1)
        order.insert(place, id)
    return order


def _reachable_address(members: list[Member]) -> str:
    """A master that reaches the store over loopback is where the others reach the store."""
    known = [members[0].address, *(member.store_address for member in members)]
    return next((address for address in known if not is_loopback(address)), known[0])
