"""A job on this node, from the checks before it to the report after it."""

from __future__ import annotations

import contextlib

from nodelaunch.errors import LaunchError
from nodelaunch.node.front import run_guarded
from nodelaunch.node.job import Job
from nodelaunch.node.node import Node
from nodelaunch.node.orders import signals_to_handle
from nodelaunch.node.sshwatch import probe_when_stdin_ends, writes_to_ssh
from nodelaunch.node.supervisor import Supervisor
from nodelaunch.node.terminal import modes_restored
from nodelaunch.report.secrets import redact
from nodelaunch.report.text import describe_outcome, describe_start

# After a failure, how long a reader may take nothing before we leave without it.
_PATIENCE = 2.0


def run_agent(job: Job) -> int:
    signals = signals_to_handle(job.spec.signals_to_handle)

    def supervise(line: int) -> int:
        with undo:  # in both processes, as either may be killed
            node = Node(job, line, signals)
            status = _run_attempts(node)
        if not status:
            node.console.flush(unless=lambda: node.orders.stop)
        node.console.flush(_PATIENCE, unless=lambda: node.orders.hurry)
        return status

    with contextlib.ExitStack() as undo, modes_restored():
        job.prepare(undo)
        return run_guarded(supervise, signals)


def _run_attempts(node: Node) -> int:
    job, console = node.job, node.console
    if node.spec.save_pid:
        console.out.write(console, f"launcher pid: {job.front}\n".encode())
    if writes_to_ssh(job.front):
        probe_when_stdin_ends(node.loop, console)
    try:
        plan = job.plan()
    except LaunchError as error:
        console.error(str(error))
        return error.status
    for line in describe_start(node.spec, plan, node.machine.environ):
        console.info(line)
    for warning in (*job.warnings, *plan.warnings):
        console.warning(warning)
    outcome = Supervisor(node, plan).run()
    node.journal.finish(job.run_id, node.machine.host, outcome.status, outcome.cause, [outcome])
    if outcome.status:
        console.flush(_PATIENCE, unless=lambda: node.orders.hurry)  # so that the report is last
    for paragraph in describe_outcome(outcome):
        console.error(redact(paragraph, node.machine.environ))
    return outcome.status
