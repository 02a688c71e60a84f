"""Runs the coordinator of one term against a store."""

from __future__ import annotations

import time
from collections.abc import Callable

from nodelaunch.config.spec import Spec
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.plan.rendezvous import Rendezvous
from nodelaunch.protocol.codec import encode
from nodelaunch.protocol.commands import Decision, Notice, Order, Summary
from nodelaunch.protocol.events import Event, Exited, Report, Tick
from nodelaunch.protocol.operating import News
from nodelaunch.transport.mailboxes import CoordinatorMailbox, decode
from nodelaunch.transport.messages import Term
from nodelaunch.transport.stores import Store

FINISHED, RESIGNED = "finished", "resigned"


class Leader:
    """Two never act at once. A successor claims its term, and then reads the last summary. We
    write a summary, and then look for a successor, before we send what follows from it. So either
    it knows of our decision, or nobody ever will.
    """

    def __init__(
        self,
        spec: Spec,
        rendezvous: Rendezvous,
        term: Term,
        elections: Store,
        serves_store: bool = False,
    ) -> None:
        self.end = ""  # as in the bulletin
        self._term, self._beat, self._tick_due = term, rendezvous.beat, 0.0
        self._mailbox = CoordinatorMailbox(term.number)
        self._serves_store = serves_store
        self._exit: Exited | None = None  # of our own agent
        earlier = (elections.get(f"summary/{n}") for n in reversed(range(1, term.number)))
        self._saved: Summary = decode(next(filter(None, earlier), encode(Summary())))
        last: Term = decode(elections.get(f"term/{term.number - 1}") or encode(Term(0)))
        self._coordinator = Coordinator(
            spec, rendezvous, time.monotonic(), time.time(), term.number, self._saved, last.agent
        )
        self._unsent: list[Decision] = []
        if elections.get(f"{RESIGNED}/{last.number}"):
            self._handle(Report(last.agent, 1, Exited()))

    def step(self, store: Store, elections: Store, tell: Callable[[object], object]) -> None:
        """It can be called again after an error, and loses nothing. `tell` reaches our agent."""
        is_due = (began := time.monotonic()) >= self._tick_due
        for report in self._mailbox.receive(store, with_beats=is_due):
            if report.agent == self._term.agent and isinstance(report.event, Exited):
                self._exit = report.event
            self._handle(report)
        if is_due:
            self._tick_due = time.monotonic() + self._beat
            self._handle(Tick())
        if self._exit:
            self._unsent += self._coordinator.abandon(
                self._exit.cause if self._serves_store else None
            )
        if summaries := [decision for decision in self._unsent if isinstance(decision, Summary)]:
            self._saved = summaries[-1]
            elections.set(f"summary/{self._term.number}", encode(self._saved))
            if elections.get(f"term/{self._term.number + 1}"):
                self.end = RESIGNED
                return
        for decision in self._unsent:  # first, as the orders may make our agent exit
            if isinstance(decision, Notice | News):
                tell(decision)
        self._unsent = [each for each in self._unsent if isinstance(each, Order | Summary)]
        end = self._end()
        if end == "over" and self._saved.standing == self._coordinator.finish:
            elections.set(FINISHED, b"1")
        elif end:
            elections.set(f"{RESIGNED}/{self._term.number}", b"1")
            end = RESIGNED
        if self._unsent or end:
            self._mailbox.send(store, (d for d in self._unsent if isinstance(d, Order)), end)
        else:  # reading every slot of a large job must leave the store time for the agents
            time.sleep(max(store.poll, min(2 * (time.monotonic() - began), self._beat / 2)))
        self._unsent, self.end = [], end

    def _handle(self, event: Event) -> None:
        self._unsent += self._coordinator.handle(event, time.monotonic())

    def _end(self) -> str:
        if self._coordinator.finish:
            return "over" * self._coordinator.is_over
        return RESIGNED * bool(self._exit)
