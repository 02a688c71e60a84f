"""Each rank's binding: its share of the physical cores, its thread count and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Cpu, Topology
from nodelaunch.wording import counted, format_ranges

T = TypeVar("T")
K = TypeVar("K")
Core = tuple[Cpu, ...]  # the usable threads of one physical core
Share = tuple[Core, ...]
Near = frozenset[int] | None  # the CPUs beside a rank's GPU: empty if unknown, None with no GPU


def divide_cores(cpus: Sequence[Cpu], near: Sequence[Near]) -> list[Share]:
    """Disjoint whole cores for each rank, beside its GPU where that can be done."""
    cores = _physical_cores(cpus)
    _need_a_core_each(cores, len(near))
    wishes = [_beside(cores, cpus_near) for cpus_near in near]
    groups = _grouped(range(len(near)), lambda rank: wishes[rank])
    wished = [core for wish in groups for core in wish]
    if len(wished) == len(set(wished)) and all(len(w) >= len(ranks) for w, ranks in groups.items()):
        return _hand_out(groups, _divide)
    # Some GPU has too few cores beside it. Divide them all, and give out the best matches first.
    shares, given = _divide(cores, len(near)), {}
    for wish, ranks in sorted(groups.items(), key=lambda group: len(group[0]) or len(cores)):
        shares.sort(key=set(wish).isdisjoint)
        given.update({rank: shares.pop(0) for rank in ranks})
    return [given[rank] for rank in range(len(near))]


def share_by_mode(mode: str, cpus: Sequence[Cpu], near: Sequence[Near]) -> list[Share]:
    """torchrun's --numa_binding modes, which all start from the NUMA node of the rank's GPU."""
    cores = _physical_cores(cpus)
    nodes = _grouped(cores, lambda core: core[0].node)
    homes = [_home(mode, nodes, rank, cpus_near) for rank, cpus_near in enumerate(near)]
    if mode == "node":
        return homes
    if mode == "socket":
        sockets = _grouped(cores, lambda core: core[0].socket)
        return [sockets[home[0][0].socket] for home in homes]
    groups = _grouped(range(len(near)), lambda rank: homes[rank])
    return _hand_out(groups, _split_exclusively if mode == "exclusive" else _one_cache_each)


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, tuple[T, ...]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return {name: tuple(members) for name, members in groups.items()}


def _physical_cores(cpus: Iterable[Cpu]) -> Share:
    """In an order that keeps those with a common node and cache together."""
    ordered = sorted(cpus, key=lambda cpu: (cpu.node, cpu.socket, cpu.cache, cpu.core, cpu.id))
    return tuple(_grouped(ordered, lambda cpu: cpu.core).values())


def _beside(cores: Share, near: Near) -> Share:
    return tuple(core for core in cores if not near or core[0].id in near)


def _need_a_core_each(cores: Share, ranks: int) -> None:
    if len(cores) < ranks:
        cpus = format_ranges(cpu.id for core in cores for cpu in core)
        raise LaunchError(
            f"cannot give {ranks} ranks a core each out of {counted(len(cores), 'physical core')} "
            f"(CPUs {cpus}); start fewer ranks, or drop the binding"
        )


def _hand_out(
    groups: dict[Share, tuple[int, ...]], divide: Callable[[Share, int], list[Share]]
) -> list[Share]:
    given: dict[int, Share] = {}
    for cores, ranks in groups.items():
        given.update(zip(ranks, divide(cores, len(ranks)), strict=True))
    return [given[rank] for rank in sorted(given)]


def _divide(cores: Share, ranks: int) -> list[Share]:
    """Shares that lie in one NUMA node each, unless each can have whole nodes."""
    nodes = list(_grouped(cores, lambda core: core[0].node).values())
    if (each := len(nodes) // ranks) > 1:
        return [sum(nodes[rank * each : (rank + 1) * each], ()) for rank in range(ranks)]
    seats = [0] * len(nodes)
    for _ in range(ranks):  # Each rank goes to the NUMA node where it gets the most cores.
        seats[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (seats[n] + 1))] += 1
    taken = [(node, count) for node, count in zip(nodes, seats, strict=True) if count]
    size = min(len(node) // count for node, count in taken)  # the slowest rank sets the pace
    return [share for node, count in taken for share in _cut(node, count, size)]


def _cut(cores: Share, ranks: int, size: int) -> list[Share]:
    def strength(core: Core) -> tuple[int, int]:
        return core[0].capacity, len(core)

    if len(set(map(strength, cores))) == 1:
        return [cores[rank * size : (rank + 1) * size] for rank in range(ranks)]
    # Fast and slow cores are dealt like cards, so that no rank gets all the slow ones.
    deck = tuple(sorted(cores, key=strength, reverse=True))
    return [deck[rank::ranks][:size] for rank in range(ranks)]


def _home(mode: str, nodes: dict[int, Share], rank: int, near: Near) -> Share:
    beside = [cores for cores in nodes.values() if _beside(cores, near)]
    if near is not None and len(beside) == 1:
        return beside[0]
    if near is None:
        problem = "has no GPU"
    elif near and not beside:
        allowed = format_ranges(cpu.id for cores in nodes.values() for c in cores for cpu in c)
        problem = f"has its GPU beside CPUs {format_ranges(near)}, but may use only {allowed}"
    else:
        problem = f"has a GPU that could be on any of {len(beside)} NUMA nodes"
    raise LaunchError(
        f"--numa_binding {mode}: local rank {rank} {problem}; use --bind_cores_to_rank instead"
    )


def _split_exclusively(cores: Share, ranks: int) -> list[Share]:
    _need_a_core_each(cores, ranks)
    size, extra = divmod(len(cores), ranks)
    starts = [rank * size + min(rank, extra) for rank in range(ranks + 1)]
    return [cores[starts[rank] : starts[rank + 1]] for rank in range(ranks)]


def _one_cache_each(cores: Share, ranks: int) -> list[Share]:
    caches = sorted(_grouped(cores, lambda core: core[0].cache).values(), key=len, reverse=True)
    return [caches[rank % len(caches)] for rank in range(ranks)]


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
