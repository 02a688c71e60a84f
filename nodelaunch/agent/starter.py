"""Runs an agent that writes to its own console, and links it to its coordinator."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Callable, Sequence

from nodelaunch.agent.agent import Agent
from nodelaunch.agent.setup import JobSetup
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.system.console import Console
from nodelaunch.system.feature import Feature, NodeJob, Reporter
from nodelaunch.system.loop import Loop
from nodelaunch.system.processes import read_process
from nodelaunch.system.runtime import Runtime, run_with_runtime
from nodelaunch.system.terminal import modes_restored
from nodelaunch.transport.link import DirectLink, Link

FeatureFactory = Callable[[NodeJob, Runtime, Reporter], Feature]


def run_agent(job: JobSetup, more_features: Sequence[FeatureFactory] = ()) -> int:
    """Run a job that has been prepared, and return its status."""

    def supervise(runtime: Runtime) -> int:
        console = runtime.console
        if job.spec.save_pid:
            console.out.write(console, f"launcher pid: {job.front}\n".encode())
        if _writes_to_ssh(job.front):
            _probe_when_stdin_ends(runtime.loop, console)
        agent = Agent(job, runtime, link_for(job, runtime))
        agent.features += [make(job, runtime, agent.report) for make in more_features]
        return agent.run()

    with modes_restored():
        return run_with_runtime(supervise, job.spec, job.machine.environ, job.undo)


def link_for(job: JobSetup, runtime: Runtime) -> Link:
    """To a coordinator that is elected at a store, or else to one in this very process."""
    spec, rendezvous, requeues = job.spec, job.rendezvous, job.starter.requeues
    if not job.store:
        clocks = time.monotonic(), time.time()
        return DirectLink(Coordinator(spec, rendezvous, *clocks, requeues=requeues))
    from nodelaunch.transport.storelink import StoreLink

    return StoreLink(runtime, job, job.store)


def _writes_to_ssh(front: int) -> bool:
    """Whether our stdout is that of an ssh session without a terminal."""
    with contextlib.suppress(OSError):
        leader = read_process(os.getsid(front))
        parent = leader and read_process(leader.parent)
        if leader and parent and parent.name.startswith("sshd") and not os.isatty(1):
            return os.path.samestat(os.fstat(1), os.stat(f"/proc/{leader.pid}/fd/1"))
    return False


def _probe_when_stdin_ends(loop: Loop, console: Console) -> None:
    """Notices that pdsh has died although its ssh client lives on.

    An orphaned ssh client passes on the end of its stdin at once, but finds out that nobody reads
    its stdout only when it has something to write there. So when stdin ends we write one newline,
    and a reader that has gone then shows as it always does.
    """

    def probe() -> None:
        loop.forget(0)
        console.out.write(console, b"\n")

    with contextlib.suppress(PermissionError):  # epoll refuses a plain file, which has no sender.
        loop.watch(0, probe, select.EPOLLRDHUP)
