"""The variables that describe a job to its ranks."""

from __future__ import annotations

from nodelaunch.config.spec import Spec
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.world import World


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
