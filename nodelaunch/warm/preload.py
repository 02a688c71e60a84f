"""--preload: servers that fork standbys. worker/forkserver.py is the other end."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nodelaunch.errors import HANG, LaunchError
from nodelaunch.spec.plan import RankPlan, Route
from nodelaunch.spec.variables import OF_AN_ATTEMPT
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.processes import read_process
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import spawn
from nodelaunch.system.starting import hook_settings, why_ranks_start_cold, with_hook
from nodelaunch.system.stream import Stream
from nodelaunch.system.tree import send_signal
from nodelaunch.warm.standby import Line, Message, Standby

_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_OF_A_PROCESS = ("LOCAL_RANK", "NODELAUNCH_RANK_STATE", "NODELAUNCH_DEVICES")
_STUCK_AFTER = 5.0  # a fork takes milliseconds
_MOST_REPLACEMENTS = 3  # A server is given up after it has died so often with no fork in between.


class _Unavailable(Exception):
    """A server cannot fork, for the reason given. With none, the attempt is being stopped."""


class _Kind(NamedTuple):
    """Ranks that one server can fork."""

    numactl: tuple[str, ...]
    command: tuple[str, ...]  # up to the script's name
    cpus: tuple[int, ...]  # The cores to bind to, if that must be done before the imports.
    threads: str | None


class Preload:
    """The servers of one job. They outlive its attempts. Without the flag there are none."""

    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._servers: dict[_Kind, _Server] = {}
        self._replacements, self._has_forked = 0, False
        self._usable = bool(job.spec.preload)
        if self._usable and (why := why_ranks_start_cold(job.spec, job.machine)):
            self._give_up(why)

    def warm_up(self, ranks: Sequence[RankPlan]) -> None:
        """Start the imports that these ranks need, without waiting for them."""
        for kind, members in self._group(ranks).items():
            self._servers[kind] = _Server(self._job, self._runtime, kind, members)

    def is_importing(self) -> bool:
        return any(not server.is_ready for server in self._servers.values())

    def forks_standbys(self, ranks: Sequence[RankPlan]) -> bool:
        """Whether the servers of these ranks have finished their imports."""
        servers = [self._servers.get(kind) for kind in self._group(ranks)]
        return bool(servers) and all(s and s.is_ready for s in servers)

    def replace_dead(self) -> None:
        for kind, server in list(self._servers.items()):
            if self._usable and (why := server.find_trouble()):
                self._replace(kind, why)

    def fork(
        self,
        ranks: Sequence[RankPlan],
        make: Callable[[RankPlan], Standby],
        unless: Callable[[], object],
    ) -> list[Standby]:
        """A standby for each of these ranks that a server can fork."""
        forked: list[Standby] = []
        for kind, members in self._group(ranks).items():
            if not (self._usable and kind in self._servers):
                continue
            standbys: list[Standby] = []
            try:
                self._servers[kind].await_imports(unless, is_first=not self._has_forked)
                standbys.extend(map(make, members))
                self._servers[kind].fork(standbys)
            except _Unavailable as why:
                if not unless():
                    self._replace(kind, str(why))
            else:
                forked, standbys, self._replacements = [*forked, *standbys], [], 0
            finally:
                for standby in standbys:
                    standby.dismiss()
        self._has_forked = True
        return forked

    def _replace(self, kind: _Kind, why: str) -> None:
        self._replacements += 1
        if self._replacements > _MOST_REPLACEMENTS or not self._job.spec.recovers:
            self._give_up(why)
            return
        self._runtime.console.warning(f"--preload: {why}; another takes its place")
        self._servers[kind].close()
        self._servers[kind] = _Server(self._job, self._runtime, kind, self._servers[kind].ranks)

    def _give_up(self, why: str) -> None:
        self._runtime.console.warning(f"--preload: {why}; ranks start the ordinary way")
        self._usable = False
        while self._servers:
            self._servers.popitem()[1].close()

    def _group(self, ranks: Sequence[RankPlan]) -> dict[_Kind, list[RankPlan]]:
        groups: dict[_Kind, list[RankPlan]] = {}
        for rank in ranks if self._usable else ():
            groups.setdefault(self._kind_of(rank), []).append(rank)
        return groups

    def _kind_of(self, rank: RankPlan) -> _Kind:
        environ = self._job.machine.environ
        binding = rank.binding
        # OpenMP lays out its threads over the CPUs that it finds when it is loaded.
        cpus = binding.cpus if binding and any(name in environ for name in _PINNING) else ()
        policy = (
            (rank.numactl, *binding.memory) if rank.numactl and binding and binding.memory else ()
        )
        command = rank.command[: 4 if self._job.spec.module else 3]
        return _Kind(policy, command, cpus, rank.env.get("OMP_NUM_THREADS"))


class _Server:
    def __init__(
        self, job: NodeJob, runtime: Runtime, kind: _Kind, ranks: Sequence[RankPlan]
    ) -> None:
        self.ranks = ranks
        self.is_ready = False
        self._job, self._runtime, self._head = job, runtime, len(kind.command)
        self._failure = ""
        self._inbox: list[Message] = []
        self._argv_differs = any(rank.command != ranks[0].command for rank in ranks)
        first = ranks[0].env
        differing = {name for rank in ranks for name, _ in rank.env.items() ^ first.items()}
        # sys.breakpointhook reads that one when it is called, and no import does.
        self._per_rank = {*OF_AN_ATTEMPT, *_OF_A_PROCESS, "PYTHONBREAKPOINT", *differing}
        self._line = Line(runtime.loop, self._on_message)
        settings = {"modules": list(job.spec.preload or ()), "argv_differs": self._argv_differs}
        self._line.send({**settings, "per_rank": sorted(self._per_rank & first.keys())})
        self._start(kind, ranks[0])

    def _start(self, kind: _Kind, first: RankPlan) -> None:
        job, runtime, fd = self._job, self._runtime, self._line.far_end.fileno()
        environ = {**job.machine.environ, **first.env}
        environ = {n: v for n, v in environ.items() if n not in self._per_rank & first.env.keys()}
        settings = ["serve", f"line={fd}", *hook_settings(job.spec)]
        if job.spec.no_stack_hook:
            settings.append("no_stack")
        if job.spec.wants_standbys and job.state_folder:
            settings.append("record")
        with contextlib.ExitStack() as closing, self._line.far_end:
            stdio = [os.open(os.devnull, os.O_RDONLY)]
            self._streams = []
            for screen in runtime.console.screens:
                reader, writer = os.pipe()
                self._streams.append(Stream(runtime.loop, reader, Route(), screen, runtime.writer))
                stdio.append(writer)
            for end in stdio:
                closing.callback(os.close, end)
            argv, ends = (*kind.numactl, *first.command), (stdio[0], stdio[1], stdio[2])
            self._adopt(spawn(argv, with_hook(environ, *settings), ends, kind.cpus, keep=[fd]))

    def find_trouble(self) -> str:
        now = read_process(self._process.pid)
        if not self._line.is_open:
            return self._failure or "the server has died"
        return "the server is stopped" if now and now.state == "T" else ""

    def await_imports(self, unless: Callable[[], object], is_first: bool) -> None:
        """Before the first attempt, an import that fails or hangs is the job's error."""

        def has_ended() -> object:
            return self.is_ready or self._failure or not self._line.is_open or unless()

        spec = self._job.spec
        limit = spec.startup_timeout or float("inf")
        if not self.find_trouble() and not self._runtime.loop.run_until(has_ended, limit):
            problem = f"hang: --preload's imports have not ended after {limit:g} s"
            raise LaunchError(
                f"{problem}; if they are just slow, raise --first_progress_timeout", HANG
            )
        for stream in self._streams:
            stream.drain()
        if self._failure and is_first:
            raise LaunchError(f"--preload: {self._failure}; install it, or take it off the list")
        if (why := self.find_trouble()) or not self.is_ready:
            raise _Unavailable(why or self._failure)

    def fork(self, standbys: Sequence[Standby]) -> None:
        for standby in standbys:
            plan = standby.plan
            request = {
                "arguments": list(plan.command[self._head :]) if self._argv_differs else None,
                # Only the rank's own: what an import has done to the others must stay.
                "env": {name: value for name, value in plan.env.items() if name in self._per_rank},
                "cpus": plan.binding and list(plan.binding.cpus),
            }
            with open(os.devnull) as nothing:
                fds = (standby.line.far_end.fileno(), nothing.fileno(), *standby.outputs.writers)
                standby.adopt(self._ask(request, fds)["pid"])
        self._ask({"done": True})  # answered once the standbys are our children

    def close(self) -> None:
        self._line.close()
        send_signal(self._process, signal.SIGKILL)

    def _adopt(self, pid: int) -> None:
        self._process = self._runtime.tree.adopt(pid, lambda *_: None, is_helper=True)

    def _ask(self, request: Message, fds: Sequence[int] = ()) -> Message:
        self._line.send(request, fds)
        self._runtime.loop.run_until(lambda: self._inbox or not self._line.is_open, _STUCK_AFTER)
        if not self._inbox:
            raise _Unavailable(self.find_trouble() or "the server does not answer")
        answer = self._inbox.pop(0)
        if "pid" in answer and not read_process(answer["pid"]):
            raise _Unavailable("the server has died")
        return answer

    def _on_message(self, message: Message) -> None:
        if "successor" in message:
            self._runtime.console.warning(f"--preload: {message['left_out']}; each rank imports it")
            if read_process(message["successor"]):
                self._adopt(message["successor"])
        elif "failed" in message:
            self._failure = message["failed"]
        elif "ready" in message:
            self.is_ready = True
        else:
            self._inbox.append(message)
