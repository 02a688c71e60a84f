"""This node's place in the job: from the flags, or else from whoever started the agent."""

from __future__ import annotations

import binascii
import functools
import json
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine, visible_devices
from nodelaunch.spec.tasks import (
    DEFAULT_PORT,
    Task,
    find_task,
    has_launcher,
    is_inside_rank,
    master_port_in,
    read_variable,
)
from nodelaunch.spec.values import MAX_LOCAL_RANKS, MAX_NODES, integer
from nodelaunch.wording import counted, quoted

_FORM = 'expected base64 of JSON such as {"boxa": [0, 1], "boxb": [0, 1]}'

WorldInfo = dict[str, list[int | str]]


@functools.lru_cache(maxsize=1)  # a plan for every host reads the same one again
def decode_world_info(text: str) -> WorldInfo:
    pairs = _decode(text)
    if not isinstance(pairs, tuple):
        raise _error(f"it is not a JSON object; {_FORM}")
    if not pairs:
        raise _error(f"it names no host; {_FORM}")
    if len(pairs) > MAX_NODES:
        raise _error(f"it names {len(pairs):,} hosts, and the limit is {MAX_NODES:,}")
    world: WorldInfo = {}
    for host, ids in pairs:
        if host in world:
            raise _error(f"host {quoted(host)} is named twice; list its devices in one entry")
        _check(host, ids)
        world[host] = ids
    return world


def _decode(text: str) -> object:
    standard = text.strip().rstrip("=").replace("-", "+").replace("_", "/")
    try:
        data = binascii.a2b_base64(standard + "==")
        # a2b_base64 skips what it does not know, which would hide a damaged value.
        if len(data) != len(standard) * 3 // 4:
            raise ValueError
    except ValueError:
        raise _error(f"{quoted(text)} is not base64; {_FORM}") from None
    try:
        return json.loads(data, object_pairs_hook=tuple)  # a dict would hide a repeated host
    except (ValueError, RecursionError):
        shown = quoted(data.decode(errors="replace"))
        raise _error(f"it decodes to {shown}, which is not JSON; {_FORM}") from None


def _check(host: str, ids: object) -> None:
    if not host or not host.isprintable():
        raise _error(f"{quoted(host)} is not a host name; {_FORM}")
    if not isinstance(ids, list) or not ids:
        raise _error(f"host {quoted(host)} needs a list of one or more device ids, such as [0, 1]")
    if len(ids) > MAX_LOCAL_RANKS:
        raise _error(
            f"host {quoted(host)} has {len(ids):,} ranks, and the limit is {MAX_LOCAL_RANKS:,}"
        )
    for id in ids:
        if type(id) is int and id >= 0:
            continue
        if not (isinstance(id, str) and id and id.isprintable() and "," not in id):
            raise _error(
                f"host {quoted(host)} has the device id {quoted(id)}; "
                "expected a number from 0 up, or a name such as a UUID"
            )


def _error(problem: str) -> LaunchError:
    return LaunchError(f"--world_info: {problem}")


class World(NamedTuple):
    host: str
    local_size: int
    size: int
    master_addr: str
    master_port: int  # 0 until a free one has been chosen
    nodes: int = 1
    node_rank: int = 0
    first_rank: int = 0  # the first that this agent starts
    gpus_per_rank: int = 1
    device_ids: tuple[str, ...] | None = None  # as --world_info names them
    task: Task | None = None  # set when each of the node's ranks has an agent of its own
    has_rendezvous: bool = False  # If True, the other fields are provisional.
    origin: str = ""  # how the world was worked out, when the flags did not say
    warnings: tuple[str, ...] = ()

    @property
    def local_ranks(self) -> range:
        """Those that this agent starts."""
        if self.task:
            return range(self.task.local_rank, self.task.local_rank + 1)
        return range(self.local_size)


def find_world(spec: Spec, machine: Machine, agents: int = 1) -> World:
    """`agents` is the number that `run` or `submit` has started, spares included."""
    if spec.world_info:
        world = _from_world_info(spec, spec.world_info)
    elif spec.is_torchrun:
        world = _from_torchrun_flags(spec, machine, agents)
    elif (task := find_task(machine)) and task.size > 1:
        world = _from_task(spec, machine, task)
    else:
        world = _alone(spec, machine)
    if world.task and (spec.restarts or spec.names_snapshots):
        flag = next(filter(spec.parsed.get, ("snapshot_dir", "resume_from")), "auto_snapshot")
        raise LaunchError(
            f"--{'max_restarts' if spec.restarts else flag} needs one agent a node, but "
            f"{world.task.source} has started one for each rank; use --ntasks-per-node=1"
        )
    if spec.may_gain_nodes or (world.nodes > 1 and spec.wants_rendezvous):
        world = world._replace(has_rendezvous=True, master_port=world.master_port or DEFAULT_PORT)
    if world.nodes > 1 and spec.master_port == 0:
        raise LaunchError("--master_port 0 works on one node only; give every node the same port")
    return world


