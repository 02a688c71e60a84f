"""From `run`'s flags and its hosts to the flags of each host's agent."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence

from nodelaunch.config.filters import devices_of
from nodelaunch.config.hostfile import Host
from nodelaunch.config.limits import MAX_LOCAL_RANKS
from nodelaunch.config.runspec import RunSpec
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError
from nodelaunch.plan.machine import Gpu, Machine
from nodelaunch.plan.ranks import AttemptInfo, RankPlan, make_plan
from nodelaunch.plan.rendezvous import is_open_to_others
from nodelaunch.plan.starters import DEFAULT_PORT
from nodelaunch.plan.world import find_world


def needs_counting(spec: RunSpec, hosts: Sequence[Host]) -> bool:
    """Whether some host must be asked for its GPUs."""
    if isinstance(spec.nproc_per_node, int) or (spec.num_gpus or -1) > 0:
        return False
    return not all(host.slots or host.only for host in hosts)


def agent_spec(spec: RunSpec, hosts: Sequence[Host], visible: Mapping[str, Sequence[str]]) -> Spec:
    """What all agents have in common. Each adds its --node_rank, and the driver the master."""
    agent = spec.narrow(Spec).replace(standalone=None, no_defaults=None)
    if spec.nnodes and not spec.recovers:
        agent = agent.replace(nnodes=None)  # it has only picked the hosts
    if is_open_to_others(spec, len(hosts)) and not spec.no_ssh:
        # A short outage must not end a long run.
        conf = {"read_timeout": f"{spec.lost_timeout:g}", **(spec.rdzv_conf or {})}
        agent = agent.replace(rdzv_conf=",".join(f"{key}={value}" for key, value in conf.items()))

    count = spec.nproc_per_node
    picks_devices = any(host.only or host.without for host in hosts)
    if count and (len(hosts) == 1 or isinstance(count, int)) and not picks_devices:
        return agent if agent.nnodes else agent.replace(nnodes=len(hosts))
    if count == "cpu" or (isinstance(count, int) and picks_devices):
        raise LaunchError(
            f"{spec.spelled('nproc_per_node')} cannot be used with "
            + ("several hosts; give a number" if count == "cpu" else "a filter on devices; drop it")
        )
    world = {host.name: devices_of(spec, host, visible.get(host.name, ())) for host in hosts}
    for name, ids in world.items():
        if not ids:
            raise LaunchError(f"--exclude leaves {name} no device; exclude the host itself")
    encoded = base64.urlsafe_b64encode(json.dumps(world, separators=(",", ":")).encode()).decode()
    agent = agent.replace(world_info=encoded, nproc_per_node=None)
    return agent.replace(no_local_rank=1) if count else agent


def plan_offline(spec: RunSpec, hosts: Sequence[Host], python: str) -> list[RankPlan]:
    """Every host's plan, as far as it can be known without asking them."""
    agent = agent_spec(spec, hosts, {})
    if "master_addr" not in spec.given:
        agent = agent.replace(master_addr=hosts[0].name)
    agent = agent.replace(master_port=spec.master_port or DEFAULT_PORT)
    ranks: list[RankPlan] = []
    for node_rank, host in enumerate(hosts):
        each = spec.gpus_per_rank or 0
        gpus = (Gpu(),) * each * spec.nproc_per_node if isinstance(spec.nproc_per_node, int) else ()
        machine = Machine(host.name, spec.python or python, {}, MAX_LOCAL_RANKS, gpus)
        own = agent.replace(node_rank=node_rank)
        attempt = AttemptInfo(spec.rdzv_id or "none", "")
        ranks += make_plan(own, machine, find_world(own, machine, len(hosts)), attempt).ranks
    return ranks
