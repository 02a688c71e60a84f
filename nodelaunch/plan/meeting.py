"""Where and on what terms the nodes of a job meet."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.values import boolean, integer, seconds
from nodelaunch.plan.world import World
from nodelaunch.wording import quoted

T = TypeVar("T")
BUILT_IN = ("static", "c10d")  # the store lives in one of our agents
_PORTS = {"c10d": 29400, "etcd-v2": 2379}
_OURS = {"join_timeout", "timeout", "last_call_timeout", "read_timeout", "is_host"}
_OURS |= {"keep_alive_interval", "keep_alive_max_attempt", "store_type"}


class Meeting(NamedTuple):
    backend: str
    host: str
    port: int
    hosts_store: bool | None  # None: if the endpoint's address is ours
    least: int
    most: int
    node_rank: int | None
    join_timeout: float
    last_call: float
    beat: float
    lost_after: float
    store_timeout: float
    conf: dict[str, str]

    @property
    def store_is_a_node(self) -> bool:
        return self.backend in BUILT_IN and self.conf.get("store_type") != "file"

    def unused_settings(self) -> list[str]:
        return sorted(set(self.conf) - _OURS) if self.backend in BUILT_IN else []


def plan_meeting(spec: Spec, world: World) -> Meeting:
    conf = spec.rdzv_conf or {}
    backend = spec.rdzv_backend
    if backend == "etcd":
        raise LaunchError(
            "--rdzv_backend etcd has no atomic update; use etcd-v2, on the same server"
        )
    if backend != "static" and spec.rdzv_endpoint:
        host, port = spec.rdzv_endpoint[0], spec.rdzv_endpoint[1] or _PORTS.get(backend, 0)
    else:
        host, port = world.master_addr, world.master_port
    least, most = _node_range(spec, world)
    # In a world of its own every node is node 0, which says nothing about its place in the job.
    ranked = world.nodes > 1 and bool("node_rank" in spec.given or spec.world_info or world.origin)
    hosts_store = _setting(conf, "is_host", boolean, None)
    if hosts_store is None and backend == "static" and ranked and not spec.rdzv_endpoint:
        hosts_store = world.node_rank == 0

    beat = max(_setting(conf, "keep_alive_interval", seconds, 1.0), 0.05)
    lost_after = beat * _setting(conf, "keep_alive_max_attempt", integer(2, 10**6), 10)
    join = _setting(conf, "join_timeout", seconds, _setting(conf, "timeout", seconds, 600.0))
    # A store that is one of the nodes is as mortal as they are. etcd is expected to come back.
    store_timeout = 2 * lost_after if backend in BUILT_IN else join
    return Meeting(
        backend=backend,
        host=host,
        port=port,
        hosts_store=hosts_store,
        least=least,
        most=most,
        node_rank=world.node_rank if ranked else None,
        join_timeout=join,
        last_call=_setting(conf, "last_call_timeout", seconds, 2.0),
        beat=beat,
        lost_after=lost_after,
        store_timeout=_setting(conf, "read_timeout", seconds, store_timeout),
        conf=conf,
    )


def fewest_nodes(spec: Spec, named: int) -> int:
    if spec.enable_elastic_training:  # where -1 means no bound
        return max(spec.min_elastic_nodes or 1, 1)
    return spec.nnodes[0] if spec.nnodes else named


def _node_range(spec: Spec, world: World) -> tuple[int, int]:
    least, most = fewest_nodes(spec, world.nodes), spec.nnodes[1] if spec.nnodes else world.nodes
    if spec.enable_elastic_training:
        most = max(spec.max_elastic_nodes or 0, 0) or most
        if least > most:
            raise LaunchError(f"--min_elastic_nodes is {least}, but the most is {most}; lower it")
    if most // spec.node_unit * spec.node_unit < least:
        raise LaunchError(
            f"--node_unit {spec.node_unit} has no multiple from {least} to {most} nodes; change one"
        )
    return least, most


def _setting(conf: Mapping[str, str], key: str, parse: Callable[[str], T], default: T) -> T:
    try:
        return parse(conf[key]) if key in conf else default
    except ValueError as error:
        raise LaunchError(f"--rdzv_conf {key}: {error}, got {quoted(conf[key])}") from None
