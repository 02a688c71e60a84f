"""The process that carries an agent's messages to and from the store, and may host the coordinator.

It is apart from the supervisor because it imports torch. A call to a store can block and cannot
be cancelled, so each duty has a thread and a connection of its own.
"""

from __future__ import annotations

import contextlib
import gc
import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from nodelaunch.control.codec import VERSION, Decoder, encode
from nodelaunch.control.commands import Finish, Notice, Order, Start
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.events import Event, Exited, Joined, Report, Tick
from nodelaunch.control.news import News
from nodelaunch.control.phases import Decision, Summary, may_act_on
from nodelaunch.control.restarts import NO_REQUEUES, Requeues
from nodelaunch.control.silence import Silence
from nodelaunch.errors import LAUNCH_FAILED, USAGE, LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import is_loopback
from nodelaunch.spec.rendezvous import Rendezvous
from nodelaunch.system.channel import Inbox
from nodelaunch.system.network import gloo_warning
from nodelaunch.system.spawn import raise_file_limit
from nodelaunch.transport import messages
from nodelaunch.transport.mailboxes import AgentMailbox, CoordinatorMailbox, decode, with_report
from nodelaunch.transport.messages import ClientSetup, Problem, Released, Term, Trouble
from nodelaunch.transport.stores import Backend, Store

FINISHED, RESIGNED = "finished", "resigned"


