"""An agent's link to its coordinator, and the simplest of them: a call."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from nodelaunch.control.coordinator import Coordinator
from nodelaunch.protocol.commands import Decision, Order
from nodelaunch.protocol.events import Beat, Event, Report, Tick
from nodelaunch.protocol.operating import News

OnOrder = Callable[[Order | News], object]  # news comes only where the coordinator runs


class Link:
    """One that cannot go on ends the job through `Signals.end_job`."""

    name = "the coordinator"
    trouble = ""  # why it does not get through, for now

    @property
    def is_broken(self) -> bool:
        """Whether it will never get through again."""
        return False

    def send(self, report: Report) -> None:
        raise NotImplementedError

    def close(self, exited: Report, succeeded: bool) -> None:
        """Send the last report, and wait for as long as others need this node."""


class DirectLink(Link):
    def __init__(self, coordinator: Coordinator, on_order: OnOrder) -> None:
        self._coordinator, self._on_order = coordinator, on_order
        self._decisions: deque[Decision] = deque()

    def send(self, report: Report) -> None:
        events: list[Event] = [report, Tick()] if isinstance(report.event, Beat) else [report]
        for event in events:
            self._decisions += self._coordinator.handle(event, time.monotonic())
        while self._decisions:  # a queue, as an order may lead straight to another report
            if isinstance(decision := self._decisions.popleft(), Order | News):
                self._on_order(decision)
