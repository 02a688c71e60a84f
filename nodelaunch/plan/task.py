"""Which job this process is a task of, when the variables of several starters may be set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from nodelaunch.config.values import integer
from nodelaunch.errors import LaunchError
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.names import WARNING_VARIABLE
from nodelaunch.plan.starters import (
    Task,
    master_port_in,
    mpi_tasks,
    operator_pod,
    read_variable,
    sagemaker_host,
    slurm_step,
)

# What nodelaunch, torchrun and DeepSpeed give a rank, and no scheduler or container hook does.
_OF_A_LAUNCHER = ("NODELAUNCH_RANK_STATE", "TORCHELASTIC_RUN_ID", "CROSS_RANK")
_FIX = "unset the wrong ones, or give --nnodes, --node_rank and --master_addr, or --standalone"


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