class StoreClient:
    def __init__(
        self, setup: ClientSetup, joined: Joined, tell: Callable[[object], object]
    ) -> None:
        self._agent, self._run_id, argv, self._rendezvous, self._store, self._requeues = setup
        self._spec, self._joined, self._tell = Spec.from_argv(argv), joined, tell
        self._backend = Backend(setup, self._spec.local_addr, joined.node_rank)
        self._reports: tuple[Report, ...] = ()  # The agent's latest reports.
        self._changed = threading.Condition()
        self._term, self._end = Term(0), ""  # The present term, and how it has ended, if it has.
        self._heard_at = 0.0
        self._is_finished = self._has_started = self._has_exited = False
        self._keep_doing(self._elect)

    def post(self, report: Report) -> None:
        with self._changed:
            self._reports = with_report(self._reports, report)
            self._has_exited |= isinstance(report.event, Exited)
            self._changed.notify_all()

    def _elect(self) -> None:
        """Follow the latest coordinator, and become the next one if its lease stands still."""
        elections, beat = self._backend.for_elections(), self._rendezvous.beat
        if elections.claim("version", b"%d" % VERSION) != b"%d" % VERSION:
            problem = "other nodes run another version of nodelaunch"
            raise LaunchError(f"{problem}; install the same version everywhere", LAUNCH_FAILED)
        if not self._term.number and elections.get(FINISHED):
            problem = f"the job {self._run_id} has already ended; give a new one a new --rdzv_id"
            raise LaunchError(problem, LAUNCH_FAILED)
        lease, silence = b"", Silence(beat, time.monotonic())
        while not self._has_exited or self._term.agent == self._agent:
            number, is_ours = self._term.number, self._term.agent == self._agent
            if not (is_ours or self._end or time.monotonic() > self._heard_at + 1.5 * beat):
                silence.reset(time.monotonic())
            elif successor := _latest_term(elections, number):
                self._follow(successor, elections)
                silence.reset(time.monotonic())
            elif is_ours:
                elections.set(f"lease/{number}", os.urandom(8).hex().encode())
            elif (now := elections.get(f"lease/{number}")) != lease:
                lease = now
                silence.reset(time.monotonic())
            elif silence.seconds >= self._patience() or elections.get(f"{RESIGNED}/{number}"):
                candidate = self._backend.candidacy(number + 1, self._agent)
                elections.claim(f"term/{number + 1}", encode(candidate))
                continue
            time.sleep(beat / 2 if number else 0.05)
            silence.count(time.monotonic())

    def _patience(self) -> float:
        beat, store = self._rendezvous.beat, self._store
        if self._term.number:  # The election must be over before the agents' leases run out.
            return max(self._rendezvous.lost_after - 3 * beat, 1.5 * beat)
        # A coordinator on the store's own node is one node less to depend on.
        return 0 if store.is_host or self._backend.may_serve or not store.is_on_a_node else 2

    def _follow(self, term: Term, elections: Store) -> None:
        is_ours, mailbox = term.agent == self._agent, AgentMailbox(term.number, self._agent)
        serves = self._store.ends_with_its_node and self._backend.may_serve
        leader = (
            ElectedCoordinator(
                self._spec, self._rendezvous, term, elections, serves, self._requeues
            )
            if is_ours
            else None
        )
        with self._changed:
            self._term, self._end = term, ""
            self._changed.notify_all()
        self._keep_doing(partial(self._send, term, mailbox), term)
        self._keep_doing(partial(self._receive, term, mailbox), term)
        if leader:
            self._keep_doing(partial(self._lead, term, leader), term)

    def _lead(self, term: Term, leader: ElectedCoordinator) -> None:
        store = self._backend.for_term(term)
        elections = self._backend.for_elections() if term.host else store
        while self._term is term and not leader.end:
            leader.step(store, elections, self._tell)

    def _send(self, term: Term, mailbox: AgentMailbox) -> None:
        backend = self._backend
        store, joined = backend.for_term(term), self._joined
        if self._rendezvous.assigns_ranks:
            own = backend.own_address()
            joined = joined._replace(address=own, endpoint_address=backend.endpoint_address or own)
        while self._term is term:
            reports = self._reports
            mailbox.send(store, [Report(self._agent, 1, joined), *reports])
            # Under srun, the first agent to exit with an error would have the others killed.
            is_needed = self._is_finished and (backend.may_serve or self._store.folder)
            is_last = any(isinstance(report.event, Exited) for report in reports)
            if is_last and (self._end or not (is_needed or term.agent == self._agent)):
                self._tell(Released())
            with self._changed:
                while self._reports is reports and self._term is term:
                    self._changed.wait()

    def _receive(self, term: Term, mailbox: AgentMailbox) -> None:
        store = self._backend.for_term(term)
        while self._term is term and not self._end:
            if (bulletin := mailbox.receive(store)) and self._term is term:
                self._heard_at, self._end = time.monotonic(), bulletin.end
                for order in () if bulletin.end == RESIGNED else bulletin.orders:
                    self._pass_on(order)
            if not self._end:
                mailbox.await_news(store, 3 * self._rendezvous.beat + 1)
        if self._end and self._has_exited:
            self._tell(Released())

    def _pass_on(self, order: Order) -> None:
        self._is_finished |= isinstance(order.command, Finish)
        self._tell(order)
        place = order.command.place if isinstance(order.command, Start) else None
        if place and place.nodes > 1 and not self._has_started:
            self._has_started = True
            # In a thread, as DNS may be slow.
            self._keep_doing(partial(self._check_gloo, place.master_addr))

    def _check_gloo(self, master: str) -> None:
        own = self._backend.own_address()
        if warning := gloo_warning(master if is_loopback(own) else own):
            self._tell(Notice("warning", warning))

    def _keep_doing(self, duty: Callable[[], None], term: Term | None = None) -> None:
        """In a thread, and again after each error for as long as `term` lasts."""

        def run() -> None:
            while term in (None, self._term):
                try:
                    duty()
                    return
                except Exception as error:  # Each backend raises errors of its own kinds.
                    self._tell(news := self._explain(error))
                    if isinstance(news, Problem):
                        return
                    time.sleep(0.2)

        threading.Thread(target=run, daemon=True).start()

    def _explain(self, error: Exception) -> Problem | Trouble | Released:
        """A `Problem` is a link that is lost for good, and `Trouble` one that may come back."""
        if isinstance(error, LaunchError):
            return Problem(str(error), error.status)
        if isinstance(error, ImportError):
            return Problem(f"{error}; etcd needs: pip install python-etcd", USAGE)
        # A wrong setting, so a retry cannot help.
        if isinstance(error, TypeError | AttributeError | LookupError):
            return Problem(f"the rendezvous has failed: {error!r}", LAUNCH_FAILED)
        if isinstance(error, ConnectionRefusedError) and self._has_exited:
            return Released()
        if (
            isinstance(error, ConnectionRefusedError)
            and self._heard_at
            and self._store.ends_with_its_node
        ):
            return Problem(f"{self._store.name} has gone with its host's agent", LAUNCH_FAILED)
        return Trouble(str(error).partition("\n")[0][:200] or repr(error))


