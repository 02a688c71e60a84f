"""Which CPUs and memory each rank gets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.plan.machine import Cpu, Topology
from nodelaunch.plan.ranges import counted, format_ranges

Core = tuple[Cpu, ...]  # the usable threads of one physical core


class Binding(NamedTuple):
    cpus: tuple[int, ...]
    threads: int
    nodes: tuple[int, ...]  # the NUMA nodes of those CPUs
    memory: tuple[str, ...]  # numactl's memory flags


def usable_cpus(topology: Topology, listed: Sequence[int] | None) -> tuple[Cpu, ...]:
    if listed is None:
        return topology.cpus
    allowed = {cpu.id: cpu for cpu in topology.cpus}
    if outside := set(listed) - set(allowed):
        raise LaunchError(
            f"--bind_core_list names CPU {format_ranges(outside)}, but this process may use only "
            f"{format_ranges(allowed)}; choose from those"
        )
    return tuple(allowed[id] for id in listed)


def physical_cores(cpus: Iterable[Cpu]) -> list[Core]:
    """Cores in an order that keeps those with a common node and cache together."""
    ordered = sorted(cpus, key=lambda cpu: (cpu.socket, cpu.node, cpu.cache, cpu.core, cpu.id))
    return [tuple(threads) for _, threads in groupby(ordered, key=lambda cpu: cpu.core)]


def divide_cores(cpus: Sequence[Cpu], ranks: int) -> list[list[Core]]:
    cores = physical_cores(cpus)
    each = len(cores) // ranks
    if not each:
        raise LaunchError(
            f"cannot give {ranks} ranks a core each: there are only "
            f"{counted(len(cores), 'physical core')} (CPUs {format_ranges(c.id for c in cpus)}); "
            "start fewer ranks, or drop the binding"
        )
    return [cores[index * each : (index + 1) * each] for index in range(ranks)]


def bind(cores: Sequence[Core], topology: Topology) -> Binding:
    cpus = [cpu for core in cores for cpu in core]
    ids = tuple(sorted(cpu.id for cpu in cpus))
    nodes = tuple(sorted({cpu.node for cpu in cpus}))
    return Binding(ids, len(cores), nodes, _memory_flags(ids, topology))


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
