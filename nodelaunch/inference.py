"""infer(): a training script finds its own place, with or without a launcher."""

from __future__ import annotations

import os
from dataclasses import dataclass

from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine, visible_devices
from nodelaunch.spec.plan import AttemptInfo, make_plan
from nodelaunch.spec.tasks import Task, find_task, read_variable
from nodelaunch.spec.values import integer
from nodelaunch.spec.world import one_rank_a_task, ranks_for
from nodelaunch.system.machine import read_machine
from nodelaunch.system.network import PortClaim
from nodelaunch.wording import endpoint


@dataclass(frozen=True)  # Not a tuple, so that adding a field breaks no caller.
class Placement:
    """Where this process stands in its job."""

    rank: int
    world_size: int
    local_rank: int
    devices: tuple[int, ...]  # indices for torch.device("cuda", index); empty without a GPU
    init_method: str  # for torch.distributed.init_process_group


def infer(gpus_per_rank: int | None = None) -> Placement:
    """This process's place, with or without a launcher: from the RANK variables, else from
    mpirun's or Slurm's, else as the only rank. It changes nothing, and never imports torch.

    Raises LaunchError if the variables are malformed, or the GPUs cannot be divided as asked.
    """
    machine = read_machine(os.environ)
    spec = Spec(words=["script"]).replace(gpus_per_rank=gpus_per_rank)
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return _from_rank_variables(spec, machine)
    task = find_task(machine)
    task = task or Task("this node", 0, 1, 0, 1, "127.0.0.1", PortClaim().free())
    world = one_rank_a_task(spec, machine, task)
    env = make_plan(spec, machine, world, AttemptInfo("", "")).ranks[0].env
    return Placement(
        rank=world.first_rank,
        world_size=world.size,
        local_rank=int(env["LOCAL_RANK"]),
        devices=_indices(env.get("NODELAUNCH_DEVICES", "")),
        init_method=f"tcp://{endpoint(world.master_addr, world.master_port)}",
    )


def _from_rank_variables(spec: Spec, machine: Machine) -> Placement:
    environ = {"LOCAL_RANK": "0", **machine.environ}
    size = read_variable(environ, "WORLD_SIZE", integer(1, 2**31))
    rank = read_variable(environ, "RANK", integer(0, size - 1))
    local_rank = read_variable(environ, "LOCAL_RANK", integer(0, size - 1))
    devices = _indices(environ.get("NODELAUNCH_DEVICES", ""))
    if spec.gpus_per_rank or not devices:
        each, gpus = spec.gpus_per_rank or 1, len(visible_devices(machine))
        ranks_for(gpus, spec.gpus_per_rank, "this node")
        devices = tuple(range(gpus)[local_rank * each : (local_rank + 1) * each])
    return Placement(rank, size, local_rank, devices, "env://")


def _indices(text: str) -> tuple[int, ...]:
    return tuple(int(index) for index in text.split(",") if index)
