"""The plan: each local rank's command line, variables, devices and cores."""

from __future__ import annotations

from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.plan.cores import Binding, bind, divide_cores, usable_cpus
from nodelaunch.plan.devices import device_variables, resolve_devices, visible_devices
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.ranges import format_ranges
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.world import World


class RankPlan(NamedTuple):
    rank: int
    local_rank: int
    host: str
    command: tuple[str, ...]
    env: dict[str, str]  # what the launcher sets, over what it inherited
    devices: tuple[str, ...]
    binding: Binding | None
    numactl: str | None  # without it, the affinity call applies the binding
    folder: str  # for this rank's files

    @property
    def argv(self) -> tuple[str, ...]:
        if not (self.binding and self.numactl):
            return self.command
        cpus = format_ranges(self.binding.cpus)
        return (self.numactl, *self.binding.memory, "-C", cpus, *self.command)


class Attempt(NamedTuple):
    """What tells one start of the ranks from another."""

    run_id: str
    folder: str  # the job's, on this node
    number: int = 0


class Plan(NamedTuple):
    world: World
    attempt: Attempt
    ranks: tuple[RankPlan, ...]
    warnings: tuple[str, ...]


def make_plan(spec: Spec, machine: Machine, world: World, attempt: Attempt) -> Plan:
    shared = _job_variables(machine, world, attempt)
    if world.device_ids is None:
        devices = visible_devices(machine)
    else:
        devices = resolve_devices(world.device_ids, machine.environ)
        shared.update(device_variables(devices, machine.environ))
    bindings = _bindings(spec, machine, world)
    ranks = []
    for local_rank, binding in enumerate(bindings):
        rank = world.first_rank + local_rank
        folder = f"{attempt.folder}/attempt_{attempt.number}/{local_rank}"
        env = {
            **shared,
            "RANK": str(rank),
            "ROLE_RANK": str(rank),
            "LOCAL_RANK": str(local_rank),
            "TORCHELASTIC_ERROR_FILE": f"{folder}/error.json",
        }
        if binding:
            env["OMP_NUM_THREADS"] = str(binding.threads)
        ranks.append(
            RankPlan(
                rank=rank,
                local_rank=local_rank,
                host=world.host,
                command=_command(spec, machine, local_rank),
                env=env,
                devices=devices[local_rank : local_rank + 1],
                binding=binding,
                numactl=machine.numactl.path,
                folder=folder,
            )
        )
    warnings = []
    if machine.numactl.problem:
        warnings.append(f"{machine.numactl.problem}: ranks are bound to cores, but not to memory")
    return Plan(world, attempt, tuple(ranks), tuple(warnings))


def _job_variables(machine: Machine, world: World, attempt: Attempt) -> dict[str, str]:
    values = {
        "MASTER_ADDR": world.master_addr,
        "MASTER_PORT": world.master_port,
        "WORLD_SIZE": world.size,
        # DeepSpeed's names
        "LOCAL_SIZE": world.local_size,
        "CROSS_RANK": world.node_rank,
        "CROSS_SIZE": world.nodes,
        # torchrun's names
        "LOCAL_WORLD_SIZE": world.local_size,
        "GROUP_RANK": world.node_rank,
        "GROUP_WORLD_SIZE": world.nodes,
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": world.size,
        "TORCHELASTIC_RUN_ID": attempt.run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt.number,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # Rank 0 hosts the store. An inherited True would make it wait for one for ever.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    if world.local_size > 1:
        defaults["OMP_NUM_THREADS"] = 1
    values.update({name: value for name, value in defaults.items() if name not in machine.environ})
    return {name: str(value) for name, value in values.items()}


def _command(spec: Spec, machine: Machine, local_rank: int) -> tuple[str, ...]:
    script, *arguments = spec.words
    if spec.world_info and not spec.no_local_rank:
        arguments.insert(0, f"--local_rank={local_rank}")
    if spec.no_python:
        return (script, *arguments)
    return (machine.python, "-u", *(["-m"] if spec.module else []), script, *arguments)


def wants_binding(spec: Spec) -> bool:
    return spec.bind_cores_to_rank or spec.bind_core_list is not None


def _bindings(spec: Spec, machine: Machine, world: World) -> list[Binding | None]:
    if not wants_binding(spec):
        return [None] * world.local_size
    if "KMP_AFFINITY" in machine.environ:
        raise LaunchError("KMP_AFFINITY would override the binding; unset it, or drop the binding")
    assert machine.topology
    shares = divide_cores(usable_cpus(machine.topology, spec.bind_core_list), world.local_size)
    return [bind(cores, machine.topology) for cores in shares]
