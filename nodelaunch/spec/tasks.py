"""Which job this process is a task of, by the variables that srun, an MPI launcher, SageMaker or
a Kubernetes operator has given it. The variables of several may be set at once.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec.hostfile import expand_counts, expand_nodes
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.values import address, integer
from nodelaunch.spec.variables import WARNING_VARIABLE
from nodelaunch.wording import quoted

T = TypeVar("T")
DEFAULT_PORT = 29500
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID", "PMI_KVSNAME")
_ALLOCATION_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
# What nodelaunch, torchrun and DeepSpeed give a rank, and no scheduler or container hook does.
_OF_A_LAUNCHER = ("NODELAUNCH_RANK_STATE", "TORCHELASTIC_RUN_ID", "CROSS_RANK")
_FIX = "unset the wrong ones, or give --nnodes, --node_rank and --master_addr, or --standalone"
_number = integer(0, 2**63)


class Task(NamedTuple):
    source: str
    rank: int
    size: int
    node_rank: int
    nodes: int
    master_addr: str | None  # None where the starter does not say
    master_port: int
    local_rank: int = 0
    local_size: int = 1  # 0 where the starter does not say
    own_gpus: bool = False  # the starter has narrowed this task's GPUs to its share
    own_cpus: bool = False
    # False in a container whose variables every process has, whether launched or not.
    is_started: bool = True

    def describe(self) -> str:
        return f"task {self.rank} of {self.size} by {self.source}"


class _Mpi(NamedTuple):
    """An MPI launcher's variables. Of each tuple, the first that is set counts."""

    source: str
    rank: str
    size: tuple[str, ...]
    local_rank: tuple[str, ...]
    local_size: tuple[str, ...]


