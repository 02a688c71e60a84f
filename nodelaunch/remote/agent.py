"""The far end of `run`: answers the driver's questions, then becomes this host's agent."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from nodelaunch import __version__
from nodelaunch.agent.agent import Agent
from nodelaunch.agent.job import DriverInfo, NodeJob
from nodelaunch.agent.local import link_for
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host import network
from nodelaunch.host.environment import inherited_environment, with_interpreter_on_path
from nodelaunch.host.machine import read_machine
from nodelaunch.host.programs import check_command
from nodelaunch.host.queries import ask
from nodelaunch.plan.devices import visible_devices
from nodelaunch.plan.envfile import apply_settings
from nodelaunch.protocol.codec import VERSION
from nodelaunch.report.plans import plan_rows
from nodelaunch.report.runrecord import rank_fields
from nodelaunch.runtime.runtime import Runtime, run_with_runtime
from nodelaunch.system.channel import Inbox
from nodelaunch.system.ports import PortClaim
from nodelaunch.transport import messages as m
from nodelaunch.transport.frames import decoder, frame
from nodelaunch.transport.link import Link, OnOrder
from nodelaunch.transport.stdio import RelayedConsole, StdioLink
from nodelaunch.wording import quoted


class Preflight:
    """This host's side of it. It blocks, as nothing runs yet."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._inbox = Inbox(os.dup(0), decoder)  # the ranks must not read the driver's messages
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._patience: float | None = None

    def run(self) -> int:
        setup: m.Setup = self._receive()
        if setup.protocol != VERSION:
            raise LaunchError(
                f"it has nodelaunch {__version__} with protocol {VERSION}, which cannot work with "
                f"the driver's {setup.version} with {setup.protocol}; install the same version "
                "everywhere"
            )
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
        driver = DriverInfo(
            asked.id,
            self._token,
            setup.lost_timeout,
            asked.coordinates,
            asked.task,
            len(asked.tokens),
        )
        job = NodeJob(spec, environ, driver)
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

    def _become_agent(self, job: NodeJob, setup: m.Setup, owns_allocation: bool) -> int:
        addresses, environ = _find_addresses(job), job.machine.environ

        def supervise(runtime: Runtime) -> int:
            def connect(on_order: OnOrder) -> Link:
                at_store = link_for(job, runtime, on_order) if job.store else None
                return StdioLink(runtime, self._inbox, setup, on_order, addresses, at_store)

            status = Agent(job, runtime, connect).run()
            assert isinstance(runtime.console, RelayedConsole)
            if owns_allocation and runtime.console.is_orphaned:
                ask(["scancel", environ.get("SLURM_JOB_ID", "")], environ)
            return status

        console = partial(RelayedConsole, self._token, job.world.host, setup, job.spec, environ)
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
        if "${local_rank}" not in spec.words[0]:  # now, to be reported with other hosts' problems
            check_command(spec, spec.words[0], machine)
        versions = f"nodelaunch {__version__} on Python {sys.version_info[0]}.{sys.version_info[1]}"
        self.send(m.Hello(versions, machine.host, visible_devices(machine)))
        return environ

    def _receive(self) -> Any:
        while isinstance(message := self._inbox.receive(self._patience), m.To):
            if message.token == self._token:
                return message.message
        return message


def _find_addresses(job: NodeJob) -> tuple[str, str]:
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
    from concurrent.futures import ThreadPoolExecutor

    def answers(address: str) -> bool:
        if network.is_own(address):  # such as a container bridge, which every host has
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
