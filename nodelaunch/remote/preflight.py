"""Everything that the driver settles with its hosts before any rank starts."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nodelaunch import __version__
from nodelaunch.control.codec import VERSION
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.remote.fleet import Fleet, Peer, window_for
from nodelaunch.remote.hosts import Launch
from nodelaunch.remote.launchers import ssh_options
from nodelaunch.spec.agents import agent_spec
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import is_open_to_others
from nodelaunch.system.programs import ask
from nodelaunch.system.runtime import Runtime
from nodelaunch.transport import messages as m
from nodelaunch.wording import folded

T = TypeVar("T")
_HINTS = {
    "--venv_script ": "check that file on the host",
    "Host key verification failed": "connect once by hand, to accept its key",
    "Permission denied (": "ssh must get in without a password, by a key or an agent",
    "No module named 'nodelaunch": "install nodelaunch there, or name an interpreter with --python",
    "No such file or directory": "if that is the interpreter, name the host's own with --python",
    "not found": "if that is the interpreter, name the host's own with --python",
}


class Interrupted(Exception):
    """The user has lost patience."""


class Preflight:
    def __init__(self, spec: RunSpec, fleet: Fleet, runtime: Runtime) -> None:
        self._spec, self._fleet, self._loop = spec, fleet, runtime.loop
        self._console, self._signals = runtime.console, runtime.signals

    def run(self, id: str, launch: Launch) -> tuple[Spec, list[m.Planned]]:
        """Returns the agents' flags once every host has its plan, and is ready to start."""
        spec, fleet, peers = self._spec, self._fleet, self._fleet.peers
        job = (spec.narrow(Spec).argv(), launch.settings, spec.workdir or os.getcwd())
        relay = (self._console.stderr_size, window_for(len(peers)))
        fleet.connect(m.Setup(VERSION, __version__, *job, spec.lost_timeout, *relay))
        hellos = dict(zip((peer.name for peer in peers), self._gather(m.Hello, peers), strict=True))
        if len({hello.versions for hello in hellos.values()}) > 1:
            versions = {name: hello.versions for name, hello in hellos.items()}
            self._console.warning(f"the hosts differ:\n{folded(versions)}")

        visible = {name: hello.gpus for name, hello in hellos.items()}
        agent = agent_spec(spec, [peer.host for peer in peers], visible)
        if len(peers) > 1:
            address, port = self._choose_master([hello.hostname for hello in hellos.values()])
            agent = agent.replace(master_addr=address, master_port=port)
        coordinates = not is_open_to_others(spec, len(peers))
        allocates = spec.launcher == "slurm" and "SLURM_JOB_ID" not in launch.environ
        tokens, task = list(fleet.by_token), launch.environ.get("SLURM_ARRAY_TASK_ID", "")
        fleet.send(m.PlanAsked(id, agent.argv(), tokens, coordinates, allocates, task))
        return agent, self._gather(m.Planned, peers)

    def _choose_master(self, hostnames: Sequence[str]) -> tuple[str, int]:
        spec, master = self._spec, self._fleet.peers[0]
        self._fleet.send(m.MasterAsked(master.name, spec.master_port), master)
        port, addresses = offer = self._gather(m.Master, [master])[0]
        if "master_addr" in spec.given:
            is_a_host = any(peer.name == spec.master_addr for peer in self._fleet.peers)
            return self._behind_alias(spec.master_addr) if is_a_host else spec.master_addr, port
        if len(set(hostnames)) == 1 and not addresses:
            return "127.0.0.1", port
        if len(addresses) == 1:
            return addresses[0], port
        # The first address mostly works, so it is tried alone first.
        for first_will_do in (True, False) if addresses else ():
            self._fleet.send(m.ReachAsked(offer, hostnames[0], first_will_do))
            answers = self._gather(m.Reached, self._fleet.peers)
            for address in addresses:
                if all(address in answer.addresses for answer in answers):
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

    def _gather(self, kind: type[T], peers: Sequence[Peer]) -> list[T]:
        """Each host's answer, or else one error with every host's problem."""
        inbox, began, told = self._fleet.inbox, time.monotonic(), 0.5
        awaited = {peer for peer in peers if not peer.closed}
        answers: dict[Peer, T] = {}
        problems: dict[Peer, m.Problem] = {}
        while awaited and not self._signals.stop:
            if self._loop.run_until(lambda: inbox or self._signals.stop, 1) and inbox:
                peer, message = inbox.popleft()
                if isinstance(message, kind):
                    answers[peer] = message
                elif isinstance(message, m.Problem):
                    problems[peer] = message
                awaited.discard(peer)
            elif not (kind is m.Hello and self._spec.launcher == "slurm"):
                # srun may still be waiting in Slurm's queue.
                self._give_up_on_the_silent(awaited, began)
            if kind is m.Hello and awaited and time.monotonic() - began > 2 * told:
                told, done = time.monotonic() - began, len(peers) - len(awaited)
                slow = ", ".join(sorted(peer.name for peer in awaited)[:4])
                self._console.info(f"reached {done} of {len(peers)} hosts; waiting for {slow}")
        if self._signals.stop:
            raise Interrupted
        if failed := {p.name: problems.get(p) or _problem(p) for p in peers if p not in answers}:
            raise self._refusal(failed)
        return [answers[peer] for peer in peers]

    def _refusal(self, failed: Mapping[str, m.Problem]) -> LaunchError:
        statuses = {problem.status for problem in failed.values()}
        share = f"{len(failed)} of the {len(self._fleet.peers)} hosts"
        return LaunchError(
            f"nothing was started, because of {share}:\n"
            + folded({name: problem.text for name, problem in failed.items()}),
            statuses.pop() if len(statuses) == 1 else LAUNCH_FAILED,
        )

    def _give_up_on_the_silent(self, awaited: set[Peer], began: float) -> None:
        limit = self._spec.connect_timeout
        for peer in awaited:
            if peer.inlet and time.monotonic() - max(peer.called_at, began) > limit:
                self._fleet.give_up(peer, f"no answer in {limit:g} s")


def _problem(peer: Peer) -> m.Problem:
    said = " / ".join(list(peer.noise)[-2:])
    hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in said), "")
    return m.Problem(f"{peer.closed}: {said}{hint}" if said else str(peer.closed), LAUNCH_FAILED)
