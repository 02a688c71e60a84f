"""From `run`'s flags and its hosts to the hosts that take part, and each agent's flags."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence

from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.hostfile import Host, parse_host_list
from nodelaunch.spec.machine import Gpu, Machine
from nodelaunch.spec.plan import AttemptInfo, RankPlan, make_plan
from nodelaunch.spec.rendezvous import is_open_to_others
from nodelaunch.spec.tasks import DEFAULT_PORT
from nodelaunch.spec.values import MAX_LOCAL_RANKS
from nodelaunch.spec.world import find_world
from nodelaunch.wording import counted, quoted


def select_hosts(spec: RunSpec, hosts: Sequence[Host]) -> list[Host]:
    chosen = list(hosts)
    if spec.include:
        wanted = parse_filter(spec.include, "--include", hosts)
        chosen = [host._replace(only=wanted[host.name]) for host in chosen if host.name in wanted]
    if spec.exclude:
        unwanted = parse_filter(spec.exclude, "--exclude", hosts)
        chosen = [
            h._replace(without=unwanted.get(h.name, ()))
            for h in chosen
            if unwanted.get(h.name) != ()
        ]
        chosen = [host for host in chosen if not host.slots or devices_of(spec, host, ())]
    if not chosen:
        raise LaunchError("the filters leave no host; loosen --include or --exclude")
    least, most = spec.nnodes or (1, len(chosen))
    if (spec.num_nodes or -1) > 0:
        least = most = spec.num_nodes or 0
    elif spec.recovers:
        most = len(chosen)  # those beyond --nnodes are spares
    if least > len(chosen):
        raise LaunchError(f"the job needs {least} hosts, but has only {len(chosen)}; name more")
    return chosen[:most]


def parse_filter(text: str, flag: str, hosts: Sequence[Host]) -> dict[str, tuple[str, ...]]:
    """DeepSpeed's a@b:0,2 or colossalai's a,b. No devices means the whole host."""
    known = {host.name for host in hosts}
    users = {host.user for host in hosts} - known
    found: dict[str, tuple[str, ...]] = {}
    for part in [p for p in text.split("@") if p not in users] if text not in known else [text]:
        names, colon, listed = (part, "", "") if part in known else part.partition(":")
        devices = [device.strip() for device in listed.split(",")] if colon else []
        if "" in devices or not names.strip() or not listed.isprintable():
            raise LaunchError(f"{flag}: expected a,b or a@b:0,2, got {quoted(text)}")
        for host in parse_host_list(names, flag):
            if host.name not in known:
                some = ", ".join(host.name for host in hosts[:8])
                raise LaunchError(f"{flag}: {host.name} is not one of the hosts ({some})")
            found[host.name] = (*found.get(host.name, ()), *devices)
    return {name: _in_order(devices) for name, devices in found.items()}


def _in_order(devices: Sequence[str]) -> tuple[str, ...]:
    """Each once, and numbers from the lowest, as DeepSpeed reads them."""
    unique = list(dict.fromkeys(devices))
    are_numbers = all(device.isdecimal() for device in unique)
    return tuple(sorted(unique, key=lambda id: id.zfill(20)) if are_numbers else unique)


def devices_of(spec: RunSpec, host: Host, visible: Sequence[str]) -> list[str]:
    """The device ids for this host's ranks. A count picks from those that are visible there."""
    count = spec.num_gpus if spec.num_gpus and spec.num_gpus > 0 else None
    slots = host.slots or len(visible) or max(count or 0, host.mentions)
    if count and count > slots:
        have = counted(slots, "slot" if host.slots else "visible GPU")
        raise LaunchError(f"--num_gpus is {count}, but {host.name} has {have}; lower it")
    positions = [str(position) for position in range(slots)]
    ids = list(visible[:slots]) if len(visible) >= slots else positions

    def meant(named: Sequence[str]) -> list[str]:
        if set(named) <= set(visible) or not (host.slots or visible):
            return list(named)
        if not set(named) <= set(positions):
            raise LaunchError(
                f"a filter names device {','.join(named)} of {host.name}, which has "
                f"{','.join(ids)}; name some of those"
            )
        return [ids[int(position)] for position in named]

    unwanted = meant(host.without)
    return [id for id in meant(host.only) or ids if id not in unwanted][:count]


def needs_counting(spec: RunSpec, hosts: Sequence[Host]) -> bool:
    """Whether some host must be asked for its GPUs."""
    if isinstance(spec.nproc_per_node, int) or (spec.num_gpus or -1) > 0:
        return False
    return not all(host.slots or host.only for host in hosts)


def agent_spec(spec: RunSpec, hosts: Sequence[Host], visible: Mapping[str, Sequence[str]]) -> Spec:
    """What all agents have in common. Each adds its --node_rank, and the driver the master."""
    agent = spec.narrow(Spec).replace(standalone=None, no_defaults=None)
    if spec.nnodes and not spec.recovers:
        agent = agent.replace(nnodes=None)  # The driver has used --nnodes to pick the hosts.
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
