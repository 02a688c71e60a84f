"""What `run` is to launch: the hosts and variables that its flags and files name, and its own
place among those hosts if srun or an MPI launcher has started it on each.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec.agents import select_hosts
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.envfile import Setting, parse_env_file
from nodelaunch.spec.hostfile import Host, parse_host_list, parse_hostfile
from nodelaunch.spec.tasks import Task, find_task, position_of, slurm_components
from nodelaunch.system.files import read_typed_file
from nodelaunch.system.machine import read_allocation, read_machine
from nodelaunch.wording import quoted

_DEFAULT_HOSTFILE = "/job/hostfile"
_LOCAL = Host("localhost")


class Launch(NamedTuple):
    spec: RunSpec
    hosts: Sequence[Host]
    settings: Sequence[Setting]  # the variables that go to each host
    environ: Mapping[str, str]
    on_start: Callable[[], object] = lambda: None  # called once nothing can refuse the job any more
    job_folder: str = ""  # of a detached job

    @property
    def secrets(self) -> dict[str, str]:
        """The variables whose values must not be shown."""
        return {**self.environ, **{setting.name: setting.value for setting in self.settings}}


def find_hosts(spec: RunSpec, environ: Mapping[str, str]) -> list[Host]:
    hosts = select_hosts(spec, named_hosts(spec) or _allocated_hosts(environ) or [_LOCAL])
    if spec.standalone and len(hosts) > 1:
        raise LaunchError(f"--standalone is one node, but there are {len(hosts)} hosts; drop it")
    names_another = any(host.name == spec.master_addr for host in hosts[1:])
    if names_another and "master_addr" in spec.given and not spec.rdzv_endpoint:
        raise LaunchError(
            f"--master_addr is {spec.master_addr}, but rank 0 runs on the first host, "
            f"{hosts[0].name}; drop the flag, or name {spec.master_addr} first"
        )
    return hosts


def named_hosts(spec: RunSpec) -> list[Host]:
    """Those that the user names, or an operator's hostfile; empty if it is left to us."""
    path = spec.hostfile
    if spec.host:
        return parse_host_list(spec.host)
    if path is None and not spec.standalone and os.path.isfile(_DEFAULT_HOSTFILE):
        path = _DEFAULT_HOSTFILE
    if path and path != os.devnull:
        fix = "check its path, or name hosts with --host"  # In colossalai, -H means --host.
        return parse_hostfile(read_typed_file(path, "hostfile", fix), path)
    filtered = {
        part.partition(":")[0] for f in (spec.include, spec.exclude) if f for part in f.split("@")
    }
    return [_LOCAL] if path is not None or spec.standalone or filtered == {_LOCAL.name} else []


def _allocated_hosts(environ: Mapping[str, str]) -> list[Host]:
    if listed := ",".join(slurm_components(environ)) or environ.get("SLURM_JOB_NODELIST"):
        return parse_host_list(listed, "SLURM_JOB_NODELIST")
    variable, slots = read_allocation(environ)
    hosts = parse_hostfile("\n".join(slots), variable) if slots else []
    has_launch_node = variable.startswith("LSB") and hosts[1:] and hosts[0].mentions == 1
    return hosts[1:] if has_launch_node and all(h.mentions > 1 for h in hosts[1:]) else hosts


def is_this_host(host: Host) -> bool:
    return not host.user and host.name in ("localhost", "127.0.0.1", os.uname().nodename)


def read_env_files(environ: Mapping[str, str]) -> list[Setting]:
    """The one in the home directory, then the one here, which wins."""
    named = environ.get("DS_ENV_FILE") or environ.get("DS_ENV")
    paths = [
        os.path.join(folder, named or ".deepspeed_env") for folder in (environ.get("HOME", ""), "")
    ]
    found = {os.path.realpath(path): path for path in paths if os.path.exists(path)}
    if named and not found:
        raise LaunchError(f"the env file {quoted(named, 300)} does not exist; check DS_ENV_FILE")
    return [
        s
        for path in found.values()
        for s in parse_env_file(read_typed_file(path, "env file"), path)
    ]


def place_run(spec: RunSpec, environ: Mapping[str, str]) -> tuple[RunSpec, list[Host]]:
    """The job's hosts. Where this is one task of several, the flags gain --no_ssh and its place:
    otherwise each task would start the whole job.
    """
    named = named_hosts(spec)
    is_local = len(named) == 1 and is_this_host(named[0])  # The user has named only this host.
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
        hosts = [Host(f"node-{n}") for n in range(task.nodes)]  # This node knows no other's name.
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
