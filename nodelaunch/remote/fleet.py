"""The driver's connections: starts an agent on each host, carries messages both ways, and shows
the hosts' output.
"""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from collections.abc import Mapping, Sequence

from nodelaunch.control.codec import encode
from nodelaunch.remote import launchers
from nodelaunch.remote.hosts import Launch, is_this_host
from nodelaunch.spec.commandflags import HYDRA, RunSpec
from nodelaunch.spec.hostfile import Host
from nodelaunch.system.channel import LineReader
from nodelaunch.system.console import Console
from nodelaunch.system.outlet import PipeOutlet
from nodelaunch.system.processes import Process
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import spawn
from nodelaunch.system.terminal import CYAN
from nodelaunch.system.tree import send_signal
from nodelaunch.transport.frames import FrameReader, Output
from nodelaunch.transport.messages import Closed, Credit, Ping, Setup, To
from nodelaunch.transport.stdio import ping_interval
from nodelaunch.wording import describe_exit


class Peer:
    """One host's agent, as the driver knows it."""

    def __init__(self, host: Host, token: str) -> None:
        self.host, self.name, self.token = host, host.name, token
        self.inlet: PipeOutlet | None = None  # None until its connection is attempted
        self.called_at = 0.0
        # The last lines that were not messages, such as ssh's errors.
        self.noise: deque[str] = deque(maxlen=4)
        self.closed: str | None = None  # how its connection ended


