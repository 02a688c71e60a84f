"""--preload: has a server fork the ranks. hook/nodelaunch_forkserver.py is the other end."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nodelaunch.errors import HANG, LaunchError
from nodelaunch.host.processes import child_pids
from nodelaunch.host.programs import which
from nodelaunch.node.kernel import nameless_file, send_signal
from nodelaunch.node.node import Node
from nodelaunch.node.output.stream import Stream
from nodelaunch.node.ports import is_taken
from nodelaunch.node.spawn import Stdio, spawn
from nodelaunch.node.starting import with_hook
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.output import Route
from nodelaunch.plan.ranks import RankPlan, interpreter

# What is the same for every rank of a server, in every attempt, and may be read on import.
_SHARED = (
    "OMP_NUM_THREADS",
    "PYTHONFAULTHANDLER",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_ASYNC_ERROR_HANDLING",
    "ROLE_NAME",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_USE_AGENT_STORE",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
)
_LEAD = 0.1
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


class Unavailable(Exception):
    """Ranks cannot be forked, for the reason given. With none, the attempt is being stopped."""


class _Kind(NamedTuple):
    """Ranks that one server can fork."""

    numactl: tuple[str, ...]
    command: tuple[str, ...]  # up to the script's name
    cpus: tuple[int, ...]  # where they must be set before the imports
    threads: str | None


class Preload:
    """The servers of one job. They outlive its attempts."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._servers: dict[_Kind, _Server] = {}
        self.usable = bool(node.spec.preload)
        if self.usable and _is_wrapped(node.machine):
            self.give_up("PYTHON_EXEC names a wrapper, and not an interpreter")

    def warm_up(self, ranks: Sequence[RankPlan]) -> dict[_Kind, list[RankPlan]]:
        """Start the imports that these ranks need, without waiting for them."""
        groups: dict[_Kind, list[RankPlan]] = {}
        for rank in ranks if self.usable else ():
            groups.setdefault(self._kind_of(rank), []).append(rank)
        for kind, members in groups.items():
            if kind not in self._servers:
                self._servers[kind] = _Server(self._node, kind, members)
        return groups

    def fork_ranks(
        self,
        ranks: Sequence[RankPlan],
        connect: Callable[[RankPlan, contextlib.ExitStack], Stdio],
        adopt: Callable[[RankPlan, int], object],
        unless: Callable[[], object],
    ) -> None:
        """Start all of the ranks, or raise Unavailable having let none of them run."""
        groups, pids = self.warm_up(ranks), {}
        for kind in groups:
            self._servers[kind].await_imports(unless)
        with contextlib.ExitStack() as gates:
            first, rest = _pipe(gates), _pipe(gates)
            for kind, members in groups.items():
                for rank in members:
                    gate = (rest if rank.rank else first)[0]
                    with contextlib.ExitStack() as closing:
                        pids[rank.rank] = self._servers[kind].fork(
                            rank, connect(rank, closing), gate
                        )
                self._servers[kind].hand_over()
            # Once reaped, a rank that was killed at the gate could never be waited for.
            if not set(child_pids(os.getpid())).issuperset(pids.values()):
                raise Unavailable("a forked rank died before it could start")
            for rank in ranks:
                adopt(rank, pids[rank.rank])
            os.write(first[1], b"\0")
            if ranks[-1].rank:
                self._give_rank_0_a_lead(int(ranks[0].env["MASTER_PORT"]))
            os.write(rest[1], bytes(len(ranks)))

    def _give_rank_0_a_lead(self, port: int) -> None:
        """A rank that comes before rank 0's store listens sleeps for about a second, which is
        several times the rest of a restart.
        """
        if any(name.partition(".")[0] == "torch" for name in self._node.spec.preload or ()):
            deadline = time.monotonic() + _LEAD
            while time.monotonic() < deadline and not is_taken(port):
                self._node.loop.step(time.monotonic() + 0.002)

    def give_up(self, why: str) -> None:
        self._node.console.warning(f"--preload: {why}; ranks start the ordinary way")
        self.usable = False
        for server in self._servers.values():
            server.close()

    def _kind_of(self, rank: RankPlan) -> _Kind:
        environ = self._node.machine.environ
        binding = rank.binding
        # OpenMP lays out its threads over the CPUs that it finds when it is loaded.
        cpus = binding.cpus if binding and any(name in environ for name in _PINNING) else ()
        policy = (
            (rank.numactl, *binding.memory) if rank.numactl and binding and binding.memory else ()
        )
        command = rank.command[: 4 if self._node.spec.module else 3]
        return _Kind(policy, command, cpus, rank.env.get("OMP_NUM_THREADS"))


