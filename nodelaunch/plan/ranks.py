"""The plan: each local rank's command line, variables, devices and cores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nodelaunch.config.ranges import format_ranges, name_ranks
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError
from nodelaunch.plan.devices import (
    CUDA,
    device_variables,
    find_gpu,
    resolve_devices,
    visible_devices,
)
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.output import Route, route_output
from nodelaunch.plan.variables import shared_variables
from nodelaunch.plan.world import World, ranks_for
from nodelaunch.plan.wrapper import runs_script, wrapper_of
from nodelaunch.wording import counted

if TYPE_CHECKING:
    from nodelaunch.plan.binding import Binding
    from nodelaunch.plan.cores import Near


class RankPlan(NamedTuple):
    rank: int
    local_rank: int
    host: str
    command: tuple[str, ...]
    env: dict[str, str]  # what the launcher sets, over what it inherited
    devices: tuple[str, ...]
    binding: Binding | None
    numactl: str | None  # without it, the affinity call applies the binding
    folder: str  # for its logs and error.json; empty if there is none
    state_file: str  # the start of the names of its private files; likewise
    routes: tuple[Route, Route]
    wrapper: tuple[str, ...] = ()
    is_run_by_wrapper: bool = False  # as a script, in the wrapper's own interpreter

    @property
    def argv(self) -> tuple[str, ...]:
        command = (*self.wrapper, *self.command[2 * self.is_run_by_wrapper :])
        if not (self.binding and self.numactl):
            return command
        return (
            self.numactl,
            *self.binding.memory,
            "-C",
            format_ranges(self.binding.cpus),
            *command,
        )

    @property
    def is_below_wrapper(self) -> bool:
        return bool(self.wrapper) and not self.is_run_by_wrapper


class AttemptInfo(NamedTuple):
    """What tells one start of the ranks from another."""

    run_id: str
    state_folder: str  # empty if there is none
    log_folder: str | None = None
    stamp: str = ""  # the time, for file names
    number: int = 0
    restarts: int = 0  # fewer, where the nodes have changed: that is no restart
    has_job_folder: bool = False


class Plan(NamedTuple):
    world: World
    attempt: AttemptInfo
    ranks: tuple[RankPlan, ...]
    warnings: tuple[str, ...]


def make_plan(spec: Spec, machine: Machine, world: World, attempt: AttemptInfo) -> Plan:
    warnings: list[str] = []
    shared = shared_variables(spec, machine, world, attempt.run_id, attempt.restarts)
    devices = visible_devices(machine)
    if world.device_ids is not None:
        devices = resolve_devices(world.device_ids, machine)
        shared.update(device_variables(devices, machine))
    slots = _device_slots(spec, world, len(devices), warnings)
    owned = {local: tuple(devices[index] for index in slot) for local, slot in slots.items()}
    bindings = _bindings(spec, machine, world, owned, warnings)

    base = attempt.log_folder or attempt.state_folder
    logs = attempt.log_folder and f"{attempt.log_folder}/attempt_{attempt.number}"
    warnings += [*world.warnings, *_warnings(spec, world)]
    is_mig = any(id.startswith("MIG-") for id in devices)
    if is_mig and world.local_size > 1 and not (spec.virtual_local_rank or _has_own_gpus(world)):
        warnings.append("CUDA may show a process only one MIG instance; add --virtual_local_rank")

    ranks = []
    for rank, local_rank in enumerate(world.local_ranks, world.first_rank):
        folder = base and f"{base}/attempt_{attempt.number}/{local_rank}"
        state_file = attempt.state_folder and f"{attempt.state_folder}/{local_rank}"
        env = {**shared, "RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        env["TORCHELASTIC_ERROR_FILE"] = folder and f"{folder}/error.json"
        env["NODELAUNCH_RANK_STATE"] = state_file
        if "stdin_rank" in spec.given and rank != spec.stdin_rank:
            env["PYTHONBREAKPOINT"] = "0"  # with no stdin, a debugger would end the rank
        slot = slots[local_rank]
        if spec.virtual_local_rank or _has_own_gpus(world):
            own = owned[local_rank] or (() if CUDA in machine.environ else (str(local_rank),))
            env.update(device_variables(own, machine), LOCAL_RANK="0")
            slot = range(len(slot))
        if slot:
            env["NODELAUNCH_DEVICES"] = ",".join(map(str, slot))
        binding = bindings.get(local_rank)
        # torchrun's modes respect the user's thread count; DeepSpeed's binding replaces it.
        if binding and not (spec.numa_binding and "OMP_NUM_THREADS" in machine.environ):
            share = max((machine.cpu_quota or 0) // world.local_size, 1)
            env["OMP_NUM_THREADS"] = str(
                min(binding.threads, share) if machine.cpu_quota else binding.threads
            )
        wrapper = wrapper_of(spec, world, rank, local_rank, attempt.number)
        if is_run_by_wrapper := bool(wrapper and spec.runs_python and runs_script(wrapper)):
            env["PYTHONUNBUFFERED"] = "1"  # in place of -u
        ranks.append(
            RankPlan(
                rank=rank,
                local_rank=local_rank,
                host=world.host,
                command=_command(spec, machine, local_rank, env["LOCAL_RANK"]),
                env=env,
                devices=owned[local_rank],
                binding=binding,
                numactl=machine.numactl.path,
                folder=folder,
                state_file=state_file,
                routes=route_output(spec, world, rank, local_rank, logs, attempt.stamp),
                wrapper=wrapper,
                is_run_by_wrapper=is_run_by_wrapper,
            )
        )
    return Plan(world, attempt, tuple(ranks), tuple(warnings))


def _warnings(spec: Spec, world: World) -> Iterator[str]:
    for flag, size in (("ranks_filter", world.size), ("local_ranks_filter", world.local_size)):
        if min(spec.parsed.get(flag) or [0]) >= size:
            yield f"{spec.spelled(flag)} hides every rank, as there are only {size}"
    if spec.wrap and min(spec.wrap_ranks or [0]) >= world.size:
        yield f"{spec.spelled('wrap_ranks')} names no rank, as there are only {world.size}"
    if (spec.stdin_rank or 0) >= world.size:
        yield f"{spec.spelled('stdin_rank')} names no rank, as there are only {world.size}"
    by_default = world.master_addr == spec.master_addr and "master_addr" not in spec.given
    if world.nodes > 1 and by_default and not world.has_rendezvous:
        yield "the master address is 127.0.0.1, which other hosts cannot reach; see --master_addr"


def interpreter(machine: Machine) -> str:
    return machine.environ.get("PYTHON_EXEC") or machine.python


def _command(spec: Spec, machine: Machine, local_rank: int, as_told: str) -> tuple[str, ...]:
    words = spec.words
    if not spec.world_info:  # under DeepSpeed's flags, this text is the script's own
        words = tuple(word.replace("${local_rank}", str(local_rank)) for word in words)
    script, *arguments = words
    if spec.passes_local_rank:
        # After Python's own options, and the code, module or script that ends them.
        at = _python_words(words) - 1 if spec.has_python_options else 0
        arguments.insert(at, f"--local_rank={as_told}")
    if not spec.runs_python:
        return (script, *arguments)
    return (interpreter(machine), "-u", *(["-m"] if spec.module else []), script, *arguments)


def _python_words(words: tuple[str, ...]) -> int:
    for count, (before, word) in enumerate(zip(("", *words), words, strict=False), 1):
        is_program = before in ("-c", "-m") or not (word.startswith("-") or before in ("-X", "-W"))
        if is_program:
            return count
    return len(words)


def _has_own_gpus(world: World) -> bool:
    return bool(world.task and world.task.own_gpus)


def _device_slots(spec: Spec, world: World, gpus: int, warnings: list[str]) -> dict[int, range]:
    """For each local rank, the positions of its devices in the visible list."""
    each = world.gpus_per_rank
    sharing = world.local_ranks if _has_own_gpus(world) else range(world.local_size)
    if len(sharing) * each > gpus and (spec.gpus_per_rank or (gpus and spec.virtual_local_rank)):
        raise LaunchError(
            f"{counted(len(sharing), 'rank')} with {counted(each, 'GPU')} each need "
            f"{len(sharing) * each}, but this node shows {gpus}; start fewer ranks"
        )
    ranks_for(gpus, spec.gpus_per_rank, "this node")
    if 0 < gpus < len(sharing):
        warnings.append(f"{len(sharing)} ranks but only {counted(gpus, 'visible GPU')}")
    return {local: range(gpus)[n * each : (n + 1) * each] for n, local in enumerate(sharing)}


def _bindings(
    spec: Spec,
    machine: Machine,
    world: World,
    devices: dict[int, tuple[str, ...]],
    warnings: list[str],
) -> dict[int, Binding]:
    sharing = world.local_ranks if world.task and world.task.own_cpus else range(world.local_size)
    if not spec.binds:
        if len(world.local_ranks) > machine.cpus:
            warnings.append(f"{len(sharing)} ranks share {counted(machine.cpus, 'CPU')}")
        return {}
    if "KMP_AFFINITY" in machine.environ:
        raise LaunchError("KMP_AFFINITY would override the binding; unset it, or drop the binding")
    assert machine.topology
    if _has_own_gpus(world) and len(sharing) > 1:
        devices = {}  # the other tasks' GPUs are hidden, and all must arrive at one division
    near = [_near(devices.get(local, ()), machine) for local in sharing]
    from nodelaunch.plan.binding import bind_ranks

    bindings = dict(zip(sharing, bind_ranks(spec, machine.topology, near), strict=True))
    far = [
        local
        for local, cpus in zip(sharing, near, strict=True)
        if cpus and cpus.isdisjoint(bindings[local].cpus)
    ]
    if far:
        warnings.append(f"no allowed core is left beside the GPU of local {name_ranks(far)}")
    if machine.numactl.problem:
        warnings.append(f"{machine.numactl.problem}: ranks are bound to cores, but not to memory")
    return bindings


def _near(devices: tuple[str, ...], machine: Machine) -> Near:
    if not devices:
        return None
    gpu = find_gpu(devices[0], machine)
    return gpu.cpus if gpu else frozenset()
