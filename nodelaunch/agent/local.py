"""An agent that the user or a scheduler has started, and that writes to its own console."""

from __future__ import annotations

import time
from functools import partial

from nodelaunch.agent.agent import Agent
from nodelaunch.agent.job import NodeJob
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.output.sshwatch import probe_when_stdin_ends, writes_to_ssh
from nodelaunch.output.terminal import modes_restored
from nodelaunch.runtime.runtime import Runtime, run_with_runtime
from nodelaunch.transport.link import DirectLink, Link, OnOrder


def run_agent(job: NodeJob) -> int:
    """Run a job that has been prepared, and return its status."""

    def supervise(runtime: Runtime) -> int:
        console = runtime.console
        if job.spec.save_pid:
            console.out.write(console, f"launcher pid: {job.front}\n".encode())
        if writes_to_ssh(job.front):
            probe_when_stdin_ends(runtime.loop, console)
        if job.is_submitted and job.store and job.spec.recovers:
            from nodelaunch.agent.submitted import run_past_lost_nodes

            return run_past_lost_nodes(job, runtime, partial(link_for, job, runtime))
        return Agent(job, runtime, partial(link_for, job, runtime)).run()

    with modes_restored():
        return run_with_runtime(supervise, job.spec, job.machine.environ, job.undo)


def link_for(job: NodeJob, runtime: Runtime, on_order: OnOrder) -> Link:
    if not job.store:
        coordinator = Coordinator(job.spec, job.rendezvous, time.monotonic(), time.time())
        return DirectLink(coordinator, on_order)
    from nodelaunch.transport.messages import Enrolment
    from nodelaunch.transport.storelink import StoreLink

    enrolment = Enrolment(job.id, job.run_id, job.spec.argv(), job.rendezvous, job.store)
    return StoreLink(runtime, enrolment, job.machine.environ, on_order)
