"""What srun, mpirun or a Kubernetes operator has told this process about its job."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.plan.nodelist import expand_counts, expand_nodes
from nodelaunch.plan.values import integer
from nodelaunch.wording import quoted

T = TypeVar("T")
DEFAULT_PORT = 29500
_number = integer(0, 2**63)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps


class Task(NamedTuple):
    source: str
    rank: int
    size: int
    node_rank: int
    nodes: int
    master_addr: str | None  # None where the starter does not say
    master_port: int
    local_rank: int = 0
    local_size: int = 1
    own_gpus: bool = False  # the starter has narrowed this task's GPUs to its share
    own_cpus: bool = False


def find_task(environ: Mapping[str, str], host: str) -> Task | None:
    if "LOCAL_RANK" in environ and "RANK" in environ:
        return None  # we are inside a rank, and what surrounds it is not our job
    # mpirun comes first: inside an allocation, the Slurm step is that of its daemons.
    task = _mpirun(environ, host) or _slurm(environ) or _operator(environ)
    if not task:
        return None
    if not (task.rank < task.size and task.local_rank < task.local_size <= task.size):
        raise LaunchError(
            f"the variables of {task.source} contradict each other: this is task {task.rank} of "
            f"{task.size}, and {task.local_rank} of {task.local_size} on its node; "
            "add --standalone to ignore them"
        )
    if environ.get("MASTER_PORT"):
        task = task._replace(master_port=read_variable(environ, "MASTER_PORT", integer(1, 65_535)))
    return task._replace(master_addr=environ.get("MASTER_ADDR") or task.master_addr)


def read_variable(environ: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(environ.get(name, ""))
    except ValueError as error:
        raise LaunchError(f"{name}: {error}, got {quoted(environ.get(name, ''))}") from None


def _derived_port(job: int, step: int = 0) -> int:
    """The same on every node, and different for jobs and steps that are close in time."""
    return 20_000 + (job * 37 + step) % 9_000


def _slurm(environ: Mapping[str, str]) -> Task | None:
    """A real step only: a batch script or an interactive shell is alone on its node."""
    step_id = "SLURM_STEP_ID" if "SLURM_STEP_ID" in environ else "SLURM_STEPID"
    if not {step_id, "SLURM_STEP_NODELIST"} <= environ.keys() or "SLURM_PTY_PORT" in environ:
        return None
    step = read_variable(environ, step_id, _number)
    if step >= _FIRST_SPECIAL_STEP:
        return None
    job = read_variable(environ, "SLURM_JOB_ID", _number)
    names = read_variable(environ, "SLURM_STEP_NODELIST", expand_nodes)
    per_node = "SLURM_STEP_TASKS_PER_NODE"
    per_node = per_node if per_node in environ else "SLURM_TASKS_PER_NODE"
    counts = read_variable(environ, per_node, expand_counts)
    if len(counts) != len(names):
        raise LaunchError(
            f"{per_node} covers {len(counts)} nodes, but SLURM_STEP_NODELIST names {len(names)}; "
            "add --standalone to ignore them"
        )
    node = read_variable(environ, "SLURM_NODEID", integer(0, len(names) - 1))
    local = read_variable(environ, "SLURM_LOCALID", _number)
    index = read_variable(environ, "SLURM_PROCID", _number)
    if "arbitrary" in environ.get("SLURM_DISTRIBUTION", ""):
        index = sum(counts[:node]) + local  # task 0 may be anywhere; rank 0 must be on node 0
    gpu_binding = environ.get("SLURMD_TRES_BIND", "") + environ.get("SLURM_TRES_BIND", "")
    return Task(
        source=f"Slurm step {job}.{step}",
        rank=index,
        size=sum(counts),
        node_rank=node,
        nodes=len(names),
        master_addr=names[0],
        master_port=_derived_port(job, step),
        local_rank=local,
        local_size=counts[node],
        own_gpus=bool(re.search("per_task|single|map_gpu|mask_gpu", gpu_binding)),
        own_cpus=len(set(environ.get("SLURM_CPU_BIND_LIST", "").split(","))) > 1,
    )


def _mpirun(environ: Mapping[str, str], host: str) -> Task | None:
    if "OMPI_COMM_WORLD_SIZE" not in environ:
        return None
    index, count, local, local_size = (
        read_variable(environ, f"OMPI_COMM_WORLD_{name}", _number)
        for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    local_size = local_size or 1
    told = environ.get("OMPI_MCA_orte_num_nodes", "")
    nodes = int(told) if told.isdecimal() else -(-count // local_size)
    job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid", "")
    master, node_rank = _mpirun_layout(environ, host, nodes)
    if node_rank is None or count == nodes:
        node_rank = min(index // local_size, nodes - 1)
    return Task(
        source="mpirun",
        rank=index,
        size=count,
        node_rank=node_rank,
        nodes=nodes,
        master_addr="127.0.0.1" if nodes == 1 else None if index == 0 and node_rank else master,
        master_port=_derived_port(int.from_bytes(job.encode(), "big") % 1_000_003),
        local_rank=local,
        local_size=local_size,
        own_cpus="OMPI_MCA_orte_bound_at_launch" in environ,
    )


def _mpirun_layout(
    environ: Mapping[str, str], host: str, nodes: int
) -> tuple[str | None, int | None]:
    """The first node's address and this node's index, from what Open MPI 4 tells its daemons."""
    head = environ.get("OMPI_MCA_orte_hnp_uri", "")
    address = re.search(r"tcp://([0-9.]+)", head)
    if address and head == environ.get("OMPI_MCA_orte_local_daemon_uri"):
        return address[1], 0  # mpirun's own node comes first, when it has ranks at all

    def padded(group: re.Match[str]) -> str:  # [WIDTH:1-4,9]
        return "[" + re.sub("[0-9]+", lambda n: n[0].zfill(int(group[1])), group[2]) + "]"

    daemons = environ.get("OMPI_MCA_orte_node_regex", "").partition("@")[0]
    try:
        names = expand_nodes(re.sub(r"\[([0-9]):([^]]*)\]", padded, daemons))
    except ValueError:
        return None, None
    if not address or len(names) not in (nodes, nodes + 1):
        return None, None
    master = address[1] if len(names) == nodes else names[1]
    short = [name.partition(".")[0] for name in names[-nodes:]]
    own = host.partition(".")[0]
    return master, short.index(own) if own in short else None


def _operator(environ: Mapping[str, str]) -> Task | None:
    """Kubeflow's operator and its like give each pod a RANK and a WORLD_SIZE."""
    if not all(environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return None
    index, count = (read_variable(environ, name, _number) for name in ("RANK", "WORLD_SIZE"))
    return Task("the RANK and WORLD_SIZE variables", index, count, index, count, None, DEFAULT_PORT)