_OPEN_MPI = _Mpi(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_RANK",),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
)
_JSRUN = _Mpi(
    "jsrun",
    "JSM_NAMESPACE_RANK",
    ("JSM_NAMESPACE_SIZE",),
    ("JSM_NAMESPACE_LOCAL_RANK",),
    ("JSM_NAMESPACE_LOCAL_SIZE",),
)
_MPI_LAUNCHERS = (
    _JSRUN,
    _OPEN_MPI,
    _Mpi("PALS", "PALS_RANKID", ("PMI_SIZE",), ("PALS_LOCAL_RANKID",), ("PALS_LOCAL_SIZE",)),
    _Mpi(
        "MVAPICH",
        "MV2_COMM_WORLD_RANK",
        ("MV2_COMM_WORLD_SIZE",),
        ("MV2_COMM_WORLD_LOCAL_RANK",),
        ("MV2_COMM_WORLD_LOCAL_SIZE",),
    ),
    _Mpi("mpiexec -pmi-port", "PMI_ID", ("PMI_SIZE",), ("MPI_LOCALRANKID",), ("MPI_LOCALNRANKS",)),
    _Mpi(
        "mpiexec (PMI)",
        "PMI_RANK",
        ("PMI_SIZE",),
        ("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
        ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"),
    ),
)


def read_variable(environ: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(environ.get(name, ""))
    except ValueError as error:
        raise LaunchError(f"{name}: {error}, got {quoted(environ.get(name, ''))}") from None


def master_port_in(environ: Mapping[str, str], default: int) -> int:
    if not environ.get("MASTER_PORT"):
        return default
    return read_variable(environ, "MASTER_PORT", integer(1, 65_535))


def _derived_port(job: int, step: int = 0) -> int:
    """The same on every node, and different for jobs and steps that are close in time."""
    return 20_000 + (job * 37 + step) % 9_000


def slurm_step(environ: Mapping[str, str]) -> Task | None:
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
    size, told = sum(counts), environ.get("SLURM_STEP_NUM_TASKS", "")
    if "SLURM_HET_SIZE" in environ and told.isdecimal() and int(told) != size:
        raise LaunchError(
            f"this heterogeneous step has {told} tasks, but {per_node} covers {size}; "
            "give --nnodes, --node_rank and --master_addr"
        )
    # A heterogeneous step numbers its nodes by component, but lists them sorted by name.
    tasks_on = dict(zip(names, counts, strict=True))
    if sorted(
        in_order := [name for name in slurm_components(environ) if name in tasks_on]
    ) == sorted(names):
        names, counts = in_order, [tasks_on[name] for name in in_order]
    own = environ.get("SLURMD_NODENAME", "")
    is_misplaced = own in tasks_on and names[node] != own
    if is_misplaced or "arbitrary" in environ.get("SLURM_DISTRIBUTION", ""):
        node = names.index(own) if is_misplaced else node
        index = sum(counts[:node]) + local  # task 0 may be anywhere; rank 0 must be on node 0
    return Task(
        source=f"Slurm step {job}.{step}",
        rank=index,
        size=size,
        node_rank=node,
        nodes=len(names),
        master_addr=names[0],
        master_port=_derived_port(job, step),
        local_rank=local,
        local_size=counts[node],
        own_gpus=_has_own_gpus(environ, counts[node]),
        own_cpus=len(set(environ.get("SLURM_CPU_BIND_LIST", "").split(","))) > 1,
    )


def slurm_components(environ: Mapping[str, str]) -> list[str]:
    """The nodes of a heterogeneous job, by component. Empty for any other job."""
    names: list[str] = []
    for number in itertools.count():
        if (variable := f"SLURM_JOB_NODELIST_HET_GROUP_{number}") not in environ:
            variable = variable.replace("HET", "PACK")  # A bare srun sets only the older name.
        if variable not in environ:
            break
        names += read_variable(environ, variable, expand_nodes)
    return list(dict.fromkeys(names))


def _has_own_gpus(environ: Mapping[str, str], tasks: int) -> bool:
    """Whether Slurm has narrowed the task's GPUs. Its versions say so in different variables."""
    binding = "".join(environ.get(f"SLURM{n}_BIND", "") for n in ("D_TRES", "_TRES", "_GPU"))
    if re.search("per_task|single|map_gpu|mask_gpu", binding):
        return True
    listed = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("ROCR_VISIBLE_DEVICES")
    if not listed or tasks == 1:
        return False
    seen, on_node = listed.count(",") + 1, environ.get("SLURM_GPUS_ON_NODE", "")
    if "closest" not in binding:
        return environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(seen)
    total = int(on_node) if on_node.isdecimal() else max(seen, tasks)
    if seen < total and seen * tasks > total and seen > 1:
        raise LaunchError(
            f"with --gpu-bind=closest this task shares {seen} of the node's {total} GPUs with "
            "other tasks, and Slurm does not say with which; use --gpu-bind=none or single:1"
        )
    return seen < total


def mpi_tasks(machine: Machine) -> list[Task]:
    """One for each launcher whose variables are set. Some set another's too."""
    return [_mpi_task(mpi, machine) for mpi in _MPI_LAUNCHERS if mpi.rank in machine.environ]


def _mpi_task(mpi: _Mpi, machine: Machine) -> Task:
    environ, hosts = machine.environ, _compute_hosts(mpi, machine)

    def first_of(*names: str) -> int | None:
        return next((read_variable(environ, n, _number) for n in names if n in environ), None)

    rank = read_variable(environ, mpi.rank, _number)
    local_rank, local_size = first_of(*mpi.local_rank), first_of(*mpi.local_size)
    # PALS has no variable of its own for the size, and fills every host alike.
    size = first_of(*mpi.size) or len(hosts) * (local_size or 0)
    if not size:
        raise LaunchError(
            f"{mpi.rank} is set, but {mpi.source} does not say how many tasks there are; give "
            "--nnodes, --node_rank and --master_addr, or --standalone"
        )
    is_from_srun = "SLURM_STEP_ID" in environ  # with --mpi=pmi2; the step then says the rest
    if not (local_size or is_from_srun) and size in (1, len(hosts)):
        local_rank, local_size = local_rank or 0, 1
    elif not local_size and local_rank is not None and hosts and size % len(hosts) == 0:
        local_size = size // len(hosts)
    local_rank, each = local_rank or 0, local_size or 1
    nodes = first_of("OMPI_MCA_orte_num_nodes") if mpi is _OPEN_MPI else None
    nodes = nodes or min(-(-size // each), len(hosts) if hosts[1:] else size)

    master, node_rank = _open_mpi_4_layout(machine, nodes) if mpi is _OPEN_MPI else (None, None)
    if rank == 0 and node_rank:  # rank 0 is not where the launcher's list begins
        master = None
    if not master and len(hosts) >= nodes:
        node_rank = position_of(machine.host, hosts)
        master = None if rank == 0 and node_rank else hosts[0]
    node_rank = first_of("PALS_NODEID") if "PALS_NODEID" in environ else node_rank
    if node_rank is None or size == nodes or node_rank >= nodes:
        is_cyclic = rank % each != local_rank and rank // nodes == local_rank
        node_rank = rank % nodes if is_cyclic else min(rank // each, nodes - 1)
    job = next((environ[name] for name in (*_JOB_NAMES, *_ALLOCATION_IDS) if name in environ), "")
    return Task(
        source=mpi.source,
        rank=rank,
        size=size,
        node_rank=node_rank,
        nodes=nodes,
        master_addr="127.0.0.1" if nodes == 1 else master,
        master_port=_derived_port(int.from_bytes(job.encode(errors="replace"), "big") % 1_000_003),
        local_rank=local_rank,
        local_size=local_size or 0,
        own_cpus=any(name.endswith("_bound_at_launch") for name in environ),
    )


def _compute_hosts(mpi: _Mpi, machine: Machine) -> list[str]:
    """Those of the allocation, each once. Empty outside one."""
    environ, slots = machine.environ, list(machine.allocation.slots)
    if mpi is _JSRUN and slots[1:] and slots.count(slots[0]) == 1:
        each = environ.get(mpi.local_size[0], "")
        tasks = len(set(slots)) * (int(each) if each.isdecimal() else 1)
        if environ.get(mpi.size[0]) != str(tasks):
            del slots[0]  # The first slot is a launch node, which runs the script and no task.
    if not slots and environ.get("SLURM_JOB_NODELIST"):
        slots = read_variable(environ, "SLURM_JOB_NODELIST", expand_nodes)
    if not slots and "SM_HOSTS" in environ:
        slots = read_variable(environ, "SM_HOSTS", _host_list)
    return list(dict.fromkeys(slots))


def position_of(host: str, names: list[str]) -> int | None:
    for shorten in (str, lambda name: name.partition(".")[0]):
        if shorten(host) in (known := [shorten(name) for name in names]):
            return known.index(shorten(host))
    return None


def _open_mpi_4_layout(machine: Machine, nodes: int) -> tuple[str | None, int | None]:
    """The first node's address and this node's index, from what it tells its daemons."""
    environ = machine.environ
    head = environ.get("OMPI_MCA_orte_hnp_uri", "")
    found = re.search(r"tcp://([0-9.]+)", head)
    if found and head == environ.get("OMPI_MCA_orte_local_daemon_uri"):
        return found[1], 0  # mpirun's own node comes first, when it has ranks at all

    def padded(group: re.Match[str]) -> str:  # [WIDTH:1-4,9]
        return "[" + re.sub("[0-9]+", lambda n: n[0].zfill(int(group[1])), group[2]) + "]"

    daemons = environ.get("OMPI_MCA_orte_node_regex", "").partition("@")[0]
    try:
        names = expand_nodes(re.sub(r"\[([0-9]):([^]]*)\]", padded, daemons))
    except ValueError:
        return None, None
    if not found or len(names) not in (nodes, nodes + 1):
        return None, None
    return found[1] if len(names) == nodes else names[1], position_of(machine.host, names[-nodes:])


def sagemaker_host(environ: Mapping[str, str]) -> Task | None:
    if not environ.get("SM_HOSTS"):
        return None
    hosts, own = read_variable(environ, "SM_HOSTS", _host_list), environ.get("SM_CURRENT_HOST", "")
    if own not in hosts:
        raise LaunchError(
            f"SM_CURRENT_HOST is {quoted(own)}, which is not one of SM_HOSTS; "
            "add --standalone to ignore them"
        )
    index = hosts.index(own)
    return Task(
        "SageMaker", index, len(hosts), index, len(hosts), hosts[0], DEFAULT_PORT, is_started=False
    )


def _host_list(text: str) -> list[str]:
    try:
        hosts = json.loads(text)
    except (ValueError, RecursionError):
        hosts = None
    if not (hosts and isinstance(hosts, list) and all(isinstance(host, str) for host in hosts)):
        raise ValueError('expected a JSON list of hosts, such as ["algo-1", "algo-2"]')
    return [address(host) for host in hosts]


def operator_pod(machine: Machine) -> Task | None:
    """Kubeflow's operator and its like give each pod a RANK and a WORLD_SIZE. In an indexed Job,
    the index stands for the first.
    """
    environ = machine.environ
    own = "RANK" if "RANK" in environ else "JOB_COMPLETION_INDEX"
    master = environ.get("MASTER_ADDR") or machine.first_pod
    if not (environ.get(own) and environ.get("WORLD_SIZE") and master):
        return None
    index, count = (read_variable(environ, name, _number) for name in (own, "WORLD_SIZE"))
    source = f"the {own} and WORLD_SIZE variables"
    return Task(source, index, count, index, count, master, DEFAULT_PORT, is_started=False)


def is_inside_rank(environ: Mapping[str, str]) -> bool:
    """Then what surrounds it is not our job. RANK alone is no sign: pyxis sets it for a task."""
    has_rank = "LOCAL_RANK" in environ and "RANK" in environ
    return has_rank and ("WORLD_SIZE" not in environ or has_launcher(environ))


def is_submitted(environ: Mapping[str, str]) -> bool:
    """Whether a batch script of ours has started this agent."""
    return WARNING_VARIABLE in environ and not is_inside_rank(environ)


def has_launcher(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in _OF_A_LAUNCHER)


def find_task(machine: Machine) -> Task | None:
    environ = machine.environ
    if is_inside_rank(environ):
        return None
    task = _of_mpi_or_slurm(machine)
    if host := sagemaker_host(environ):
        if task and task.size > 1 and task.nodes != host.nodes:
            _refuse(task, host.describe())
        task = task if task and task.size > 1 else host
    if task and task.size > 1:
        _compare_with_rank_variables(task, environ)
    elif "LOCAL_RANK" not in environ:
        task = operator_pod(machine) or task
    if not task:
        return None
    if not (task.rank < task.size and task.local_rank < task.local_size <= task.size):
        raise LaunchError(
            f"the variables of {task.source} contradict each other: this is task {task.rank} of "
            f"{task.size}, and {task.local_rank} of {task.local_size} on its node; "
            "add --standalone to ignore them"
        )
    task = task._replace(master_port=master_port_in(environ, task.master_port))
    return task._replace(master_addr=environ.get("MASTER_ADDR") or task.master_addr)


def _of_mpi_or_slurm(machine: Machine) -> Task | None:
    tasks, step = mpi_tasks(machine), slurm_step(machine.environ)
    mpi = next((task for task in tasks if task.local_size), None)
    # Inside an allocation, the step is that of the MPI launcher's daemons, one on each node.
    is_of_daemons = mpi and step and step.size == step.nodes
    chosen = mpi or step
    if not chosen and tasks:
        raise LaunchError(
            f"this is {tasks[0].describe()}, which does not say how many share this node; "
            "start one on each, and give --nnodes, --node_rank and --master_addr"
        )
    for other in [*tasks, *([step] if step and not is_of_daemons else [])]:
        if chosen and (other.rank, other.size) != (chosen.rank, chosen.size):
            _refuse(chosen, other.describe())
    if mpi and step and (mpi.rank, mpi.size) == (step.rank, step.size) and not is_of_daemons:
        return step  # srun --mpi=pmi2 sets both, and the step says more
    return chosen


def _compare_with_rank_variables(task: Task, environ: Mapping[str, str]) -> None:
    """A container's hook or the user's script may have copied the task's numbers there."""
    if not (environ.get("RANK") and environ.get("WORLD_SIZE")):
        return
    rank, size = (read_variable(environ, n, integer(0, 2**63)) for n in ("RANK", "WORLD_SIZE"))
    # Without LOCAL_RANK, people also count the ranks that the tasks are going to start.
    fits = size == task.size if "LOCAL_RANK" in environ else size % task.size == 0
    copies = (task.rank, task.node_rank, environ.get("SLURM_PROCID"))
    if not (fits and str(rank) in map(str, copies)):
        _refuse(task, f"{rank} of {size} by RANK and WORLD_SIZE")


def _refuse(task: Task, other: str) -> NoReturn:
    raise LaunchError(f"the variables disagree: this is {task.describe()}, but {other}; {_FIX}")
