"""An agent's link to its coordinator, and the simplest of them: a call."""

from __future__ import annotations

import time
from collections import deque
from typing import Protocol

from nodelaunch.control.commands import Order
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.events import Beat, Event, Report, Tick
from nodelaunch.control.news import News
from nodelaunch.control.phases import Decision


class Listener(Protocol):
    """The agent, as its link sees it."""

    def on_order(self, order: Order) -> None: ...

    def on_news(self, news: News) -> None:
        """Only on the node where the coordinator runs."""

    def on_link_lost(self, why: str, status: int) -> None:
        """The link will never get through again. `status` is an exit status that fits `why`."""


class Link:
    name = "the coordinator"  # For messages about waiting for it.
    trouble = ""  # Why the link does not get through, for now.
    needs_beats = True  # Whether the other end must be shown that the agent lives.

    def open(self, listener: Listener) -> None:
        self._listener = listener

    def send(self, report: Report) -> None:
        raise NotImplementedError

    def close(self, exited: Report, succeeded: bool) -> None:
        """Send the last report, and wait for as long as others need this node."""


class DirectLink(Link):
    needs_beats = False

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._decisions: deque[Decision] = deque()

    def send(self, report: Report) -> None:
        events: list[Event] = [report, Tick()] if isinstance(report.event, Beat) else [report]
        for event in events:
            self._decisions += self._coordinator.handle(event, time.monotonic())
        while self._decisions:  # A queue, as an order may lead straight to another report.
            decision = self._decisions.popleft()
            if isinstance(decision, Order):
                self._listener.on_order(decision)
            elif isinstance(decision, News):
                self._listener.on_news(decision)
