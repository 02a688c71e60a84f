"""How a job's agents find each other, and on what terms."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.values import boolean, integer, seconds
from nodelaunch.spec.world import World
from nodelaunch.wording import endpoint, quoted

T = TypeVar("T")
BUILT_IN = ("static", "c10d")  # the store lives in one of our agents
_PORTS = {"c10d": 29400, "etcd-v2": 2379}
_OURS = {"join_timeout", "timeout", "last_call_timeout", "read_timeout", "is_host"}
_OURS |= {"keep_alive_interval", "keep_alive_max_attempt", "store_type"}
_BEATS_A_SECOND = 1000  # The most for a whole job. A TCPStore serves some 20,000 calls a second.
_SUBMITTED_PATIENCE = 120.0


class Rendezvous(NamedTuple):
    """The defaults are those of one node. Times are seconds."""

    min_nodes: int = 1
    max_nodes: int = 1
    agents: int | None = 1  # How many agents there will ever be; None if any may come.
    assigns_ranks: bool = False  # Whether the coordinator assigns them, and not each agent's flags.
    beat: float = math.inf  # Between two signs of life, in each direction.
    lost_after: float = math.inf  # Silence before a node that the job can do without is lost.
    required_node_timeout: float = math.inf  # Silence before a node that the job needs is lost.
    coordinator_timeout: float = math.inf  # Silence of the coordinator before an agent exits.
    join_timeout: float = math.inf  # The longest wait for enough nodes.
    last_call: float = 0.0  # The wait for further nodes, once there are enough.

    def limits(self, spec: Spec) -> tuple[int, ...]:
        return self.min_nodes, self.max_nodes, spec.node_unit, spec.restarts


class StoreSpec(NamedTuple):
    backend: str  # torch's name for it; empty for the folder alone
    host: str
    port: int
    is_host: bool | None  # None: if the endpoint's address is ours
    conf: dict[str, str]
    folder: str  # A submitted job's folder. It outlives every node, so elections are held there.

    @property
    def is_on_a_node(self) -> bool:
        return self.backend in BUILT_IN and self.conf.get("store_type") != "file"

    @property
    def ends_with_its_node(self) -> bool:
        """Whether it goes with a node, and the job with it."""
        return self.is_on_a_node and not self.folder

    @property
    def name(self) -> str:
        if self.folder:
            return "the coordinator"
        return f"the rendezvous store at {endpoint(self.host, self.port)}"


def alone(spec: Spec) -> Rendezvous:
    return Rendezvous(beat=_for_hangs(spec, 1.0))


def under_driver(spec: Spec, hosts: int, lost_timeout: float) -> Rendezvous:
    found = _by_flags(spec, hosts, hosts, hosts > 1 and spec.wants_rendezvous)
    return found._replace(
        assigns_ranks=found.assigns_ranks or spec.may_gain_nodes,
        beat=min(found.beat, lost_timeout / 5),
        lost_after=min(found.lost_after, lost_timeout),
        required_node_timeout=lost_timeout,
    )


def is_open_to_others(spec: Spec, hosts: int) -> bool:
    """Whether agents that `run` has not started can join. They can only do so at a store."""
    if not (spec.is_elastic and (spec.rdzv_endpoint or spec.master_port)):
        return False
    return _node_range(spec, hosts)[1] > hosts or spec.rdzv_backend not in BUILT_IN


def through_store(spec: Spec, world: World, store: StoreSpec, step_nodes: int) -> Rendezvous:
    found = _by_flags(spec, world.nodes, step_nodes if store.folder else None, world.has_rendezvous)
    if not store.backend:
        # Slurm ends such a job when a node fails, and a shared folder may stall for minutes.
        beat = _for_hangs(spec, 5 * found.beat)
        return found._replace(beat=beat, lost_after=5 * found.lost_after, join_timeout=math.inf)
    timeout = 4 * found.lost_after if store.ends_with_its_node else found.join_timeout
    is_set = "keep_alive_max_attempt" in store.conf
    patience = found.lost_after * (1 if is_set else 2)
    if store.folder:  # Without spares, Slurm ends or requeues the job, so let Slurm notice first.
        patience = _SUBMITTED_PATIENCE if step_nodes > found.min_nodes else found.join_timeout
    return found._replace(
        required_node_timeout=patience,
        coordinator_timeout=_setting(store.conf, "read_timeout", seconds, timeout),
    )


def find_store(spec: Spec, world: World, job_folder: str) -> StoreSpec:
    """`job_folder` is empty unless the job was submitted."""
    conf, backend = spec.rdzv_conf or {}, spec.rdzv_backend
    if backend == "etcd":
        raise LaunchError(
            "--rdzv_backend etcd has no atomic update; use etcd-v2, with etcd 3.5 or older"
        )
    if backend != "static" and spec.rdzv_endpoint:
        host, port = spec.rdzv_endpoint[0], spec.rdzv_endpoint[1] or _PORTS.get(backend, 0)
    else:
        host, port = world.master_addr, world.master_port
    is_host = _setting(conf, "is_host", boolean, None)
    node_rank = given_node_rank(spec, world)
    if is_host is None and backend == "static" and node_rank is not None and not spec.rdzv_endpoint:
        is_host = node_rank == 0
    store = StoreSpec(backend if world.has_rendezvous else "", host, port, is_host, conf, "")
    is_up_to_us = not store.backend or (store.is_on_a_node and not spec.rdzv_endpoint)
    return store._replace(folder=job_folder) if is_up_to_us else store


def given_node_rank(spec: Spec, world: World) -> int | None:
    # In a world of its own every node is node 0, which says nothing about its place in the job.
    is_given = world.nodes > 1 and ("node_rank" in spec.given or spec.world_info or world.origin)
    return world.node_rank if is_given else None


def unused_settings(spec: Spec) -> list[str]:
    return sorted(set(spec.rdzv_conf or {}) - _OURS) if spec.rdzv_backend in BUILT_IN else []


def _by_flags(spec: Spec, nodes: int, agents: int | None, assigns_ranks: bool) -> Rendezvous:
    conf = spec.rdzv_conf or {}
    least, most = _node_range(spec, nodes) if assigns_ranks else (nodes, nodes)
    beat = max(
        _setting(conf, "keep_alive_interval", seconds, max(least / _BEATS_A_SECOND, 1)), 0.05
    )
    return Rendezvous(
        min_nodes=least,
        max_nodes=most,
        agents=agents,
        assigns_ranks=assigns_ranks,
        beat=_for_hangs(spec, beat),
        lost_after=beat * _setting(conf, "keep_alive_max_attempt", integer(2, 10**6), 5),
        join_timeout=_setting(
            conf, "join_timeout", seconds, _setting(conf, "timeout", seconds, 600.0)
        ),
        last_call=_setting(conf, "last_call_timeout", seconds, 2.0),
    )


def _for_hangs(spec: Spec, beat: float) -> float:
    """Progress travels with the beats."""
    timeouts = filter(None, (spec.hang_timeout, spec.first_progress_timeout))
    return min([beat, *(min(max(timeout / 10, 0.05), 5) for timeout in timeouts)])


def _node_range(spec: Spec, nodes: int) -> tuple[int, int]:
    least, most = spec.nnodes or (nodes, nodes)
    if spec.enable_elastic_training:  # where -1 means no bound
        least = max(spec.min_elastic_nodes or 1, 1)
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