def count_ranks(spec: Spec, machine: Machine) -> int:
    """How many ranks this node gets."""
    wanted, gpus = spec.nproc_per_node, len(visible_devices(machine))
    if isinstance(wanted, int):
        return wanted
    if wanted == "gpu" and not gpus:
        raise LaunchError("--nproc_per_node gpu: no GPU is visible; give a number instead")
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return min(machine.cpus, MAX_LOCAL_RANKS)
    if wanted is None and spec.is_torchrun and not spec.gpus_per_rank:
        return 1
    return ranks_for(gpus, spec.gpus_per_rank, "this node")


def ranks_for(gpus: int, each: int | None, where: str) -> int:
    if each and (gpus % each or not gpus):
        raise LaunchError(
            f"--gpus_per_rank {each} must divide the number of GPUs, but {where} has {gpus}; "
            "change it, or change which GPUs are visible"
        )
    return gpus // (each or 1) or 1


def _even_world(spec: Spec, machine: Machine, nodes: int, node_rank: int) -> World:
    _check_node_rank(node_rank, nodes)
    count = count_ranks(spec, machine)
    return World(
        host=machine.host,
        local_size=count,
        size=count * nodes,
        master_addr=spec.master_addr,
        master_port=_port(spec, nodes),
        nodes=nodes,
        node_rank=node_rank,
        first_rank=count * node_rank,
        gpus_per_rank=spec.gpus_per_rank or 1,
    )


def _port(spec: Spec, nodes: int) -> int:
    return spec.master_port or (DEFAULT_PORT if nodes > 1 else 0)


def _check_node_rank(node_rank: int, nodes: int) -> None:
    if node_rank >= nodes:
        raise LaunchError(
            f"--node_rank is {node_rank}, but the job has {counted(nodes, 'node')}; "
            + (f"expected 0 to {nodes - 1}" if nodes > 1 else "expected 0, or a larger world")
        )


def _alone(spec: Spec, machine: Machine) -> World:
    world, environ = _even_world(spec, machine, 1, spec.node_rank), machine.environ
    if not is_inside_rank(environ):
        _refuse_to_leave_hosts_idle(machine)
    if "RANK" in environ and environ.get("WORLD_SIZE") != "1" and not has_launcher(environ):
        ignored = "RANK is set, but this job is of one node; see --nnodes, or add --standalone"
        world = world._replace(warnings=(ignored,))
    elif machine.first_pod and not is_inside_rank(environ):
        fix = "set NODELAUNCH_NNODES to its completions, or add --standalone"
        world = world._replace(warnings=(f"this pod of an indexed Job is training alone; {fix}",))
    reasons = []
    if "SLURM_JOB_ID" in environ and not is_inside_rank(environ):
        reasons.append("this node alone, as this is no srun step of several tasks")
    if spec.nproc_per_node is None and not spec.gpus_per_rank:
        reasons.append(
            "one for each visible GPU" if visible_devices(machine) else "no GPU is visible"
        )
    return world._replace(origin="; ".join(reasons))


def _refuse_to_leave_hosts_idle(machine: Machine) -> None:
    variable, slots = machine.allocation
    if len(hosts := set(slots)) > 1:
        raise LaunchError(
            f"{variable} names {len(hosts)} hosts, but no launcher has started a task on each; "
            "use nodelaunch run in place of nodelaunch, or put mpiexec before it, or add "
            "--standalone to use this host alone"
        )


def _from_world_info(spec: Spec, text: str) -> World:
    info = decode_world_info(text)
    _check_node_rank(spec.node_rank, len(info))
    if spec.nnodes and spec.nnodes[1] != len(info) and not spec.recovers:
        problem = f"{spec.spelled('nnodes')} contradicts --world_info"
        raise LaunchError(f"{problem}, which names {counted(len(info), 'node')}; drop it")
    sizes = [ranks_for(len(ids), spec.gpus_per_rank, host) for host, ids in info.items()]
    host = list(info)[spec.node_rank]
    return World(
        host=host,
        local_size=sizes[spec.node_rank],
        size=sum(sizes),
        master_addr=spec.master_addr,
        master_port=_port(spec, len(info)),
        nodes=len(info),
        node_rank=spec.node_rank,
        first_rank=sum(sizes[: spec.node_rank]),
        gpus_per_rank=spec.gpus_per_rank or 1,
        device_ids=tuple(map(str, info[host])),
    )


