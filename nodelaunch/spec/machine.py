"""The facts about a machine that a plan depends on, and which of its GPUs the ranks see.

system/machine.py reads the facts. A GPU's id is an opaque string.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
# AMD's other two variables index into this one, so we never change it.
ROCR = "ROCR_VISIBLE_DEVICES"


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
    nodes: tuple[MemoryNode, ...]  # Without the NUMA nodes that are GPU memory.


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

    variable: str = ""  # The variable that lists the visible GPUs.
    slots: tuple[str, ...] = ()


class Machine(NamedTuple):
    host: str
    python: str
    environ: Mapping[str, str]
    cpus: int = 1  # how many we may use
    gpus: tuple[Gpu, ...] = ()
    topology: Topology | None = None  # read only when ranks are to be bound
    numactl: Numactl = Numactl()
    uneven_gpus: bool = False  # True if the nodes of this Slurm job have different numbers of GPUs.
    allocation: Allocation = Allocation()
    cpu_quota: int | None = None  # the CPUs' worth of time that a cgroup allows, where that is less
    torch: str = ""  # its version, for the ranks' interpreter; empty if none was found
    first_pod: str = ""  # of an indexed Job in Kubernetes, by its name in DNS

    @property
    def torch_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]+", self.torch)[:2]))


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1", "::", "0.0.0.0") or address.startswith("127.")


def _split(text: str) -> tuple[str, ...]:
    ids = []
    for id in (part.strip() for part in text.split(",")):
        if not id or id.startswith("-") or id == "NoDevFiles":
            break  # the runtime, too, stops at the first invalid id
        ids.append(id)
    return tuple(ids)


def _is_amd(machine: Machine) -> bool:
    if machine.gpus:
        return machine.gpus[0].amd  # Slurm sets AMD's variables on NVIDIA machines too
    return HIP in machine.environ or (ROCR in machine.environ and CUDA not in machine.environ)


def _rocr(machine: Machine) -> tuple[str, ...] | None:
    return _split(machine.environ[ROCR]) if ROCR in machine.environ and _is_amd(machine) else None


def _indices(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _inherited(machine: Machine) -> tuple[str, ...] | None:
    """The outer bound that the launcher was given, if any."""
    name = HIP if HIP in machine.environ and _is_amd(machine) else CUDA
    if name in machine.environ:
        return _split(machine.environ[name])
    # Docker's runtime names a container's MIG instances here. /proc shows only their GPUs.
    if (given := machine.environ.get("NVIDIA_VISIBLE_DEVICES", "")).startswith("MIG-"):
        return _split(given)
    rocr = _rocr(machine)
    return None if rocr is None else _indices(len(rocr))


def visible_devices(machine: Machine) -> tuple[str, ...]:
    inherited = _inherited(machine)
    return _indices(len(machine.gpus)) if inherited is None else inherited


def resolve_devices(asked: Sequence[str], machine: Machine) -> tuple[str, ...]:
    """The devices that `asked` means: ids in the inherited list, or else indices into it."""
    inherited = _inherited(machine)
    if inherited is None or set(asked) <= set(inherited):
        return tuple(asked)
    if not inherited:
        return ()
    rocr = _rocr(machine) or ()
    by_rocr_id = {id: str(index) for index, id in enumerate(rocr) if str(index) in inherited}
    for meaning in (by_rocr_id, dict(zip(_indices(len(inherited)), inherited, strict=True))):
        if meaning.keys() >= set(asked):
            return tuple(meaning[id] for id in asked)
    raise LaunchError(
        f"the job asks for devices {','.join(asked)}, but this node may use only "
        f"{','.join(inherited)}; name some of those or their positions "
        f"(0 to {len(inherited) - 1}), or unset {ROCR if rocr else CUDA}"
    )


def device_variables(ids: Sequence[str], machine: Machine) -> dict[str, str]:
    return dict.fromkeys((CUDA, HIP) if _is_amd(machine) else (CUDA,), ",".join(ids))


def find_gpu(id: str, machine: Machine) -> Gpu | None:
    """The hardware behind a visible id, where that can be told."""
    rocr = _rocr(machine)
    if rocr is not None:
        id = dict(zip(_indices(len(rocr)), rocr, strict=True)).get(id, "?")
    by_index = dict(zip(_indices(len(machine.gpus)), machine.gpus, strict=True))
    return by_index.get(id) or next((gpu for gpu in machine.gpus if gpu.uuid.startswith(id)), None)
