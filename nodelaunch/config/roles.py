"""Several roles in one allocation, and where each one's replicas go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError


class Role(NamedTuple):
    name: str
    command: tuple[str, ...]
    replicas: int = 1
    nodes: int = 1
    gpus: int = 0
    cpus: int = 1
    memory: int = 0  # MiB
    env: tuple[tuple[str, str], ...] = ()
    container: str | None = None
    after: tuple[str, ...] = ()
    seed: int = 0
    first_node: int = 0  # these two are settled by `place`
    first_gpu: int = 0

    @property
    def per_node(self) -> int:
        return self.replicas // self.nodes


def place(roles: Sequence[Role], nodes: int | None, gpus_per_node: int | None) -> list[Role]:
    """Each role takes the first nodes on which its GPUs fit, after those of the roles before."""
    used: list[int] = []
    placed = []
    for role in roles:
        wanted = role.per_node * role.gpus
        for first in range(len(used) + 1):
            offset = max(used[first : first + role.nodes], default=0)
            if not wanted or gpus_per_node is None or offset + wanted <= gpus_per_node:
                break
        else:
            raise LaunchError(
                f"roles.{role.name} needs {wanted} GPUs a node, but gpus_per_node is "
                f"{gpus_per_node}; give the role more nodes"
            )
        used += [0] * (first + role.nodes - len(used))
        if wanted:
            used[first : first + role.nodes] = [offset + wanted] * role.nodes
        placed.append(role._replace(first_node=first, first_gpu=offset if wanted else 0))
    if nodes and len(used) > nodes:
        raise LaunchError(f"the roles need {len(used)} nodes, but nodes is {nodes}; raise it")
    return placed
