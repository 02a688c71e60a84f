"""Reports and orders on a store. What an agent reads and writes does not grow with the job.

An agent writes its latest reports to a slot of its own, and waits on one key, the bulletin. Only
the coordinator reads every slot. Each term has keys of its own.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from nodelaunch.control.codec import Decoder, encode
from nodelaunch.control.commands import Alert, Heartbeat, Order
from nodelaunch.control.events import Beat, Report, State
from nodelaunch.transport import messages
from nodelaunch.transport.messages import Bulletin
from nodelaunch.transport.stores import Store

decode = Decoder(messages).decode


def with_report(reports: Sequence[Report], new: Report) -> tuple[Report, ...]:
    """Without the one that it supersedes."""
    kind = State if isinstance(new.event, State) else type(new.event)
    return (*(report for report in reports if not isinstance(report.event, kind)), new)


class AgentMailbox:
    def __init__(self, term: int, agent: str) -> None:
        self._term, self._agent = term, agent
        self._slot, self._sent = "", 0
        self._bulletin = Bulletin()

    def send(self, store: Store, reports: Sequence[Report]) -> None:
        self._slot = self._slot or store.take_slot(f"{self._term}/from", self._agent)
        store.set(self._slot, encode(reports))
        if any(r.serial > self._sent and not isinstance(r.event, Beat) for r in reports):
            store.set(f"{self._term}/news", os.urandom(8).hex().encode())
        self._sent = reports[-1].serial

    def await_news(self, store: Store, timeout: float) -> None:
        store.await_wakeup(f"{self._term}/wakeup", self._bulletin.version + 1, timeout)

    def receive(self, store: Store) -> Bulletin | None:
        """With this agent's own orders among the rest. None if there is no newer one."""
        data = store.get(f"{self._term}/bulletin")
        bulletin: Bulletin = decode(data) if data else self._bulletin
        if bulletin.version == self._bulletin.version:
            return None
        orders = list(bulletin.orders)
        if bulletin.personal != self._bulletin.personal:
            own = store.get(f"{self._term}/to/{self._agent}")
            # A newer one would make the agent pass over the orders that come before it.
            orders += [order for order in decode(own or b"[]") if order.serial <= bulletin.serial]
        self._bulletin = bulletin
        return bulletin._replace(orders=sorted(orders, key=lambda order: order.serial))


class CoordinatorMailbox:
    def __init__(self, term: int) -> None:
        self._term, self._news = term, b""
        self._seen: set[bytes] = set()
        self._bulletin = Bulletin()

    def receive(self, store: Store, with_beats: bool) -> list[Report]:
        """May repeat reports that it has given before."""
        news = store.get(f"{self._term}/news")
        if news == self._news and not with_beats:
            return []
        slots = store.get_slots(f"{self._term}/from")
        seen, self._seen, self._news = self._seen, set(slots), news
        return [report for slot in slots if slot and slot not in seen for report in decode(slot)]

    def send(self, store: Store, orders: Iterable[Order], end: str = "") -> None:
        version, serial, personal, kept, _ = self._bulletin
        for order in orders:
            serial, kind = order.serial, type(order.command)
            if order.agent:
                store.set(f"{self._term}/to/{order.agent}", encode([order]))
                personal = serial
                continue
            if kind is Heartbeat:  # Orders that still hold were repeated since the last heartbeat.
                since = next((old.serial for old in kept if type(old.command) is kind), 0)
                kept = [old for old in kept if old.serial > since]
            kept = [*(old for old in kept if type(old.command) is not kind or kind is Alert), order]
        bulletin = Bulletin(version + 1, serial, personal, kept, end)
        store.set(f"{self._term}/bulletin", encode(bulletin))
        store.wake(f"{self._term}/wakeup", bulletin.version)
        self._bulletin = bulletin
