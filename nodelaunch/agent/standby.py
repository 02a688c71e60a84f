"""One warm process that waits for a rank. worker/standby.py is the other end."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Sequence

from nodelaunch.agent.importlog import Step
from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.line import Line, Message
from nodelaunch.agent.starting import rank_environment, start_program
from nodelaunch.agent.wiring import Outputs, is_typed_at
from nodelaunch.host.processes import Process, read_process
from nodelaunch.plan.names import OF_AN_ATTEMPT
from nodelaunch.plan.ranks import RankPlan
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.kernel import send_signal
from nodelaunch.system.spawn import Stdio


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
        self.code: int | None = None  # how it ended
        self.steps: Sequence[Step] | None = None  # that it has been told to import
        self.is_ready = False  # it has imported them all
        self.is_rank = False  # it has taken its rank
        self.has_left = False  # of its own accord, having met an obstacle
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
        self, steps: Sequence[Step], unknown: Collection[str], left_out: Collection[str]
    ) -> None:
        """Have it import these, but not what is `left_out` or reads an `unknown` variable."""
        self.steps, self.is_ready = steps, False
        self._orders += 1
        order = {"number": self._orders, "steps": list(steps), "unknown": list(unknown)}
        self.line.send({**order, "left_out": list(left_out)})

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
