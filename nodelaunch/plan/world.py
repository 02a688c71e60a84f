"""This node's place in the job."""

from __future__ import annotations

from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.plan.devices import visible_devices
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.ranges import counted
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.worldinfo import decode_world_info

DEFAULT_PORT = 29500


class World(NamedTuple):
    host: str
    local_size: int
    size: int
    master_addr: str
    master_port: int  # 0 until a free one has been chosen
    nodes: int = 1
    node_rank: int = 0
    first_rank: int = 0
    device_ids: tuple[str, ...] | None = None  # as --world_info names them
    origin: str = ""  # how the world was worked out, when the flags did not say


def find_world(spec: Spec, machine: Machine) -> World:
    world = _from_world_info(spec, spec.world_info) if spec.world_info else _alone(spec, machine)
    if world.nodes > 1 and spec.master_port == 0:
        raise LaunchError("--master_port 0 works on one node only; give every node the same port")
    return world


def _port(spec: Spec, nodes: int) -> int:
    return spec.master_port or (DEFAULT_PORT if nodes > 1 else 0)


def _check_node_rank(node_rank: int, nodes: int) -> None:
    if node_rank >= nodes:
        raise LaunchError(
            f"--node_rank is {node_rank}, but the job has {counted(nodes, 'node')}; "
            f"expected {f'0 to {nodes - 1}' if nodes > 1 else 0}"
        )


def _from_world_info(spec: Spec, text: str) -> World:
    info = decode_world_info(text)
    _check_node_rank(spec.node_rank, len(info))
    sizes = [len(ids) for ids in info.values()]
    host = list(info)[spec.node_rank]
    return World(
        host=host,
        local_size=sizes[spec.node_rank],
        size=sum(sizes),
        master_addr=spec.master_addr,
        master_port=_port(spec, len(info)),
        nodes=len(info),
        node_rank=spec.node_rank,
        first_rank=sum(sizes[: spec.node_rank]),
        device_ids=tuple(map(str, info[host])),
    )


def _alone(spec: Spec, machine: Machine) -> World:
    _check_node_rank(spec.node_rank, 1)
    gpus = len(visible_devices(machine))
    size = spec.nproc_per_node or gpus or 1
    origin = "one for each visible GPU" if gpus else "no GPU is visible"
    return World(
        machine.host,
        size,
        size,
        spec.master_addr,
        _port(spec, 1),
        origin="" if spec.nproc_per_node else origin,
    )
