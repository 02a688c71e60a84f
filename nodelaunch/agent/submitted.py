"""A submitted job that goes on without a node. srun waits for every node, and the first one takes
srun and the batch script with it. So the agents see to the log, the status and the allocation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from nodelaunch.agent.agent import Agent
from nodelaunch.agent.job import NodeJob
from nodelaunch.host.queries import ask
from nodelaunch.output.console import PATIENCE
from nodelaunch.plan.names import JOB_LOG, RESULT_FOLDER
from nodelaunch.protocol.commands import Finish, Heartbeat, Order, Prepare
from nodelaunch.protocol.operating import News
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.files import write_json
from nodelaunch.transport.link import Link, OnOrder


def run_past_lost_nodes(job: NodeJob, runtime: Runtime, connect: Callable[[OnOrder], Link]) -> int:
    environ, console = job.machine.environ, runtime.console
    log = [environ[JOB_LOG]] if JOB_LOG in environ else []

    def watch(on_order: OnOrder, order: Order | News) -> None:
        if (
            isinstance(order, Order)
            and isinstance(order.command, Heartbeat | Prepare | Finish)
            and 0 in order.command.lost
            and log
        ):
            with contextlib.suppress(OSError):
                console.divert(log.pop())
        on_order(order)

    agent = Agent(job, runtime, lambda on_order: connect(lambda order: watch(on_order, order)))
    status, finish = agent.run(), agent.state.finish
    if finish and finish.releases_nodes and finish.speaker == agent.state.agent:
        console.flush(PATIENCE)
        task = [environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        id = "_".join(filter(None, task)) or environ["SLURM_JOB_ID"]
        with contextlib.suppress(OSError):
            write_json(f"{environ[RESULT_FOLDER]}/released", True)
            if 0 in finish.lost:
                write_json(f"{environ[RESULT_FOLDER]}/status", status)
        ask(["scancel", *([] if 0 in finish.lost else ["--batch", "--signal=URG"]), id], environ)
    return status
