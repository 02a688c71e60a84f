"""The CPUs and memory nodes that this process may use."""

from __future__ import annotations

import os

from nodelaunch.errors import LaunchError
from nodelaunch.spec.machine import Cpu, MemoryNode, Topology
from nodelaunch.system.files import (
    as_set,
    list_folder,
    read_fields,
    read_list,
    read_mask,
    read_text,
)


def read_topology(root: str = "") -> Topology:
    nodes = _memory_nodes(root)
    # Reversed, so that the lowest of several fake nodes with the same CPUs wins.
    node_of = {cpu: node.id for node in reversed(nodes) for cpu in node.cpus}
    cpus = tuple(_cpu(root, id, node_of.get(id, 0)) for id in sorted(allowed_cpus(root)))
    return Topology(cpus, nodes)


def allowed_cpus(root: str = "") -> frozenset[int]:
    if not root:
        return frozenset(os.sched_getaffinity(0))
    online = read_list(f"{root}/sys/devices/system/cpu/online")
    if not online:
        raise LaunchError(
            f"NODELAUNCH_SYSROOT: {root} has no sys/devices/system/cpu/online; "
            "name the folder that holds a captured sys/ and proc/"
        )
    return online & _cpuset(root, "cpus") or online


def _cpuset(root: str, kind: str) -> frozenset[int]:
    """The allowed "cpus" or "mems"; empty when unknown."""
    status = read_fields(f"{root}/proc/self/status")
    if allowed := as_set(status.get(f"{kind.title()}_allowed_list", "")):
        return allowed
    group = read_text(f"{root}/proc/self/cpuset")
    for mount in read_text(f"{root}/proc/mounts").splitlines():
        if "cpuset" in mount or "cgroup2" in mount:
            for name in (f"cpuset.{kind}.effective", f"cpuset.{kind}", kind):
                if allowed := read_list(f"{root}{mount.split()[1]}{group}/{name}"):
                    return allowed
    return frozenset()


def _cpu(root: str, id: int, node: int) -> Cpu:
    folder = f"{root}/sys/devices/system/cpu/cpu{id}"
    threads = read_list(f"{folder}/topology/thread_siblings_list")
    socket = read_text(f"{folder}/topology/physical_package_id")
    capacity = read_text(f"{folder}/cpu_capacity")
    caches = [f"{folder}/cache/{n}" for n in list_folder(f"{folder}/cache") if n[:5] == "index"]
    last = max(caches, key=lambda cache: read_text(f"{cache}/level"), default="")
    sharing = read_mask(f"{last}/shared_cpu_map") or read_list(f"{last}/shared_cpu_list")
    return Cpu(
        id=id,
        core=min(threads, default=id),
        cache=min(sharing, default=0),
        socket=int(socket) if socket.isdigit() else 0,
        node=node,
        capacity=int(capacity) if capacity.isdigit() else 0,
    )


def _memory_nodes(root: str) -> tuple[MemoryNode, ...]:
    base = f"{root}/sys/devices/system/node"
    ids = sorted(int(n[4:]) for n in list_folder(base) if n[:4] == "node" and n[4:].isdigit())
    cpus = {
        id: read_list(f"{base}/node{id}/cpulist") or read_mask(f"{base}/node{id}/cpumap")
        for id in ids
    }
    with_memory = read_list(f"{base}/has_memory") or read_list(f"{base}/has_normal_memory")
    usable = (with_memory or frozenset(ids)) & (_cpuset(root, "mems") or frozenset(ids))
    gpu_memory = _gpu_memory_nodes(root, ids)
    nodes = []
    for id in ids:
        if cpus[id] or (id in usable and id not in gpu_memory):
            distances = zip(ids, read_text(f"{base}/node{id}/distance").split(), strict=False)
            reach = {other: int(distance) for other, distance in distances if cpus[other]}
            nearest = tuple(other for other in reach if reach[other] == min(reach.values()))
            nodes.append(MemoryNode(id, cpus[id], id in usable, nearest))
    return tuple(nodes)


def _gpu_memory_nodes(root: str, ids: list[int]) -> set[int]:
    """Nodes that are a GPU's own memory, as on POWER9 and Grace Hopper."""
    base = f"{root}/proc/driver/nvidia/gpus"
    found = {read_fields(f"{base}/{gpu}/numa_status").get("Node", "") for gpu in list_folder(base)}
    initiators = read_list(f"{root}/sys/devices/system/node/has_generic_initiator")
    return {id for id in ids if str(id) in found or id in initiators}
