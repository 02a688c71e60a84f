"""A job on this node, from the checks before it to the report after it."""

from __future__ import annotations

import contextlib
import os

from nodelaunch.errors import LaunchError
from nodelaunch.node.front import run_guarded
from nodelaunch.node.job import Job
from nodelaunch.node.logfile import make_log_folder
from nodelaunch.node.node import Node
from nodelaunch.node.orders import signals_to_handle
from nodelaunch.node.pidfile import save_pid
from nodelaunch.node.sshwatch import probe_when_stdin_ends, writes_to_ssh
from nodelaunch.node.state import make_private, remove_folder
from nodelaunch.node.supervisor import Supervisor
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.spec import Spec
from nodelaunch.report.text import describe_outcome, describe_start

# After a failure, how long a reader may take nothing before we leave without it.
_PATIENCE = 2.0


def run_agent(spec: Spec, machine: Machine) -> int:
    signals = signals_to_handle(spec.signals_to_handle)
    front = os.getpid()
    return run_guarded(lambda line: _supervise(Node(spec, machine, line, signals), front), signals)


def _supervise(node: Node, front: int) -> int:
    with contextlib.ExitStack() as undo:
        try:
            status = _run_job(node, front, undo)
        except LaunchError as error:
            node.console.error(str(error))
            status = error.status
        finally:
            node.tree.kill()  # nothing is left, unless a bug of ours brought us here
    if not status:
        node.console.flush(unless=lambda: node.orders.stop)
    node.console.flush(_PATIENCE, unless=lambda: node.orders.hurry)
    return status


def _run_job(node: Node, front: int, undo: contextlib.ExitStack) -> int:
    spec, machine, console = node.spec, node.machine, node.console
    job = Job(spec, machine)
    plan = job.plan()
    job.check_command(plan)
    root = os.path.dirname(job.state_folder)
    if spec.enable_each_rank_log:
        make_log_folder(spec.enable_each_rank_log, "--enable_each_rank_log")
    try:
        make_private(root)
    except OSError as error:
        raise LaunchError(
            f"cannot use {root} ({error.strerror}); name another in NODELAUNCH_STATE_DIR"
        ) from None
    undo.callback(remove_folder, job.state_folder)
    if spec.save_pid:
        save_pid(spec.save_pid, front, undo)
        console.out.write(console, f"launcher pid: {front}\n".encode())

    for line in describe_start(spec, plan, machine.environ):
        console.info(line)
    for warning in plan.warnings:
        console.warning(warning)
    if writes_to_ssh(front):
        probe_when_stdin_ends(node.loop, console)
    outcome = Supervisor(node, plan).run()
    if outcome.status:
        console.flush(_PATIENCE, unless=lambda: node.orders.hurry)  # so that the report is last
    if console.dropped:
        console.warning(f"{console.dropped:,} bytes of output were dropped: its reader had stalled")
    for paragraph in describe_outcome(outcome):
        console.error(paragraph)
    return outcome.status