def _latest_term(elections: Store, known: int) -> Term | None:
    latest = None
    while found := elections.get(f"term/{known + 1}"):
        latest, known = decode(found), known + 1
    return latest


def main() -> None:
    raise_file_limit()  # a store has a few connections for each node
    line = os.dup(1)
    os.dup2(2, 1)  # what torch prints is not a message
    inbox, outbox = Inbox(0, Decoder(messages)), queue.SimpleQueue[object]()

    def write() -> None:  # In a thread, so that a frozen supervisor cannot hold up the coordinator.
        with open(line, "wb") as out:
            while True:
                out.write(encode(outbox.get()) + b"\n")
                out.flush()

    threading.Thread(target=write, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        setup: ClientSetup = inbox.receive()
        # Imported before any thread starts, as torch cannot be imported by two at once.
        if setup.store.backend:
            gc.disable()  # which saves a fifth of the import
            import torch.distributed.elastic.rendezvous  # noqa: F401

            gc.freeze()
            gc.enable()
        with contextlib.suppress(OSError):
            os.nice(-10)  # Where that is allowed, so that busy ranks cannot starve the heartbeat.
        client = StoreClient(setup, inbox.receive().event, outbox.put)
        while True:
            client.post(inbox.receive())
    os._exit(0)


class ElectedCoordinator:
    """Runs the coordinator of one term against a store."""

    def __init__(
        self,
        spec: Spec,
        rendezvous: Rendezvous,
        term: Term,
        elections: Store,
        serves_store: bool = False,
        requeues: Requeues = NO_REQUEUES,
    ) -> None:
        self.end = ""  # as in the bulletin
        self._term, self._beat, self._tick_due = term, rendezvous.beat, 0.0
        self._mailbox = CoordinatorMailbox(term.number)
        self._serves_store = serves_store
        self._exit: Exited | None = None  # Set once this node's agent has exited.
        earlier = (elections.get(f"summary/{n}") for n in reversed(range(1, term.number)))
        self._saved: Summary = decode(next(filter(None, earlier), encode(Summary())))
        last: Term = decode(elections.get(f"term/{term.number - 1}") or encode(Term(0)))
        self._coordinator = Coordinator(
            spec,
            rendezvous,
            time.monotonic(),
            time.time(),
            term.number,
            self._saved,
            last.agent,
            requeues,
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
            self._unsent += self._coordinator.resign(
                self._exit.cause if self._serves_store else None
            )
        successor = partial(elections.get, f"term/{self._term.number + 1}")
        if not may_act_on(self._unsent, partial(self._save, elections), successor):
            self.end = RESIGNED
            return
        for decision in self._unsent:  # Before the orders, which may make this node's agent exit.
            if isinstance(decision, Notice | News):
                tell(decision)
        self._unsent = [each for each in self._unsent if isinstance(each, Order | Summary)]
        end = self._end()
        if end == "over" and self._saved.repeated == self._coordinator.finish:
            elections.set(FINISHED, b"1")
        elif end:
            elections.set(f"{RESIGNED}/{self._term.number}", b"1")
            end = RESIGNED
        if self._unsent or end:
            self._mailbox.send(store, (d for d in self._unsent if isinstance(d, Order)), end)
        else:  # In a large job, pause between reads so that the store has time for the agents.
            time.sleep(max(store.poll, min(2 * (time.monotonic() - began), self._beat / 2)))
        self._unsent, self.end = [], end

    def _save(self, elections: Store, summary: Summary) -> None:
        self._saved = summary
        elections.set(f"summary/{self._term.number}", encode(summary))

    def _handle(self, event: Event) -> None:
        self._unsent += self._coordinator.handle(event, time.monotonic())

    def _end(self) -> str:
        if self._coordinator.finish:
            return "over" if self._coordinator.is_over else ""
        return RESIGNED if self._exit else ""
