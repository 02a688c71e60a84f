"""The plan: each local rank's command line, variables, devices, cores and output."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec.binding import Binding, Near, bind_ranks
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import (
    CUDA,
    Machine,
    device_variables,
    find_gpu,
    resolve_devices,
    visible_devices,
)
from nodelaunch.spec.values import EVERY_RANK, LAST, WRAPPER_FIELD
from nodelaunch.spec.world import World, ranks_for
from nodelaunch.wording import counted, format_ranges, name_ranks

TIME = "${time}"  # stays in a prefix, to be filled in for each block of lines
_TEE_PREFIX = "[${role_name}${local_rank}]:"
# These take a script, where others take a command: they stand in the place of the interpreter.
_SCRIPT_RUNNERS = r"coverage[0-9.-]*|viztracer|pyinstrument|memray|scalene|kernprof"


class Route(NamedTuple):
    console: bool = True
    prefix: str = ""
    files: tuple[str, ...] = ()
    matches_file: str | None = None  # gets the lines that hold one of `needles`
    needles: tuple[str, ...] = ()


def route_output(
    spec: Spec, world: World, rank: int, local_rank: int, attempt_folder: str | None, stamp: str
) -> tuple[Route, Route]:
    """For stdout and stderr. `attempt_folder` is None when there is no log folder."""

    def bits(choice: dict[int, int] | None) -> int:
        return choice.get(local_rank, choice.get(EVERY_RANK, 0)) if choice else 0

    teed, redirected = bits(spec.tee), bits(spec.redirects)
    logged = teed | redirected if spec.splits_streams else 3
    hidden = (3 if spec.enable_each_rank_log else redirected) & ~teed
    if not (
        is_chosen(spec.ranks_filter, rank, world.size)
        and is_chosen(spec.local_ranks_filter, local_rank, world.local_size)
    ):
        hidden = 3

    def route(bit: int, name: str, needles: tuple[str, ...]) -> Route:
        files = []
        if spec.enable_each_rank_log:
            files.append(f"{spec.enable_each_rank_log}/{stamp}_rank{rank}.log")
        if attempt_folder and logged & bit:
            files.append(f"{attempt_folder}/{local_rank}/{name}.log")
        prefix = spec.log_prefix
        if prefix is None:
            prefix = _TEE_PREFIX if teed & bit else ""
        fields = {
            "host": world.host,
            "rank": rank,
            "local_rank": local_rank,
            "role_name": spec.role_name,
        }
        for field, value in fields.items():
            prefix = prefix.replace(f"${{{field}}}", str(value))
        matches = f"{attempt_folder}/filtered_{name}.log" if attempt_folder and needles else None
        return Route(not hidden & bit, prefix, tuple(files), matches, needles)

    return (
        route(1, "stdout", spec.duplicate_stdout_filters or ()),
        route(2, "stderr", spec.duplicate_stderr_filters or ()),
    )


def is_chosen(chosen: frozenset[int] | None, rank: int, size: int) -> bool:
    return not chosen or rank in chosen or (LAST in chosen and rank == size - 1)


def shared_variables(
    spec: Spec, machine: Machine, world: World, run_id: str, restarts: int
) -> dict[str, str]:
    """Those that are the same for all of a node's ranks."""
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
        "ROLE_NAME": spec.role_name,
        "ROLE_WORLD_SIZE": world.size,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.restarts,
        # Rank 0 hosts the store. An inherited True would make it wait for one for ever.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    environ, defaults = machine.environ, dict[str, object]()
    # Torch before 2.2 knows only the old name. Later ones warn of it, and prefer the new one.
    new, old = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"
    # Under 1, a script runs on for a moment after an aborted collective, and could save what came
    # of it. Torch before 2.7 cannot be asked whether that has happened, so it gets its own default.
    defaults[new] = environ.get(old, 3 if (2, 2) <= machine.torch_version < (2, 7) else 1)
    if spec.enable_elastic_training or () < machine.torch_version < (2, 2):
        defaults[old] = environ.get(new, 1)
    if world.nodes > 1 and (interface := environ.get("SM_NETWORK_INTERFACE_NAME")):
        defaults |= dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), interface)
    if not spec.no_stack_hook:
        defaults["PYTHONFAULTHANDLER"] = 1  # a Python stack on SIGSEGV and SIGABRT
    if spec.samples_collectives and () < machine.torch_version < (2, 7):
        defaults["TORCH_NCCL_TRACE_BUFFER_SIZE"] = 2000  # later ones record by default
    if "on_straggler" in spec.given and machine.gpus:
        defaults["TORCH_NCCL_ENABLE_TIMING"] = 1  # or a slow GPU looks like one that waits
    if world.local_size > 1:
        defaults["OMP_NUM_THREADS"] = 1
    elif machine.cpu_quota:  # torch would count the machine's cores, and be throttled
        defaults["OMP_NUM_THREADS"] = machine.cpu_quota
    values.update({name: value for name, value in defaults.items() if name not in environ})
    return {name: str(value) for name, value in values.items()}


def wrapper_of(
    spec: Spec, world: World, rank: int, local_rank: int, attempt: int
) -> tuple[str, ...]:
    if not is_chosen(spec.wrap_ranks, rank, world.size):
        return ()
    fields = {"rank": rank, "local_rank": local_rank, "host": world.host, "attempt": attempt}
    return tuple(
        re.sub(WRAPPER_FIELD, lambda field: str(fields[field[1]]), word) for word in spec.wrap or ()
    )


def runs_script(wrapper: tuple[str, ...]) -> bool:
    """Also behind another wrapper, as in: timeout 60 coverage run."""
    line = " ".join(word.rpartition("/")[2].replace(" ", "") for word in wrapper)
    runner = rf"^({_SCRIPT_RUNNERS})( |$)| ({_SCRIPT_RUNNERS}) run( |$)"
    python = r"(^| )python[0-9.]*( -[XW] \S+| -[^m ]\S*)*( -m |$)"
    return bool(re.search(f"{runner}|{python}", line))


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
    state_file: str  # The prefix of its files in the state folder; empty if there is none.
    routes: tuple[Route, Route]
    wrapper: tuple[str, ...] = ()
    is_run_by_wrapper: bool = False  # True if the wrapper runs the script in its own interpreter.

    @property
    def argv(self) -> tuple[str, ...]:
        command = (*self.wrapper, *self.command[(2 if self.is_run_by_wrapper else 0) :])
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
    restarts: int = 0  # It can be below `number`, as a change of nodes is no restart.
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
    # torchrun fills in ${local_rank} in a script's arguments. DeepSpeed passes it on unchanged.
    if not spec.world_info:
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
        devices = {}  # Other tasks' GPUs are hidden, and every task must divide the cores alike.
    near = [_near(devices.get(local, ()), machine) for local in sharing]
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
