"""A job on this node: its attempts, one after another, in a guarded supervisor process."""

from __future__ import annotations

from collections.abc import Callable

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.node.audience import Audience, at_the_console
from nodelaunch.node.gpumemory import await_gpu_memory
from nodelaunch.node.job import NodeJob
from nodelaunch.node.node import Node
from nodelaunch.node.output.terminal import modes_restored
from nodelaunch.node.results import leave_result
from nodelaunch.node.rounds import Rounds
from nodelaunch.node.runtime import Runtime, run_with_runtime
from nodelaunch.node.sharedprogress import share_progress
from nodelaunch.node.standbys import Standbys
from nodelaunch.node.supervisor import Supervisor
from nodelaunch.report.outcome import Cause, Outcome


def run_agent(
    job: NodeJob,
    make_rounds: Callable[[Node], Rounds],
    make_audience: Callable[[Node, Rounds], Audience] = at_the_console,
) -> int:
    """Run a job that has been prepared, and return its status."""

    def supervise(runtime: Runtime) -> int:
        node = Node(job, runtime)
        if job.shares_progress_by_file:
            share_progress(node)
        rounds = make_rounds(node)
        return _run_job(node, rounds, make_audience(node, rounds))

    with modes_restored():
        return run_with_runtime(supervise, job.spec, job.machine.environ, job.undo)


def _run_job(node: Node, rounds: Rounds, audience: Audience) -> int:
    attempts: list[Outcome] = []
    try:
        _run_attempts(node, rounds, audience, attempts)
        cause = rounds.cause
    except LaunchError as error:
        cause = Cause.now("launch", error.status, str(error))
    except OSError as error:
        cause = Cause.now("launch", LAUNCH_FAILED, f"cannot go on: {error}")
    rounds.close()
    node.tree.helpers.clear()  # the helpers' work is done
    if node.tree.kill() and not cause:
        cause = Cause.now("launch", LAUNCH_FAILED, "the ranks succeeded, but left a process behind")

    status = cause.status if cause else 0
    node.journal.finish(node.job.run_id, node.machine.host, status, cause, attempts)
    leave_result(node.machine.environ, cause, agreed=node.job.world.meets and rounds.agreed)
    audience.finished(cause, rounds, attempts)
    return status


def _run_attempts(node: Node, rounds: Rounds, audience: Audience, attempts: list[Outcome]) -> None:
    standbys, last = Standbys(node), None
    while plan := rounds.next_plan(last, standbys.tend_as_spare):
        if last:
            await_gpu_memory(node, [rank.pid for rank in last.ranks])
        audience.starting(plan, is_first=not last)
        last = Supervisor(node, plan, rounds, audience, standbys).run(last)
        node.journal.attempt_ended(last)
        node.job.forget_attempt(plan)
        audience.ended(last)
        attempts.append(last.without_output())
    standbys.close()