class Fleet:
    def __init__(self, launch: Launch, runtime: Runtime, scratch: str) -> None:
        spec, hosts = launch.spec, launch.hosts
        by_name = spec.launcher == "slurm"  # srun numbers the hosts in its own order
        self.peers = [Peer(h, h.name if by_name else str(n)) for n, h in enumerate(hosts)]
        self.by_token = {peer.token: peer for peer in self.peers}
        self.inbox: deque[tuple[Peer, object]] = deque()  # None is a connection's end
        self._spec, self._environ, self._scratch = spec, launch.environ, scratch
        self._loop, self._tree = runtime.loop, runtime.tree
        self._uncalled = deque(self.peers)
        self._calling: set[Peer] = set()
        self._processes: dict[int, Process] = {}
        self._command = launchers.agent_command(spec, spec.workdir or os.getcwd())
        self._greeting = b""
        self._inlets: list[tuple[int, PipeOutlet]] = []

    def connect(self, greeting: Setup) -> None:
        spec, hosts = self._spec, [peer.host for peer in self.peers]
        self._greeting = encode(greeting) + b"\n"
        self._ping()
        if spec.launcher == "slurm":
            self._start(
                launchers.srun(spec, hosts, self._command, self._environ),
                self.peers,
                self._environ,
            )
        elif spec.launcher == "pdsh":
            self._start_pdsh(launchers.pdsh(spec, hosts, self._command))
        else:
            self._call_more()

    def send(self, message: object, to: Peer | None = None) -> None:
        line = encode(To(to.token, message) if to else message) + b"\n"
        # A set, as srun's one pipe serves every host.
        for inlet in {peer.inlet for peer in ([to] if to else self.peers) if peer.inlet}:
            if not inlet.full:
                inlet.write(line)

    def give_up(self, peer: Peer, why: str) -> None:
        if not peer.closed:
            peer.closed = why
            self.inbox.append((peer, None))
            self._answered(peer)

    def close(self, patience: float) -> None:
        """End each connection. An agent that is still there takes that as an order to stop."""
        self._uncalled.clear()
        for fd, inlet in self._inlets:
            inlet.close()
            os.close(fd)
        self._inlets.clear()
        self._loop.run_until(lambda: not self._processes, patience)
        for signum in (signal.SIGTERM, signal.SIGKILL):
            for process in self._processes.values():
                send_signal(process, signum)
            self._loop.run_until(lambda: not self._processes, 1)

    def _call_more(self) -> None:
        spec = self._spec
        while self._uncalled and len(self._calling) < spec.connect_limit:
            peer = self._uncalled.popleft()
            self._calling.add(peer)
            command = [*self._command, peer.token]
            if spec.launcher == "openmpi":
                command = launchers.mpirun(
                    spec, peer.host, command, f"{self._scratch}/{peer.token}"
                )
            elif spec.launcher in HYDRA:
                command = launchers.hydra(spec, peer.host, command)
            elif not is_this_host(peer.host) or spec.force_multi or spec.ssh_port:
                command = launchers.ssh(spec, peer.host, command)
            # A local agent gets the environment of a fresh login, like the others.
            if is_this_host(peer.host) and command[0] != "ssh":
                self._start(command, [peer], launchers.login_variables(self._environ))
            elif spec.launcher in HYDRA:
                self._start(command, [peer], launchers.hydra_variables(spec, self._environ))
            else:
                self._start(command, [peer], self._environ)

    def _answered(self, peer: Peer) -> None:
        if peer in self._calling:
            self._calling.remove(peer)
            self._call_more()

    def _start_pdsh(self, argv: list[str]) -> None:
        with open(os.open(f"{self._scratch}/ssh", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
            file.write(launchers.PDSH_SSH)
        for peer in self.peers:
            reader = self._open_inlet([peer])
            os.symlink(f"/proc/{os.getpid()}/fd/{reader}", f"{self._scratch}/{peer.token}")
        variables = launchers.pdsh_variables(self._spec, self._environ, self._scratch)
        self._start(argv, self.peers, {**self._environ, **variables})

    def _open_inlet(self, peers: Sequence[Peer]) -> int:
        reader, writer = os.pipe()
        inlet = PipeOutlet(self._loop, writer)
        self._inlets.append((writer, inlet))
        inlet.write(self._greeting)
        for peer in peers:
            peer.inlet, peer.called_at = inlet, time.monotonic()
        return reader

    def _start(self, argv: list[str], peers: Sequence[Peer], environ: Mapping[str, str]) -> None:
        stdin = os.open(os.devnull, os.O_RDONLY) if peers[0].inlet else self._open_inlet(peers)
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        try:
            pid = spawn(argv, environ, (stdin, stdout, stderr))
        finally:
            for fd in (stdin, stdout, stderr):
                os.close(fd)
        frames = FrameReader()

        def on_noise(line: bytes) -> None:
            text = line.decode(errors="replace").strip()[:300]
            about = [p for p in peers if text.startswith(f"{p.name}: ")] if len(peers) > 1 else ()
            for peer in (about or peers) if text else ():
                peer.noise.append(text.removeprefix(f"{peer.name}: "))

        def on_line(line: bytes) -> None:
            try:
                frame = frames.feed(line)
            except ValueError:
                on_noise(line)
            else:
                if frame and frame[0] in self.by_token:
                    self._receive(self.by_token[frame[0]], frame[1])

        readers = {
            err: LineReader(self._loop, err, on_noise, lambda: None, longest=1 << 16),
            out: LineReader(self._loop, out, on_line, lambda: None, longest=1 << 16),
        }

        def on_exit(code: int, _: object) -> None:
            # Not the pipes' end: ssh may have left a ControlPersist master that holds them.
            del self._processes[pid]
            for fd, reader in readers.items():
                reader.drain()
                os.close(fd)
            for peer in peers:
                self.give_up(peer, f"{os.path.basename(argv[0])} {describe_exit(code)}")

        self._processes[pid] = self._tree.adopt(pid, on_exit, is_helper=True)

    def _receive(self, peer: Peer, message: object) -> None:
        # Handled a moment later, as the agent's last output comes by another pipe.
        if isinstance(message, Closed):
            why = f"its connection {describe_exit(message.code)}"
            self._loop.after(0.2, lambda: self.give_up(peer, why))
        elif not peer.closed:
            self._answered(peer)
            self.inbox.append((peer, message))

    def _ping(self) -> None:
        self._loop.after(ping_interval(self._spec.lost_timeout), self._ping)
        self.send(Ping())


def window_for(hosts: int) -> int:
    return min(max((16 << 20) // hosts, 1 << 16), 1 << 20)


class Relay:
    """An agent gets its credit back only while the console has room."""

    def __init__(self, spec: RunSpec, fleet: Fleet, console: Console) -> None:
        self._fleet, self._console = fleet, console
        self._adds_prefix = spec.log_prefix is None
        self._lump = window_for(len(fleet.peers)) // 2
        self._writers = {peer: (object(), object()) for peer in fleet.peers}
        self._owed: dict[tuple[Peer, int], int] = {}

    def show(self, peer: Peer, output: Output) -> None:
        fd, data = output
        screen = self._console.screens[fd - 1]
        prefix = os.fsencode(f"{peer.name}: ") if self._adds_prefix else b""
        screen.write(self._writers[peer][fd - 1], data, screen.coloured(prefix, CYAN))
        self._owed[peer, fd] = self._owed.get((peer, fd), 0) + len(data)
        self._repay(peer, fd)

    def _repay(self, peer: Peer, fd: int) -> None:
        outlet = self._console.screens[fd - 1].outlet
        if outlet.full:
            outlet.await_room(self._repay_all)
        elif self._owed[peer, fd] >= self._lump:
            self._fleet.send(Credit(fd, self._owed.pop((peer, fd))), peer)

    def _repay_all(self) -> None:
        for peer, fd in list(self._owed):
            self._repay(peer, fd)