def _from_torchrun_flags(spec: Spec, machine: Machine, agents: int) -> World:
    nodes, environ = spec.nnodes[1] if spec.nnodes else 1, machine.environ
    if spec.nnodes == (1, 1) and spec.recovers:
        nodes = agents  # one node and its spares need a rendezvous too
    task = _task_for_flags(spec, machine, nodes)
    node_rank, origin = spec.node_rank, ""
    if nodes > 1 and "node_rank" not in spec.given:
        if task:
            node_rank, origin = task.node_rank, f"node rank from {task.source}"
        elif "JOB_COMPLETION_INDEX" in environ:
            node_rank = read_variable(environ, "JOB_COMPLETION_INDEX", integer(0, MAX_NODES - 1))
            origin = "node rank from JOB_COMPLETION_INDEX"
    if spec.wants_rendezvous:
        nodes = max(nodes, node_rank + 1) if nodes > 1 else 1  # a spare's rank lies beyond
    world = _even_world(spec, machine, nodes, node_rank)._replace(origin=origin)
    if spec.rdzv_endpoint and spec.rdzv_backend == "static" and not spec.standalone:
        host, port = spec.rdzv_endpoint
        return world._replace(master_addr=host, master_port=port or world.master_port)
    if task and "master_addr" not in spec.given:
        return _with_master_of(task, spec, world)
    if nodes > 1 and "JOB_COMPLETION_INDEX" in environ and "master_addr" not in spec.given:
        return _with_master_of_pods(spec, machine, world)
    return world


def _with_master_of_pods(spec: Spec, machine: Machine, world: World) -> World:
    environ = machine.environ
    port = spec.master_port or master_port_in(environ, world.master_port)
    address = environ.get("MASTER_ADDR") or machine.first_pod or world.master_addr
    return world._replace(master_addr=address, master_port=port)


def _task_for_flags(spec: Spec, machine: Machine, nodes: int) -> Task | None:
    """The task that fills in what torchrun's flags leave out, if it fits them."""
    names_master = "master_addr" in spec.given or bool(spec.rdzv_endpoint)
    if spec.standalone or (
        spec.nnodes and (nodes == 1 or ("node_rank" in spec.given and names_master))
    ):
        return None
    task = find_task(machine)
    if not spec.nnodes and not (task and task.size > 1) and not is_inside_rank(machine.environ):
        _refuse_to_leave_hosts_idle(machine)
    if not task or task.size == 1:
        return None
    if not spec.nnodes:
        raise LaunchError(
            f"this is {task.describe()}, but the --rdzv flags without --nnodes make each a job of "
            f"its own; add --nnodes {task.nodes}, or --standalone if you mean that"
        )
    if task.size == task.nodes and (task.nodes == nodes or spec.recovers):  # the rest are spares
        return task
    if (
        "node_rank" in spec.given
        or "JOB_COMPLETION_INDEX" in machine.environ
        or spec.wants_rendezvous
    ):
        return None
    raise LaunchError(
        f"{spec.spelled('nnodes')} needs one task on each of {nodes} nodes, but this is "
        f"{task.describe()}, on {counted(task.nodes, 'node')}; change either, or give --node_rank"
    )


def _from_task(spec: Spec, machine: Machine, task: Task) -> World:
    if task.size > task.nodes:
        return one_rank_a_task(spec, machine, task)
    node_rank = spec.node_rank if "node_rank" in spec.given else task.rank
    world = _even_world(spec, machine, task.nodes, node_rank)
    world = world._replace(
        origin=f"{task.source}, one task a node", has_rendezvous=machine.uneven_gpus
    )
    return _with_master_of(task, spec, world)


def one_rank_a_task(spec: Spec, machine: Machine, task: Task) -> World:
    if isinstance(spec.nproc_per_node, int) and spec.nproc_per_node not in (1, task.local_size):
        raise LaunchError(
            f"--nproc_per_node is {spec.nproc_per_node}, but {task.source} has started "
            f"{counted(task.local_size, 'task')} on this node, and each is one rank; "
            "drop the flag, or start one task a node"
        )
    gpus = len(visible_devices(machine))
    each, rest = divmod(gpus, 1 if task.own_gpus else task.local_size)
    each = spec.gpus_per_rank or (each if each and not rest else 1)
    share = "one rank a task" if not gpus else f"one task for {counted(each, 'GPU')}"
    world = World(
        host=machine.host,
        local_size=task.local_size,
        size=task.size,
        master_addr=spec.master_addr,
        master_port=task.master_port,
        nodes=task.nodes,
        node_rank=task.node_rank,
        first_rank=task.rank,
        gpus_per_rank=each,
        task=task,
        origin=f"{task.source}, {share}",
    )
    return _with_master_of(task, spec, world)


def _with_master_of(task: Task, spec: Spec, world: World) -> World:
    address = spec.master_addr if "master_addr" in spec.given else task.master_addr
    if not address:
        raise LaunchError(
            f"{task.source} does not say where rank 0 runs; name its host with --master_addr "
            "or in MASTER_ADDR"
        )
    return world._replace(master_addr=address, master_port=spec.master_port or task.master_port)
