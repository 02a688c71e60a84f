"""The job's agents: which live, which are ready, and which of them an attempt gets."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from nodelaunch.config.spec import Spec
from nodelaunch.plan.machine import is_loopback
from nodelaunch.plan.rendezvous import Rendezvous
from nodelaunch.protocol.commands import Dropped, Place
from nodelaunch.protocol.events import Joined

_DROP_MEMORY = 3600.0
_SLOW_CHECK = (
    10.0  # after which a job that may shrink restarts without the nodes that are not ready
)


class Roster:
    """No call that a single report leads to looks at every agent, until an attempt can start."""

    def __init__(
        self, spec: Spec, rendezvous: Rendezvous, dropped: Mapping[str, Dropped], now: float
    ) -> None:
        """`dropped` is a live view of the agents that are a last resort."""
        self._spec, self._rendezvous, self._dropped = spec, rendezvous, dropped
        self.agents: dict[str, Joined] = {}  # oldest first
        self.silence: dict[str, float] = {}  # of those that have not exited
        self.lost: set[str] = set()  # silent for too long, but they may come back
        self.gone: set[str] = set()  # for good
        self.unfit: set[str] = set()
        self.drops: list[tuple[str, float]] = []  # by host
        self.veterans: dict[str, None] = {}  # in the order in which they became members
        self.required_nodes = 0  # while sharded state fits no other number
        self._ready: dict[str, int] = {}  # each with its port; not those that run, or are lost
        self._set_aside: dict[str, int] = {}  # the same for those that are lost
        self._awaited: set[str] = set()
        self._joined_at = self._ready_at = now

    def refusal(self, host: str, now: float) -> str:
        drops = sum(name == host and now - at < _DROP_MEMORY for name, at in self.drops)
        if 0 < self._spec.max_node_drops <= drops:
            why = f"it has dropped out {drops} times within an hour (--max_node_drops)"
            return f"{host} is kept out: {why}"
        return ""

    def note_drops(self, agents: Iterable[str], now: float) -> None:
        self.drops = [drop for drop in self.drops if now - drop[1] < _DROP_MEMORY]
        self.drops += [(self.agents[agent].host, now) for agent in agents]

    def add(self, agent: str, joined: Joined, now: float) -> None:
        if agent not in self.agents:
            self._awaited.add(agent)
            self.silence[agent], self._joined_at = 0.0, now
        self.agents[agent] = joined

    def answer(self, agent: str, port: int | None, now: float) -> None:
        """With a port it is ready, and with None it is unfit."""
        self._withdraw(agent)
        if port is None:
            self.unfit.add(agent)
        elif agent not in self.gone:
            self.unfit.discard(agent)
            self._ready[agent], self._ready_at = port, now

    def lose(self, agent: str) -> None:
        if agent in self._ready:
            self._set_aside[agent] = self._ready[agent]
        self._withdraw(agent)
        self.lost.add(agent)

    def revive(self, agent: str, now: float) -> None:
        self.lost.remove(agent)
        if agent in self._set_aside:
            self.answer(agent, self._set_aside.pop(agent), now)
        elif agent not in self.gone and agent not in self.unfit:
            self._awaited.add(agent)

    def remove(self, agent: str) -> None:
        self._withdraw(agent)
        self.gone.add(agent)

    def reopen(self) -> None:
        """For the next attempt. A node that is known to be unfit holds up nobody."""
        self._ready, self._set_aside = {}, {}
        self._awaited = set(self.fit())

    def fit(self) -> list[str]:
        absent = self.lost | self.gone | self.unfit
        return [agent for agent in self.agents if agent not in absent]

    def is_live(self, agent: str) -> bool:
        """Whether it still takes orders, if only to leave."""
        return agent in self.silence and agent not in self.lost

    def can_use(self, agents: Iterable[str]) -> bool:
        """Whether all of them could be members, be they dropped or not. A sick one cannot."""
        sick = {agent for agent, node in self._dropped.items() if node.is_sick}
        return (self.lost | self.gone | self.unfit | sick).isdisjoint(agents)

    def are_ready(self, agents: Iterable[str]) -> bool:
        return all(agent in self._ready for agent in agents)

    def nodes_for(self, ranks: int) -> int:
        """The number of nodes that would have so many ranks; 0 if the job cannot have that."""
        rendezvous, each = self._rendezvous, {self.agents[agent].ranks for agent in self.fit()}
        if len(each) != 1 or not rendezvous.assigns_ranks:
            return 0
        nodes, rest = divmod(ranks, max(*each, 1))
        can_come = not rendezvous.agents or nodes <= rendezvous.agents - len(self.gone)
        return nodes if not rest and can_come and self._allowed(nodes) == nodes else 0

    def speaker(self) -> str:
        """The one that has seen most of the job."""
        absent = self.lost | self.gone
        return next((agent for agent in (*self.veterans, *self.agents) if agent not in absent), "")

    def lost_node_ranks(self) -> tuple[int, ...]:
        node_ranks = (self.agents[agent].node_rank for agent in self.lost)
        return tuple(sorted(rank for rank in node_ranks if rank is not None)[:8])

    def usable(self, count: int) -> int:
        """The size that the job would have with so many nodes; 0 if they are too few."""
        if self.required_nodes:
            return self.required_nodes if count >= self.required_nodes else 0
        return self._allowed(count)

    def _allowed(self, count: int) -> int:
        unit = self._spec.node_unit if self._rendezvous.assigns_ranks else 1
        count = min(count, self._rendezvous.max_nodes) // unit * unit
        return count if count >= self._rendezvous.min_nodes else 0

    def may_do_without_one(self) -> bool:
        """A spare that is unfit just now counts, as it may step in a moment after a loss."""
        return bool(self.usable(len(self.agents) - len(self.lost | self.gone) - 1))

    def size_without(self, *agents: str) -> int:
        """That the job can have without the dropped agents, and without these."""
        return self.usable(sum(a not in agents and a not in self._dropped for a in self.fit()))

    def state_of(self, agent: str, members: Collection[str]) -> str:
        if agent in self.lost or agent in self.gone:
            return "lost" if agent in self.lost else "left"
        if agent in self.unfit:
            return "unfit"
        return "member" if agent in members else "dropped" if agent in self._dropped else "spare"

    def owners(self, members: Sequence[str]) -> dict[int, str]:
        """Each rank's agent."""
        owners: dict[int, str] = {}
        for agent in members:
            joined = self.agents[agent]
            first = len(owners) if self._rendezvous.assigns_ranks else joined.first_rank
            owners |= dict.fromkeys(range(first, first + joined.ranks), agent)
        return owners

    def is_hopeless(self) -> bool:
        """Whether too few are left, and no more can come or were asked for."""
        agents = self._rendezvous.agents
        if agents and not self.usable(agents - len(self.gone)):
            return True
        is_waiting = self._spec.recovers or not (self.lost or self.gone)
        return not is_waiting and not self.usable(len(self.agents) - len(self.lost | self.gone))

    def choose(self, previous: Sequence[str], now: float) -> list[str]:
        """The members of the next attempt, by node rank; none if it is not time yet."""
        shunned, last_call = self._shunned(), self._rendezvous.last_call
        count = self.usable(len(self._ready) - len(shunned & self._ready.keys()))
        if not count:
            return []
        is_last_call = now - self._ready_at < last_call
        may_come = len(self.agents) != self._rendezvous.agents and now - self._joined_at < last_call
        if count < self.usable(self._rendezvous.max_nodes):
            is_awaited = len(self._awaited) > len(shunned & self._awaited)
            is_late = previous and now - self._ready_at >= max(last_call, _SLOW_CHECK)
            if (is_awaited and not is_late) or may_come:
                return []
        elif previous:  # a member is worth a short wait, as its standbys know their ranks
            if is_last_call and any(a in self._awaited and a not in shunned for a in previous):
                return []
        elif self._rendezvous.agents and (may_come or (is_last_call and self._awaited)):
            return []  # the spares should be the last nodes, and not the slowest
        earlier = {agent: place for place, agent in enumerate(previous)}
        ready = [agent for agent in self.agents if agent in self._ready and agent not in shunned]
        ready.sort(key=lambda a: (a in self._dropped, a not in earlier, self._wish(a)))
        if count == len(previous):  # the survivors keep their ranks, for their standbys and shards
            chosen, new = set(ready[:count]), (agent for agent in ready if agent not in earlier)
            return [agent if agent in chosen else next(new) for agent in previous]
        return self._in_order(sorted(ready[:count], key=lambda a: earlier.get(a, len(earlier))))

    def place(self, members: Sequence[str]) -> dict[str, Place]:
        joined = [self.agents[agent] for agent in members]
        # A master that reaches the endpoint over loopback is where the others reach the endpoint.
        known = [joined[0].address, *(member.endpoint_address for member in joined)]
        address = next((address for address in known if not is_loopback(address)), known[0])
        size, port = sum(member.ranks for member in joined), self._ready[members[0]]
        places, first_rank = {}, 0
        self.veterans.update(dict.fromkeys(members))
        for node_rank, agent in enumerate(members):
            places[agent] = Place(node_rank, len(members), first_rank, size, address, port)
            first_rank += self.agents[agent].ranks
            self._withdraw(agent)
        return places

    def growth(self, size: int, now: float) -> tuple[int, list[str]]:
        """The size that the job could grow to now, with the hosts of its spares."""
        spares = [agent for agent in self._ready if agent not in self._dropped]
        count = self.usable(size + len(spares))
        is_full = count == self.usable(self._rendezvous.max_nodes)
        if count > size and (is_full or now - self._ready_at >= self._rendezvous.last_call):
            return count, [self.agents[agent].host for agent in spares]
        return size, []

    def _shunned(self) -> set[str]:
        """The dropped agents, unless too few would be left."""
        shunned = {a for a in self._dropped if a in self._ready or a in self._awaited}
        is_enough = self.usable(len(self._ready) + len(self._awaited) - len(shunned))
        return shunned if is_enough else set()

    def _withdraw(self, agent: str) -> None:
        self._ready.pop(agent, None)
        self._awaited.discard(agent)

    def _wish(self, agent: str) -> float:
        node_rank = self.agents[agent].node_rank
        return math.inf if node_rank is None else node_rank

    def _in_order(self, chosen: list[str]) -> list[str]:
        """Those with a given node rank go as near to it as they can. The rest keep their order."""
        order = [agent for agent in chosen if self.agents[agent].node_rank is None]
        place = -1
        for agent in sorted(set(chosen) - set(order), key=lambda a: (self._wish(a), a)):
            place = max(self.agents[agent].node_rank or 0, place + 1)
            order.insert(place, agent)
        return order
