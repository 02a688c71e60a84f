"""A round of the rendezvous as the job grows, against a real TCPStore on this machine.

Real agents are timed from a rank's kill until every rank, a shell, has started again; each needs
about 200 MiB. Light agents are the real mailboxes and state with no ranks, in two processes with
a connection each, under the real coordinator. Torch's own handlers are threads of one process.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import statistics
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
from measure import Rows, forget, launchers, started, until
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous

from nodelaunch.control import events as on
from nodelaunch.control.lifecycle import AgentPhase, GetReady, Lifecycle, RunRanks
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import Rendezvous, under_driver
from nodelaunch.system.signals import cause_now
from nodelaunch.transport.link import Link
from nodelaunch.transport.mailboxes import AgentMailbox, with_report
from nodelaunch.transport.messages import Term
from nodelaunch.transport.storeclient import ElectedCoordinator
from nodelaunch.transport.stores import TorchStore, serve_tcp_store

SPEC = Spec().replace(max_restarts=100, restart_backoff=0)
TORCH_PATIENCE = 40
RANK = "echo $$ >.$RANK; mv .$RANK up-$TORCHELASTIC_RESTART_COUNT-$RANK; exec sleep 600"


def round_times(agents: int, runs: int) -> list[float]:
    def await_round(number: int) -> None:
        until(lambda: len(list(Path().glob(f"up-{number}-*"))) == agents)

    forget("up-*")
    command = [*launchers(1)["nodelaunch"], f"--nnodes={agents}", f"--master_port={28000 + agents}"]
    command += ["--max_restarts=100", "--restart_backoff=0", "--no_python", "sh", "-c", RANK]
    times = []
    with contextlib.ExitStack() as running:
        for _ in range(agents):
            running.enter_context(started(command))
        await_round(0)
        for number in range(runs):
            time.sleep(1)
            began = time.monotonic()
            psutil.Process(int(Path(f"up-{number}-1").read_text())).kill()
            await_round(number + 1)
            times.append(time.monotonic() - began)
    return times


class LightAgent:
    """A real lifecycle, with no ranks."""

    holds_state = is_writing = False

    def __init__(self, number: int, terms: Rendezvous, store: TorchStore) -> None:
        self.store, self.mailbox = store, AgentMailbox(1, name := f"{number:08x}")
        self.lifecycle = Lifecycle(name, SPEC, terms, Link(), self.send, (0, 0))
        self.reports: Sequence[on.Report] = ()
        self.started, self.first_rank = -1, -1
        self.lifecycle.report(on.Joined(f"node{number}", None, 8, terms.limits(SPEC), "10.0.0.1"))
        self.act()

    def send(self, report: on.Report) -> None:
        self.reports = with_report(self.reports, report)
        self.mailbox.send(self.store, self.reports)

    def step(self) -> None:
        self.mailbox.await_news(self.store, 600)
        bulletin = self.mailbox.receive(self.store)
        for order in bulletin.orders if bulletin else ():
            self.lifecycle.on_order(order, 0)
        self.act()

    def act(self) -> None:
        lifecycle = self.lifecycle
        if lifecycle.phase is AgentPhase.RUNNING and (cause := lifecycle.interruption("")):
            lifecycle.report(on.Stopping(self.started))
            lifecycle.on_stopped(on.Stopped(self.started), cause)
        match lifecycle.next_step(0, self):
            case RunRanks(attempt, start) if start.place:
                self.started, self.first_rank = attempt, start.place.first_rank
                lifecycle.report(on.Started(attempt))
            case GetReady():
                lifecycle.on_checked(on.Ready(0, 20_000), 0)


def light_terms(nodes: int) -> Rendezvous:
    # The beats are the usual ones. Nobody is lost, however long its process takes to get to it.
    return under_driver(SPEC, nodes, 3600)._replace(lost_after=3600)


def run_light_agents(share: int, nodes: int, port: int, runs: int, barrier: Any, out: Any) -> None:
    store, terms = TorchStore(TCPStore("localhost", port), "bench"), light_terms(nodes)
    barrier.wait()
    agents = [LightAgent(number, terms, store) for number in range(share, nodes, 2)]
    for number in range(runs + 1):
        while behind := [agent for agent in agents if agent.started < number]:
            for agent in behind:
                agent.step()
        out.put([agent.first_rank for agent in agents])
        barrier.wait()
        if share == 0:
            agents[0].lifecycle.report(on.Stopping(number, cause_now("rank", 1, "crashed")))


def lead(nodes: int, port: int) -> None:
    store = TorchStore(TCPStore("localhost", port), "bench")
    leader = ElectedCoordinator(SPEC, light_terms(nodes), Term(1), store)
    while True:
        leader.step(store, store, lambda news: None)


def light_times(nodes: int, runs: int) -> list[float]:
    """Of the first round, and then of each from a failure until every agent has its new place."""
    server = serve_tcp_store(0)
    fork = multiprocessing.get_context("fork")
    barrier, out, times = fork.Barrier(3), fork.Queue(), []
    processes = [fork.Process(target=lead, args=(nodes, server.port))]
    for share in range(2):
        arguments = (share, nodes, server.port, runs, barrier, out)
        processes.append(fork.Process(target=run_light_agents, args=arguments))
    try:
        for process in processes:
            process.start()
        for _ in range(runs + 1):
            barrier.wait(600)
            began = time.monotonic()
            ranks = [*out.get(timeout=600), *out.get(timeout=600)]
            times.append(time.monotonic() - began)
            assert sorted(ranks) == list(range(0, 8 * nodes, 8))
    finally:
        for process in processes:
            process.kill()
            process.join()
    return times


def join_with_torch(nodes: int, out: Any) -> None:
    logging.disable()
    server, ranks = serve_tcp_store(0), []

    def handler() -> Any:
        store = TCPStore("localhost", server.port, timeout=timedelta(seconds=600))
        backend = c10d_rendezvous_backend.C10dRendezvousBackend(store, "bench")
        make = dynamic_rendezvous.DynamicRendezvousHandler.from_backend
        return make("bench", store, backend, nodes, nodes, "localhost")

    handlers, began = [handler() for _ in range(nodes)], time.monotonic()
    for each in handlers:
        threading.Thread(target=lambda h=each: ranks.append(h.next_rendezvous().rank)).start()
    until(lambda: len(ranks) == nodes)
    assert sorted(ranks) == list(range(nodes))
    out.send(time.monotonic() - began)
    time.sleep(TORCH_PATIENCE)


def torch_time(nodes: int) -> dict[str, float]:
    """Of a first round. Empty if it does not form in time."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=join_with_torch, args=(nodes, theirs)
    )
    process.start()
    found = {"torch, first round": ours.recv()} if ours.poll(TORCH_PATIENCE) else {}
    process.kill()
    return found


def run(runs: int) -> Rows:
    rows: Rows = {}
    for nodes in (8, 64, 256, 1024, 10_000):
        first, *later = light_times(nodes, runs)
        row = {"first round": first, "after a failure": statistics.median(later)}
        rows[f"{nodes:,} light agents (s)"] = row | (torch_time(nodes) if nodes <= 1024 else {})
    for agents in (3, min(64, psutil.virtual_memory().available // (300 << 20))):
        rows[f"{agents} real agents (s)"] = {
            "after a failure": statistics.median(round_times(agents, runs))
        }
    return rows