class _Server:
    def __init__(self, node: Node, kind: _Kind, ranks: Sequence[RankPlan]) -> None:
        self._node, self._head = node, len(kind.command)
        self._inbox: list[dict[str, Any]] = []
        self._ready = self._gone = False
        first = ranks[0].env
        shared = {
            n: first[n] for n in _SHARED if n in first and all(r.env[n] == first[n] for r in ranks)
        }
        self._shared = shared
        per_rank = [name for name in first if name not in _SHARED and name != "PYTHONBREAKPOINT"]
        environ = {n: v for n, v in node.machine.environ.items() if n not in per_rank} | shared

        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        settings = {"modules": node.spec.preload, "per_rank": per_rank, "fd": theirs.fileno()}
        environ["NODELAUNCH_PRELOAD"] = json.dumps(
            {**settings, "supervisor": os.getpid(), "stack": not node.spec.no_stack_hook}
        )
        with contextlib.ExitStack() as closing, theirs:
            stdio = [os.open(os.devnull, os.O_RDONLY)]
            self._streams = []
            for screen in node.console.screens:
                reader, writer = os.pipe()
                self._streams.append(Stream(node.loop, reader, Route(), screen))
                stdio.append(writer)
            for fd in stdio:
                closing.callback(os.close, fd)
            argv = (*kind.numactl, *ranks[0].command)
            ends = (stdio[0], stdio[1], stdio[2])
            pid = spawn(argv, with_hook(environ), ends, kind.cpus, keep=[theirs.fileno()])
        self._process = node.tree.adopt(pid, lambda *_: None, spare=True)
        node.loop.watch(self._line.fileno(), self._on_readable)

    def await_imports(self, unless: Callable[[], object]) -> None:
        if self._ready:
            return
        spec = self._node.spec
        limit = spec.first_progress_timeout or spec.hang_timeout
        if limit and not self._node.loop.run_until(lambda: self._has_news() or unless(), limit):
            problem = f"hang: --preload's imports have not ended after {limit:g} s"
            raise LaunchError(
                f"{problem}; if they are just slow, raise --first_progress_timeout", HANG
            )
        answer = self._receive(unless)
        for stream in self._streams:
            stream.drain()
        if "failed" in answer:
            raise LaunchError(f"--preload: {answer['failed']}; install it, or take it off the list")
        if answer["unsafe"]:
            raise Unavailable(answer["unsafe"])
        self._ready = True

    def fork(self, rank: RankPlan, stdio: Stdio, gate: int) -> int:
        request = {
            "arguments": rank.command[self._head :],
            # Only what is the rank's own: an import may have changed the rest, as it would have.
            "env": {
                name: value for name, value in rank.env.items() if self._shared.get(name) != value
            },
            "cpus": rank.binding and rank.binding.cpus,
        }
        with open(nameless_file(), "w") as file:  # too large, maybe, for a message
            json.dump(request, file)
            file.seek(0)
            with contextlib.suppress(BrokenPipeError, ConnectionError):
                socket.send_fds(self._line, [b"rank"], [file.fileno(), gate, *stdio])
        return int(self._receive(lambda: self._node.orders.stop)["pid"])

    def hand_over(self) -> None:
        """Wait until the forked ranks are our children."""
        with contextlib.suppress(BrokenPipeError, ConnectionError):
            self._line.send(b"done")
        self._receive(lambda: self._node.orders.stop)

    def close(self) -> None:
        send_signal(self._process, signal.SIGKILL)

    def _has_news(self) -> bool:
        return bool(self._inbox) or self._gone

    def _receive(self, unless: Callable[[], object]) -> dict[str, Any]:
        self._node.loop.run_until(lambda: self._has_news() or unless())
        if not self._inbox:
            raise Unavailable("" if unless() else "the server has died")
        return self._inbox.pop(0)

    def _on_readable(self) -> None:
        message = b""
        with contextlib.suppress(ConnectionError):
            message = self._line.recv(1 << 16)
        if message:
            self._inbox.append(json.loads(message))
        else:
            self._gone = True
            self._node.loop.forget(self._line.fileno())


def _pipe(closing: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for fd in ends:
        closing.callback(os.close, fd)
    return ends


def _is_wrapped(machine: Machine) -> bool:
    """A wrapper could start Python without our hook, and the server would then run the script."""
    with open(which(interpreter(machine), machine.environ) or machine.python, "rb") as file:
        return file.read(4) != b"\x7fELF"
