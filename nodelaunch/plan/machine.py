"""The facts about a machine that a plan depends on. `host/` reads them."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Cpu(NamedTuple):
    """One hardware thread. `core` and `cache` are the lowest CPU that shares each with it."""

    id: int
    core: int
    cache: int
    socket: int
    node: int
    capacity: int = 0  # differs between the fast and slow cores of one chip


class MemoryNode(NamedTuple):
    id: int
    cpus: frozenset[int]  # empty for high-bandwidth memory and the like
    usable: bool  # it has memory, and our cpuset allows it
    nearest: tuple[int, ...] = ()  # the nodes with CPUs that are closest to it


class Topology(NamedTuple):
    cpus: tuple[Cpu, ...]  # only those that we may use
    nodes: tuple[MemoryNode, ...]  # without the GPUs' own


class Gpu(NamedTuple):
    uuid: str = ""
    cpus: frozenset[int] = frozenset()  # the CPUs next to it, when known
    amd: bool = False
    address: str = ""  # on the PCI bus, when known


class Numactl(NamedTuple):
    path: str | None = None  # None when it cannot be used
    problem: str = ""


class Allocation(NamedTuple):
    """The hosts that PBS or LSF has given the job, once for each of their slots."""

    variable: str = ""  # that names them
    slots: tuple[str, ...] = ()


class Machine(NamedTuple):
    host: str
    python: str
    environ: Mapping[str, str]
    cpus: int = 1  # how many we may use
    gpus: tuple[Gpu, ...] = ()
    topology: Topology | None = None  # read only when ranks are to be bound
    numactl: Numactl = Numactl()
    uneven_gpus: bool = False  # among the nodes of its Slurm job, which then needs a rendezvous
    allocation: Allocation = Allocation()
    cpu_quota: int | None = None  # the CPUs' worth of time that a cgroup allows, where that is less
    torch: str = ""  # its version, for the ranks' interpreter; empty if none was found
    first_pod: str = ""  # of an indexed Job in Kubernetes, by its name in DNS

    @property
    def torch_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]+", self.torch)[:2]))


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1", "::", "0.0.0.0") or address.startswith("127.")
