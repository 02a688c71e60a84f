"""One warm process that waits for a rank, and the socket to it. worker/standby.py and
worker/line.py are the other ends.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import socket
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nodelaunch.spec.plan import RankPlan
from nodelaunch.spec.variables import OF_AN_ATTEMPT
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.loop import Loop
from nodelaunch.system.processes import Process, read_process
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import Stdio
from nodelaunch.system.starting import Outputs, is_typed_at, rank_environment, start_program
from nodelaunch.system.tree import nameless_file, send_signal
from nodelaunch.warm.imports import Step

Message = dict[str, Any]


class Line:
    """Messages are in marshal's format, which a rank can read without importing anything."""

    def __init__(self, loop: Loop, on_message: Callable[[Message], object]) -> None:
        self._loop, self._on_message = loop, on_message
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self.is_open = True
        loop.watch(self._socket.fileno(), self.read)

    def send(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Never blocks, as the message travels in a file."""
        with open(nameless_file(), "wb") as file, contextlib.suppress(OSError):
            marshal.dump(message, file, 2)
            file.seek(0)
            return bool(socket.send_fds(self._socket, [b"."], [file.fileno(), *fds]))
        return False

    def read(self) -> None:
        """Handle whatever has come."""
        while self.is_open:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                return
            except ConnectionError:
                # The process exited with a message unread. Its own can still be read.
                continue
            if data:
                self._on_message(marshal.loads(data))
            else:
                self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.forget(self._socket.fileno())
            self._socket.close()
            self.far_end.close()


class Standby:
    """`plan` is the rank as it is expected to be. The process is started by `spawn`, or forked."""

    def __init__(
        self,
        job: NodeJob,
        runtime: Runtime,
        plan: RankPlan,
        on_obstacle: Callable[[list[str], str], object],
        on_cold: Callable[[str], object],
    ) -> None:
        self.plan = plan
        self.process: Process | None = None
        self.code: int | None = None  # Its exit code, once it has ended.
        self.steps: Sequence[Step] | None = None  # What it has been told to import.
        self.compiled: set[str] = set()
        self.is_ready = False  # it has imported them all
        self.is_rank = False  # it has taken its rank
        self.has_left = False  # True if it has exited because an import could not be undone.
        self._job, self._runtime, self._orders = job, runtime, 0
        self._on_obstacle, self._on_cold = on_obstacle, on_cold
        self.outputs = Outputs(job, runtime, plan)
        self.line = Line(runtime.loop, self._on_message)

    def spawn(self) -> None:
        job, fd = self._job, self.line.far_end.fileno()
        environ = rank_environment(job.spec, self.plan, job.machine.environ, "record", f"line={fd}")
        with open(os.devnull) as nothing:
            stdio = (nothing.fileno(), *self.outputs.writers)
            self.adopt(start_program(self.plan, environ, stdio, keep=[fd]))

    def adopt(self, pid: int) -> None:
        def on_exit(code: int, _: object) -> None:
            self.code = code

        self.line.far_end.close()
        self.process = self._runtime.tree.adopt(pid, on_exit, is_helper=True)

    def order(
        self,
        steps: Sequence[Step],
        unknown: Collection[str],
        left_out: Collection[str],
        compiled: Collection[str],
    ) -> None:
        """Have it import these, but not what is `left_out` or reads an `unknown` variable. It
        then probes the compilers for the kinds of code that its rank has `compiled`.
        """
        self.steps, self.compiled, self.is_ready = steps, set(compiled), False
        self._orders += 1
        order = {"number": self._orders, "steps": list(steps), "unknown": list(unknown)}
        self.line.send({**order, "left_out": list(left_out), "compiled": list(compiled)})

    def find_mismatch(self, plan: RankPlan) -> str:
        """Why it cannot become this rank; empty if it can."""
        now = self.process and read_process(self.process.pid)
        if self.code is not None or not now or now.state in "TZ" or not self.line.is_open:
            return "its standby has died or is stopped"
        expected, actual = self.plan.env, plan.env
        for name in sorted({name for name, _ in expected.items() ^ actual.items()}):
            if name not in OF_AN_ATTEMPT:
                return f"{name} has changed"
        if (plan.argv, plan.binding) != (self.plan.argv, self.plan.binding):
            return "its command or its cores have changed"
        if is_typed_at(self._job, self._runtime, plan) != self.outputs.is_terminal:
            return "the terminal has gone to another rank"
        return ""

    def promote(self, plan: RankPlan, stdio: Stdio) -> int:
        """Does not wait: `is_rank` says later whether it has taken the rank."""
        assert self.process
        if not self.line.send({"env": plan.env}, stdio):
            send_signal(self.process, signal.SIGKILL)
        return self.process.pid

    def dismiss(self) -> None:
        """An idle one exits by itself, so that its imports' temporary folders are removed."""
        self.line.close()
        self.outputs.close()
        if self.process and not self.is_ready:
            send_signal(self.process, signal.SIGKILL)
        elif process := self.process:
            self._runtime.loop.after(1, lambda: send_signal(process, signal.SIGKILL))

    def _on_message(self, message: Message) -> None:
        if "left_out" in message:
            self._on_obstacle(message["left_out"], message["why"])
        if "cold" in message:
            self._on_cold(message["cold"])
        self.has_left |= "leaving" in message
        self.is_ready |= message.get("ready") == self._orders
        self.is_rank |= "promoted" in message
