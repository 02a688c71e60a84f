"""The far end of `run`: answers the driver's questions, then becomes this host's agent."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from nodelaunch import __version__
from nodelaunch.agent.agent import Agent
from nodelaunch.agent.setup import JobSetup
from nodelaunch.agent.starter import link_for
from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.codec import VERSION
from nodelaunch.control.news import Answer
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.record.formats import rank_fields
from nodelaunch.record.plans import plan_rows
from nodelaunch.spec.envfile import apply_settings
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import visible_devices
from nodelaunch.system import network
from nodelaunch.system.channel import Inbox
from nodelaunch.system.feature import Feature, NodeJob, Starter
from nodelaunch.system.machine import read_machine
from nodelaunch.system.network import PortClaim
from nodelaunch.system.processes import inherited_environment
from nodelaunch.system.programs import ask, check_command, with_interpreter_on_path
from nodelaunch.system.runtime import Runtime, run_with_runtime
from nodelaunch.system.signals import cause_now
from nodelaunch.transport import messages as m
from nodelaunch.transport.frames import decoder, frame
from nodelaunch.transport.link import Link, Listener
from nodelaunch.transport.stdio import DriverPipe, RelayedConsole, StdioLink
from nodelaunch.wording import quoted


class Preflight:
    """This host's side of it. It blocks, as nothing runs yet."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._inbox = Inbox(os.dup(0), decoder)  # the ranks must not read the driver's messages
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._patience: float | None = None

    def run(self) -> int:
        setup = self._receive_setup()
        self._patience, claim = setup.lost_timeout, PortClaim()
        environ = self._look_around(setup)
        while not isinstance(asked := self._receive(), m.PlanAsked):
            if isinstance(asked, m.MasterAsked):
                port = claim.named(asked.port) if asked.port else claim.free()
                self.send(m.Master(port, _own_addresses(asked.name, environ)))
            elif isinstance(asked, m.ReachAsked):
                self.send(m.Reached(_reachable(asked)))

        claim.release()
        spec = Spec.from_argv(asked.argv).replace(node_rank=asked.tokens.index(self._token))
        starter = Starter(
            job_id=asked.id,
            nodes=len(asked.tokens),
            array_task=asked.task,
            owns_job_folder=False,
            logs_variables=False,
        )
        if asked.coordinates:
            starter = starter._replace(
                agent_name=self._token,
                lost_timeout=setup.lost_timeout,
                snapshot_lock=asked.id,
                narrators="none",
            )
        job = JobSetup(spec, environ, starter)
        if spec.dry_run:
            ranks = job.plan().ranks
            self.send(m.Planned(len(ranks), plan_rows(ranks), [rank_fields(r) for r in ranks]))
            return 0
        with job.prepared():
            self.send(m.Planned(job.world.local_size, log_folder=job.log_folder))
            while not isinstance(self._receive(), m.Go):
                pass
            return self._become_agent(job, setup, asked.owns_allocation)

    def send(self, message: object) -> None:
        with open(1, "wb", closefd=False) as out:
            out.write(frame(self._token, message))

    def _become_agent(self, job: JobSetup, setup: m.Setup, owns_allocation: bool) -> int:
        addresses, environ = _find_addresses(job), job.machine.environ

        def supervise(runtime: Runtime) -> int:
            pipe = DriverPipe(runtime, self._inbox, setup.lost_timeout)
            if job.starter.hosts_coordinator:
                agent = Agent(job, runtime, StdioLink(pipe, job.world.host, addresses))
            else:
                agent = Agent(job, runtime, WatchedLink(link_for(job, runtime), pipe))
                agent.features.append(DriverRequests(job, runtime, agent, pipe))
            status = agent.run()
            if owns_allocation and pipe.console.is_orphaned:
                ask(["scancel", environ.get("SLURM_JOB_ID", "")], environ)
            return status

        console = partial(RelayedConsole, self._token, setup, job.spec, environ)
        return run_with_runtime(supervise, job.spec, environ, job.undo, console)

    def _look_around(self, setup: m.Setup) -> dict[str, str]:
        try:
            os.chdir(setup.workdir)
        except OSError as error:
            problem = f"cannot enter {quoted(setup.workdir, 300)} ({error.strerror})"
            raise LaunchError(f"{problem}; name the hosts' directory with --workdir") from None
        environ = {**inherited_environment(), "PWD": os.getcwd()}
        environ = with_interpreter_on_path(apply_settings(environ, setup.env))
        machine = read_machine(environ)
        spec = Spec.from_argv(setup.argv)
        # Checked now, so that the driver reports it with other hosts' problems.
        if "${local_rank}" not in spec.words[0]:
            check_command(spec, spec.words[0], machine)
        versions = f"nodelaunch {__version__} on Python {sys.version_info[0]}.{sys.version_info[1]}"
        self.send(m.Hello(versions, machine.host, visible_devices(machine)))
        return environ

    def _receive_setup(self) -> m.Setup:
        try:
            setup: m.Setup = self._receive()
        except ValueError:  # Another version's message has other fields.
            theirs = "version"
        else:
            if setup.protocol == VERSION:
                return setup
            theirs = f"{setup.version} with {setup.protocol}"
        raise LaunchError(
            f"it has nodelaunch {__version__} with protocol {VERSION}, which cannot work with "
            f"the driver's {theirs}; install the same version everywhere"
        )

    def _receive(self) -> Any:
        while isinstance(message := self._inbox.receive(self._patience), m.To):
            if message.token == self._token:
                return message.message
        return message


