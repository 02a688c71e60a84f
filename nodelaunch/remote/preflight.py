"""Everything that the driver settles with its hosts before any rank starts."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from nodelaunch import __version__
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.asking import ask
from nodelaunch.node.channel import Message
from nodelaunch.node.runtime import Runtime
from nodelaunch.plan.agents import agent_spec
from nodelaunch.plan.envfile import Setting
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.plan.spec import Spec
from nodelaunch.remote.fleet import Fleet, Peer
from nodelaunch.remote.frames import PROTOCOL
from nodelaunch.remote.transports import ssh_options
from nodelaunch.report.hosts import folded

_HINTS = {
    "--venv_script ": "check that file on the host",
    "Host key verification failed": "connect once by hand, to accept its key",
    "Permission denied (": "ssh must get in without a password, by a key or an agent",
    "No module named 'nodelaunch": "install nodelaunch there, or name an interpreter with --python",
    "No such file or directory": "if that is the interpreter, name the host's own with --python",
    "not found": "if that is the interpreter, name the host's own with --python",
}


class Stopped(Exception):
    """The user has lost patience."""


class Preflight:
    def __init__(self, spec: RunSpec, fleet: Fleet, runtime: Runtime) -> None:
        self._spec, self._fleet, self._loop = spec, fleet, runtime.loop
        self._console, self._orders = runtime.console, runtime.orders
        self._awaited: set[Peer] = set()
        self._kind = ""

    def run(self, id: str, settings: Sequence[Setting]) -> None:
        """Returns once every host has its plan, and is ready to start."""
        spec, fleet, peers = self._spec, self._fleet, self._fleet.peers
        fleet.on_frame = lambda peer, _: self._strike_off(peer)
        fleet.on_closed = self._awaited.discard
        greeting: Message = {
            "is": "setup",
            "protocol": PROTOCOL,
            "version": __version__,
            "env": settings,
        }
        greeting |= {"workdir": spec.workdir or os.getcwd(), "lost_timeout": spec.lost_timeout}
        greeting["terminal"] = self._console.stderr_size
        fleet.connect({**greeting, "argv": spec.narrow(Spec).argv()})
        hellos = self._gather("hello", peers)
        if len({hello["versions"] for hello in hellos}) > 1:
            versions = {peer.name: peer.said["hello"]["versions"] for peer in peers}
            self._console.warning(f"the hosts differ:\n{folded(versions)}")

        visible = {peer.name: peer.said["hello"]["gpus"] for peer in peers}
        agent = agent_spec(spec, [peer.host for peer in peers], visible)
        if len(peers) > 1:
            address, port = self._choose_master()
            agent = agent.replace(master_addr=address, master_port=port)
        argv = agent.argv()
        fleet.send({"is": "plan", "id": id, "argv": argv, "tokens": [peer.token for peer in peers]})
        self._gather("ready", peers)

    def _choose_master(self) -> tuple[str, int]:
        spec, (master, *others) = self._spec, self._fleet.peers
        self._fleet.send({"is": "master", "name": master.name, "port": spec.master_port}, master)
        (offer,) = self._gather("master", [master])
        port, addresses = offer["port"], offer["addresses"]
        if "master_addr" in spec.given:
            is_a_host = any(peer.name == spec.master_addr for peer in self._fleet.peers)
            return self._behind_alias(spec.master_addr) if is_a_host else spec.master_addr, port
        hostname = master.said["hello"]["hostname"]
        if all(peer.said["hello"]["hostname"] == hostname for peer in others) and not addresses:
            return "127.0.0.1", port
        if len(addresses) == 1:
            return addresses[0], port
        question = {"is": "reach", "addresses": addresses, "port": port, "hostname": hostname}
        for first_will_do in (True, False) if addresses else ():  # mostly, the first one does
            self._fleet.send({**question, "first_will_do": first_will_do})
            answers = self._gather("reach", self._fleet.peers)
            for address in addresses:
                if all(address in answer["addresses"] for answer in answers):
                    return address, port
        raise LaunchError(
            f"no address of {master.name} ({', '.join(addresses) or 'it has none'}) answers every "
            f"host on port {port}; name one with --master_addr, or an open port with --master_port",
            LAUNCH_FAILED,
        )

    def _behind_alias(self, name: str) -> str:
        """What ssh's configuration makes of a name, which only ssh may know."""
        if self._spec.launcher not in ("ssh", "pdsh"):
            return name
        own = self._spec.launcher_args or () if self._spec.launcher == "ssh" else ()
        command = ["ssh", *own, *ssh_options(self._spec), "-G", name]
        config = ask(command, os.environ).out
        found = [ln.split()[1] for ln in config.splitlines() if ln.startswith("hostname ")]
        return found[0] if found and found[0] != name.lower() else name

    def _strike_off(self, peer: Peer) -> None:
        if self._kind in peer.said or "problem" in peer.said:
            self._awaited.discard(peer)

    def _gather(self, kind: str, peers: Sequence[Peer]) -> list[Message]:
        """Each host's answer, or else one error with every host's problem."""
        self._kind, began = kind, time.monotonic()
        self._awaited.update(peer for peer in peers if not peer.closed)
        told = 0.0
        while not self._loop.run_until(lambda: not self._awaited or self._orders.stop, 1):
            self._give_up_on_the_silent(began)
            if kind == "hello" and time.monotonic() - began > 2 * told:
                told = time.monotonic() - began
                slow = ", ".join(sorted(peer.name for peer in self._awaited)[:4])
                done = len(peers) - len(self._awaited)
                self._console.info(f"reached {done} of {len(peers)} hosts; waiting for {slow}")
        if self._orders.stop:
            raise Stopped
        if failed := [peer for peer in peers if kind not in peer.said]:
            statuses = {
                peer.said.get("problem", {}).get("status", LAUNCH_FAILED) for peer in failed
            }
            problems = folded({peer.name: _problem(peer) for peer in failed})
            raise LaunchError(
                f"nothing was started, because of {len(failed)} of the "
                f"{len(self._fleet.peers)} hosts:\n{problems}",
                statuses.pop() if len(statuses) == 1 else LAUNCH_FAILED,
            )
        return [peer.said.pop(kind) if kind == "reach" else peer.said[kind] for peer in peers]

    def _give_up_on_the_silent(self, began: float) -> None:
        spec = self._spec
        if spec.launcher == "slurm" and self._kind == "hello":
            return  # the job may be in the queue
        for peer in list(self._awaited):
            if peer.inlet and time.monotonic() - max(peer.called_at, began) > spec.connect_timeout:
                self._fleet.give_up(peer, f"no answer in {spec.connect_timeout:g} s")


def _problem(peer: Peer) -> str:
    if "problem" in peer.said:
        return str(peer.said["problem"]["text"])
    said = " / ".join(list(peer.noise)[-2:])
    hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in said), "")
    return f"{peer.closed}: {said}{hint}" if said else str(peer.closed)
