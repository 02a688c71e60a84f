"""The job's agents: which live, which are ready, and which of them an attempt gets."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from nodelaunch.control.commands import Dropped, Place
from nodelaunch.control.events import Joined
from nodelaunch.control.phases import Summary
from nodelaunch.control.silence import Silence
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import is_loopback
from nodelaunch.spec.rendezvous import Rendezvous

_DROP_MEMORY = 3600.0  # Seconds for which a drop counts towards --max_node_drops.
# A job that may shrink waits so long for a slow health check, and then restarts without the node.
_SLOW_CHECK = 10.0


class Membership:
    """A job may have thousands of agents. So a call that one report leads to must not look at all
    of them, until an attempt can start.
    """

    def __init__(
        self, spec: Spec, rendezvous: Rendezvous, dropped: Mapping[str, Dropped], summary: Summary
    ) -> None:
        """`dropped` is `BadNodes.dropped` itself, and changes with it."""
        self._spec, self._rendezvous, self._dropped = spec, rendezvous, dropped
        self.agents: dict[str, Joined] = {}  # All that have ever joined, oldest first.
        self.silence: dict[str, Silence] = {}  # Of each agent that has not exited.
        self.lost: set[str] = set()  # Silent for too long, but they may come back.
        self.gone: set[str] = set()  # They have left or were refused, and will not come back.
        self.unfit: set[str] = set()  # Their health check fails.
        self.drops = list(summary.drops)  # The hosts that have dropped out, each with the time.
        self.required_nodes = 0  # The only size at which the sharded state can be loaded, if any.
        self._past_members = dict.fromkeys(summary.members)  # In the order of their first attempts.
        self._ready: dict[str, int] = {}  # The agents that wait for a Start, each with its port.
        self._ready_but_lost: dict[str, int] = {}
        self._awaited: set[str] = set()  # They have yet to say whether they are ready.
        self._joined_at = self._ready_at = summary.clock  # When the latest agent did each.
        for agent, host, node_rank in summary.agents:
            self.add(agent, Joined(host, node_rank), summary.clock)
        for agent in summary.gone:
            self.remove(agent)

    def host(self, agent: str) -> str:
        return self.agents[agent].host

    def refusal(self, host: str, now: float) -> str:
        """Why an agent on this host may not join; empty if it may."""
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
            self.silence[agent], self._joined_at = Silence(self._rendezvous.beat, now), now
        self.agents[agent] = joined

    def on_ready(self, agent: str, port: int, now: float) -> None:
        self._withdraw(agent)
        if agent not in self.gone:
            self.unfit.discard(agent)
            self._ready[agent], self._ready_at = port, now

    def on_unfit(self, agent: str) -> None:
        self._withdraw(agent)
        self.unfit.add(agent)

    def lose(self, agent: str) -> None:
        if agent in self._ready:
            self._ready_but_lost[agent] = self._ready[agent]
        self._withdraw(agent)
        self.lost.add(agent)

    def revive(self, agent: str, now: float) -> None:
        self.lost.remove(agent)
        if agent in self._ready_but_lost:
            self.on_ready(agent, self._ready_but_lost.pop(agent), now)
        elif agent not in self.gone and agent not in self.unfit:
            self._awaited.add(agent)

    def remove(self, agent: str) -> None:
        self._withdraw(agent)
        self.gone.add(agent)

    def await_all(self) -> None:
        """Each agent must report afresh for the next attempt. An unfit one is not waited for."""
        self._ready, self._ready_but_lost = {}, {}
        self._awaited = set(self.fit())

    def present(self) -> list[str]:
        return [agent for agent in self.agents if agent not in self.gone]

    def fit(self) -> list[str]:
        """The agents that could run ranks."""
        absent = self.lost | self.gone | self.unfit
        return [agent for agent in self.agents if agent not in absent]

    def is_live(self, agent: str) -> bool:
        """Whether orders still reach the agent. That includes one that is leaving."""
        return agent in self.silence and agent not in self.lost

    def can_use(self, agents: Iterable[str]) -> bool:
        """Whether all of them could be members. A dropped node could, unless it is sick."""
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
        """The agent that tells the user where all share a log: the longest-serving member."""
        absent = self.lost | self.gone
        return next(
            (agent for agent in (*self._past_members, *self.agents) if agent not in absent), ""
        )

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
        """Whether the job could go on after the loss of any one node. A spare that is unfit just
        now counts, as it may pass its check and start the lost ranks a moment later.
        """
        return bool(self.usable(len(self.agents) - len(self.lost | self.gone) - 1))

    def may_outlive_a_node(self) -> bool:
        """As `may_do_without_one`, or else with a node that has yet to join."""
        rendezvous = self._rendezvous
        may_gain_one = rendezvous.agents is None and rendezvous.assigns_ranks
        return self.may_do_without_one() or (may_gain_one and self._spec.recovers)

    def size_without(self, *agents: str) -> int:
        """The job's size without the dropped agents and without these; 0 if too few are left."""
        return self.usable(sum(a not in agents and a not in self._dropped for a in self.fit()))

    def state_of(self, agent: str, members: Collection[str]) -> str:
        if agent in self.lost or agent in self.gone:
            return "lost" if agent in self.lost else "left"
        if agent in self.unfit:
            return "unfit"
        return "member" if agent in members else "dropped" if agent in self._dropped else "spare"

    def owners(self, members: Sequence[str]) -> dict[int, str]:
        """For each rank, the agent that runs it."""
        owners: dict[int, str] = {}
        for agent in members:
            joined = self.agents[agent]
            first = len(owners) if self._rendezvous.assigns_ranks else joined.first_rank
            owners |= dict.fromkeys(range(first, first + joined.ranks), agent)
        return owners

    def is_too_small(self) -> bool:
        """Whether too few agents are left, and the job cannot or should not wait for new ones."""
        agents = self._rendezvous.agents
        if agents and not self.usable(agents - len(self.gone)):
            return True
        is_waiting = self._spec.recovers or not (self.lost or self.gone)
        return not is_waiting and not self.usable(len(self.agents) - len(self.lost | self.gone))

    def choose(self, previous: Sequence[str], now: float) -> list[str]:
        """The members of the next attempt, in the order of their node ranks. Empty if too few are
        ready, or if it is worth waiting for others. `previous` are those of the last attempt.
        """
        left_out = self._left_out()
        count = self.usable(len(self._ready) - len(left_out & self._ready.keys()))
        if not count or self._is_worth_waiting(count, previous, left_out, now):
            return []
        earlier = {agent: place for place, agent in enumerate(previous)}
        ready = [agent for agent in self.agents if agent in self._ready and agent not in left_out]
        ready.sort(key=lambda a: (a in self._dropped, a not in earlier, self._given_node_rank(a)))
        if count == len(previous):
            # Each survivor keeps its node rank, which its standbys and its shards depend on.
            chosen, new = set(ready[:count]), (agent for agent in ready if agent not in earlier)
            return [agent if agent in chosen else next(new) for agent in previous]
        return self._in_order(sorted(ready[:count], key=lambda a: earlier.get(a, len(earlier))))

    def _is_worth_waiting(
        self, count: int, previous: Sequence[str], left_out: set[str], now: float
    ) -> bool:
        """An attempt could start now with `count` nodes."""
        rendezvous, last_call = self._rendezvous, self._rendezvous.last_call
        has_just_got_ready = now - self._ready_at < last_call
        more_may_join = len(self.agents) != rendezvous.agents and now - self._joined_at < last_call
        if count < self.usable(rendezvous.max_nodes):  # More nodes would make the job larger.
            is_awaited = len(self._awaited) > len(left_out & self._awaited)
            is_late = previous and now - self._ready_at >= max(last_call, _SLOW_CHECK)
            return (is_awaited and not is_late) or more_may_join
        if previous:  # A past member starts sooner than a spare, as its standbys know their ranks.
            awaited = (agent in self._awaited and agent not in left_out for agent in previous)
            return has_just_got_ready and any(awaited)
        # At the first start, the spares should be the last nodes of the list, not the slowest.
        is_any_missing = more_may_join or (has_just_got_ready and self._awaited)
        return bool(rendezvous.agents and is_any_missing)

    def place(self, members: Sequence[str]) -> dict[str, Place]:
        joined = [self.agents[agent] for agent in members]
        # If the first node knows itself only by a loopback address, it is the endpoint's host. The
        # address by which the others reach the endpoint is then its address.
        known = [joined[0].address, *(member.endpoint_address for member in joined)]
        address = next((address for address in known if not is_loopback(address)), known[0])
        size, port = sum(member.ranks for member in joined), self._ready[members[0]]
        places, first_rank = {}, 0
        self._past_members.update(dict.fromkeys(members))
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

    def _left_out(self) -> set[str]:
        """The dropped agents; or none, if the job would be too small without them."""
        left_out = {a for a in self._dropped if a in self._ready or a in self._awaited}
        is_enough = self.usable(len(self._ready) + len(self._awaited) - len(left_out))
        return left_out if is_enough else set()

    def _withdraw(self, agent: str) -> None:
        self._ready.pop(agent, None)
        self._awaited.discard(agent)

    def _given_node_rank(self, agent: str) -> float:
        node_rank = self.agents[agent].node_rank
        return math.inf if node_rank is None else node_rank

    def _in_order(self, chosen: list[str]) -> list[str]:
        """An agent with a given node rank goes as near to it as it can. The rest stay in order."""
        order = [agent for agent in chosen if self.agents[agent].node_rank is None]
        place = -1
        for agent in sorted(set(chosen) - set(order), key=lambda a: (self._given_node_rank(a), a)):
            place = max(self.agents[agent].node_rank or 0, place + 1)
            order.insert(place, agent)
        return order