class WatchedLink(Link):
    """To a coordinator at a store. The driver gets a copy of each report, to follow the job by."""

    def __init__(self, at_store: Link, pipe: DriverPipe) -> None:
        self._at_store, self._pipe, self.name = at_store, pipe, at_store.name

    def open(self, listener: Listener) -> None:
        self._at_store.open(listener)

    def send(self, report: on.Report) -> None:
        self._at_store.send(report)
        self._pipe.console.send(report)

    def close(self, exited: on.Report, succeeded: bool) -> None:
        self._at_store.close(exited, succeeded)
        self._pipe.close(exited, succeeded)


class DriverRequests(Feature):
    """Acts on the user's signals and requests, as a driver with no coordinator forwards them."""

    def __init__(self, job: NodeJob, runtime: Runtime, agent: Agent, pipe: DriverPipe) -> None:
        self._host, self._signals, self._agent, self._pipe = (
            job.world.host,
            runtime.signals,
            agent,
            pipe,
        )

    def start(self) -> None:
        self._pipe.open(self._on_message, self._on_lost)

    def on_order(self, order: do.Order) -> None:
        if isinstance(order.command, Answer):
            self._pipe.console.send(order.command)

    def _on_message(self, message: object) -> None:
        match message:
            case on.StopAsked(cause, signum):
                self._signals.end_job(cause, signum)
            case on.SignalAsked(signum):
                self._signals.obey(signum)
            case on.Asked():
                self._agent.pass_on(message)
            case do.Finish():
                self._agent.on_finish(message)

    def _on_lost(self) -> None:
        why = f"{self._host} has lost its driver"
        self._signals.end_job(cause_now("launch", LAUNCH_FAILED, why))


def _find_addresses(job: JobSetup) -> tuple[str, str]:
    """As in Joined. Any node may become the master, once the first is lost."""
    if job.store or not job.rendezvous.assigns_ranks:
        return "", ""
    master = next(iter(network.resolve(job.world.master_addr)), "")
    own = job.spec.local_addr or network.own_address(master, may_be_here=True)
    job.warnings += filter(None, [network.gloo_warning(own)])
    return own, master or own


def _own_addresses(name: str, environ: dict[str, str]) -> list[str]:
    """The likeliest first: the one that the user named, which may be on the fast network."""
    own = network.interfaces()
    named = [*network.resolve(name), *environ.get("SSH_CONNECTION", "").split()[2:3]]
    return [address for address in dict.fromkeys([*named, *own]) if address in own]


def _reachable(request: m.ReachAsked) -> Sequence[str]:
    """Nothing listens on the master's port yet, but a refusal shows the way there as well."""

    def answers(address: str) -> bool:
        # An address that this host has too, such as a container bridge's, proves nothing.
        if network.is_own(address):
            return request.hostname == os.uname().nodename
        try:
            socket.create_connection((address, request.master.port), timeout=1).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return True

    addresses = request.master.addresses
    if answers(addresses[0]) and request.first_will_do:
        return addresses[:1]
    with ThreadPoolExecutor(16) as pool:
        return [a for a, ok in zip(addresses, pool.map(answers, addresses), strict=True) if ok]


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    preflight = Preflight(sys.argv[1])
    status = LAUNCH_FAILED
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        try:
            status = preflight.run()
        except LaunchError as error:
            preflight.send(m.Problem(str(error), error.status))
    os._exit(status)
