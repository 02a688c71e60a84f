"""Each rank's binding: its cores, its thread count and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nodelaunch.config.ranges import format_ranges
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError
from nodelaunch.plan.cores import Near, Share, divide_cores, share_by_mode
from nodelaunch.plan.machine import Cpu, Topology


class Binding(NamedTuple):
    cpus: tuple[int, ...]
    threads: int
    nodes: tuple[int, ...]  # the NUMA nodes of those CPUs
    memory: tuple[str, ...]  # numactl's memory flags


def bind_ranks(spec: Spec, topology: Topology, near: Sequence[Near]) -> list[Binding]:
    """One binding for each entry of `near`, which holds the CPUs beside that rank's GPU."""
    cpus = _usable_cpus(topology, spec.bind_core_list)
    if spec.numa_binding:
        shares = share_by_mode(spec.numa_binding, cpus, near)
    else:
        shares = divide_cores(cpus, near)
    sharers = Counter(shares)
    return [_bind(spec, topology, share, sharers[share]) for share in shares]


def _usable_cpus(topology: Topology, listed: Sequence[int] | None) -> tuple[Cpu, ...]:
    if listed is None:
        return topology.cpus
    allowed = {cpu.id: cpu for cpu in topology.cpus}
    if outside := set(listed) - set(allowed):
        raise LaunchError(
            f"--bind_core_list names CPU {format_ranges(outside)}, but this process may use only "
            f"{format_ranges(allowed)}; choose from those"
        )
    return tuple(allowed[id] for id in listed)


def _bind(spec: Spec, topology: Topology, share: Share, sharers: int) -> Binding:
    cpus = [cpu for core in share for cpu in (core[:1] if spec.no_smt else core)]
    ids = tuple(sorted(cpu.id for cpu in cpus))
    return Binding(
        cpus=ids,
        threads=len(share) // sharers or 1,
        nodes=tuple(sorted({cpu.node for cpu in cpus})),
        memory=() if spec.no_memory_binding else _memory_flags(ids, topology),
    )


def _memory_flags(cpus: Sequence[int], topology: Topology) -> tuple[str, ...]:
    # Several nodes hold the same CPUs when the kernel fakes NUMA.
    homes = [node for node in topology.nodes if node.cpus.issuperset(cpus)]
    with_cpus = [node for node in topology.nodes if node.cpus]
    without = [node for node in topology.nodes if not node.cpus]
    # High-bandwidth memory shows as one CPU-less node beside each ordinary one. It is small, so
    # it is preferred and not required.
    if len(homes) == 1 and len(without) == len(with_cpus):
        beside = [node for node in without if node.nearest == (homes[0].id,)]
        fast = beside[0] if len(beside) == 1 else without[with_cpus.index(homes[0])]
        if fast.usable:
            return ("-p", str(fast.id))
    usable = [str(node.id) for node in homes if node.usable]
    return ("-m", ",".join(usable)) if usable else ()
