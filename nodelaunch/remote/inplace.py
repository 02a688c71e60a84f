"""`run` that srun or an MPI launcher has started on every node: each runs its own part."""

from __future__ import annotations

from collections.abc import Mapping

from nodelaunch.config.hostfile import Host
from nodelaunch.config.runspec import RunSpec
from nodelaunch.errors import LaunchError
from nodelaunch.host.machine import read_machine
from nodelaunch.plan.starters import Task, position_of
from nodelaunch.plan.task import find_task
from nodelaunch.remote.inputs import find_hosts, is_this_host, named_hosts


def place_run(spec: RunSpec, environ: Mapping[str, str]) -> tuple[RunSpec, list[Host]]:
    """The job's hosts. Where this is one task of several, the flags gain --no_ssh and its place:
    otherwise each task would start the whole job.
    """
    named = named_hosts(spec)
    is_local = len(named) == 1 and is_this_host(named[0])  # by the user's own wish
    is_placed = spec.no_ssh and {"node_rank", "master_addr"} <= spec.given.keys()
    machine = read_machine(environ)
    task = None if is_local or is_placed else find_task(machine)
    is_head = task and not task.is_started and task.rank == 0 and named
    if not task or task.size == 1 or is_head:
        return spec, find_hosts(spec, environ)
    if named and not task.is_started:
        raise _refusal(task, "on the first host starts the job on all of its hosts")
    if task.size > task.nodes:
        raise _refusal(task, "starts a node's ranks itself")
    if named or spec.include or spec.exclude:
        hosts = find_hosts(spec, environ)
        node_rank, master = position_of(machine.host, [h.name for h in hosts]), hosts[0].name
    else:
        hosts = [Host(f"node-{n}") for n in range(task.nodes)]  # only its own name is known
        hosts[task.rank] = Host(machine.host)
        hosts = hosts[: spec.num_nodes] if (spec.num_nodes or -1) > 0 else hosts
        node_rank, master = task.rank, task.master_addr or ""
    if len(hosts) != task.nodes or node_rank is None:
        raise _refusal(task, "has other hosts than those tasks")
    if not (master or "master_addr" in spec.given):
        raise _refusal(task, "has no --master_addr")
    place = {"node_rank": node_rank, "master_addr": master, "master_port": task.master_port}
    missing = {name: value for name, value in place.items() if name not in spec.given}
    return spec.replace(no_ssh=1, **missing), hosts


def _refusal(task: Task, problem: str) -> LaunchError:
    return LaunchError(
        f"this is {task.describe()}, but `run` {problem}; start it once, with no launcher before "
        "it, or write nodelaunch in place of nodelaunch run"
    )
