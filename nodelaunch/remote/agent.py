"""The far end of `run`: answers the driver's questions, then becomes this host's agent."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence

from nodelaunch import __version__
from nodelaunch.elastic.choice import rounds_for
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host import network
from nodelaunch.host.environment import inherited_environment, with_interpreter_on_path
from nodelaunch.host.machine import read_machine
from nodelaunch.host.programs import check_command
from nodelaunch.node.agent import run_agent
from nodelaunch.node.channel import Inbox, Message
from nodelaunch.node.job import NodeJob
from nodelaunch.node.ports import PortClaim
from nodelaunch.plan.devices import visible_devices
from nodelaunch.plan.envfile import Setting, apply_settings
from nodelaunch.plan.spec import Spec
from nodelaunch.remote.frames import PROTOCOL, frame_message
from nodelaunch.remote.link import Link
from nodelaunch.report.plans import plan_rows
from nodelaunch.report.runrecord import rank_fields
from nodelaunch.wording import quoted


class Visit:
    """Everything up to the start of the ranks. It blocks, as nothing runs yet."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._inbox = Inbox(os.dup(0))  # the ranks must not read the driver's messages
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._patience: float | None = None
        self._claim = PortClaim()

    def run(self) -> int:
        setup = self._receive()
        if setup["protocol"] != PROTOCOL:
            raise LaunchError(
                f"it has nodelaunch {__version__}, which cannot work with the driver's "
                f"{setup['version']}; install the same version everywhere"
            )
        self._patience = setup["lost_timeout"]
        environ = self._look_around(setup)
        while (request := self._receive())["is"] != "plan":
            if request["is"] == "master":
                port = request["port"]
                port = self._claim.named(port) if port else self._claim.free()
                self.send("master", port=port, addresses=_own_addresses(request["name"], environ))
            elif request["is"] == "reach":
                self.send("reach", addresses=_reachable(request))

        self._claim.release()
        spec = Spec.from_argv(request["argv"])
        job = NodeJob(
            spec.replace(node_rank=request["tokens"].index(self._token)),
            environ,
            driver=request["id"],
        )
        make_rounds = rounds_for(job)
        if spec.dry_run:
            ranks = job.plan().ranks
            self.send("ready", rows=plan_rows(ranks), ranks=[rank_fields(r) for r in ranks])
            return 0
        with job.prepared():
            self.send("ready", ranks=job.world.local_size)
            while self._receive()["is"] != "go":
                pass
            link = (self._token, self._inbox, setup["lost_timeout"], setup.get("terminal"))
            return run_agent(job, make_rounds, lambda node, rounds: Link(node, rounds, *link))

    def send(self, kind: str, **fields: object) -> None:
        with open(1, "wb", closefd=False) as out:
            out.write(frame_message(self._token, {"is": kind, **fields}))

    def _look_around(self, setup: Message) -> dict[str, str]:
        try:
            os.chdir(setup["workdir"])
        except OSError as error:
            problem = f"cannot enter {quoted(setup['workdir'], 300)} ({error.strerror})"
            raise LaunchError(f"{problem}; name the hosts' directory with --workdir") from None
        environ = {**inherited_environment(), "PWD": os.getcwd()}
        environ = with_interpreter_on_path(
            apply_settings(environ, map(Setting._make, setup["env"]))
        )
        machine = read_machine(environ)
        spec = Spec.from_argv(setup["argv"])
        if "${local_rank}" not in spec.words[0]:  # now, to be reported with other hosts' problems
            check_command(spec, spec.words[0], machine)
        versions = f"nodelaunch {__version__} on Python {sys.version_info[0]}.{sys.version_info[1]}"
        self.send("hello", versions=versions, hostname=machine.host, gpus=visible_devices(machine))
        return environ

    def _receive(self) -> Message:
        while message := self._inbox.receive(self._patience):
            if message.get("to", self._token) == self._token:
                return message
        raise EOFError  # so long a silence is as good as the driver's end


def _own_addresses(name: str, environ: dict[str, str]) -> list[str]:
    """The likeliest first: the one that the user named, which may be on the fast network."""
    own = network.interfaces()
    named = [*network.resolve(name), *environ.get("SSH_CONNECTION", "").split()[2:3]]
    return [address for address in dict.fromkeys([*named, *own]) if address in own]


def _reachable(request: Message) -> Sequence[str]:
    """Nothing listens on the master's port yet, but a refusal shows the way there as well."""
    from concurrent.futures import ThreadPoolExecutor

    def answers(address: str) -> bool:
        if network.is_own(address):  # such as a container bridge, which every host has
            return bool(request["hostname"] == os.uname().nodename)
        try:
            socket.create_connection((address, request["port"]), timeout=1).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return True

    addresses: list[str] = request["addresses"]
    if answers(addresses[0]) and request["first_will_do"]:
        return addresses[:1]
    with ThreadPoolExecutor(16) as pool:
        return [a for a, ok in zip(addresses, pool.map(answers, addresses), strict=True) if ok]


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    visit = Visit(sys.argv[1])
    status = LAUNCH_FAILED
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        try:
            status = visit.run()
        except LaunchError as error:
            visit.send("problem", text=str(error), status=error.status)
    os._exit(status)
