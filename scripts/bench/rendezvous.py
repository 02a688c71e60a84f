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

from nodelaunch.config.spec import Spec
from nodelaunch.control.agentstate import AgentState
from nodelaunch.plan.rendezvous import Rendezvous, under_driver
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.transport.backends import serve_tcp_store
from nodelaunch.transport.leader import Leader
from nodelaunch.transport.mailboxes import AgentMailbox, with_report
from nodelaunch.transport.messages import Term
from nodelaunch.transport.stores import TorchStore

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
    def __init__(self, number: int, terms: Rendezvous, store: TorchStore) -> None:
        self.state, self.store = AgentState(f"{number:08x}", terms), store
        self.mailbox = AgentMailbox(1, self.state.agent)
        self.reports: Sequence[on.Report] = ()
        self.started = self.stopped = self.ready = -1
        self.send(on.Joined(f"node{number}", None, 8, terms.limits(SPEC), "10.0.0.1"))
        self.act()

    def send(self, event: on.AgentEvent) -> None:
        self.reports = with_report(self.reports, self.state.report(event))
        self.mailbox.send(self.store, self.reports)

    def step(self) -> None:
        self.mailbox.await_news(self.store, 600)
        bulletin = self.mailbox.receive(self.store)
        for order in bulletin.orders if bulletin else ():
            self.state.accept(order)
        self.act()

    def act(self) -> None:
        state, number = self.state, self.state.attempt
        if state.stop and self.stopped < number:
            self.stopped = number
            self.send(on.Stopping(number))
            self.send(on.Stopped(number))
        elif state.start and self.started < number:
            self.started = number
            self.send(on.Started(number))
        elif self.ready < number:
            self.ready = number
            self.send(on.Ready(number, 20_000))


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
        out.put(
            [
                a.state.start.place.first_rank
                for a in agents
                if a.state.start and a.state.start.place
            ]
        )
        barrier.wait()
        if share == 0:
            agents[0].send(on.Stopping(number, Cause.now("rank", 1, "crashed")))


def lead(nodes: int, port: int) -> None:
    store = TorchStore(TCPStore("localhost", port), "bench")
    leader = Leader(SPEC, light_terms(nodes), Term(1), store)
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
