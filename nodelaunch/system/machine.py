"""Gathers the facts about this machine that a plan needs: its GPUs, CPUs and memory nodes. No GPU
runtime is loaded for them.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from nodelaunch.errors import LaunchError
from nodelaunch.spec.machine import Allocation, Cpu, Gpu, Machine, MemoryNode, Numactl, Topology
from nodelaunch.system.files import (
    as_set,
    list_folder,
    read_fields,
    read_list,
    read_mask,
    read_text,
    read_typed_file,
)
from nodelaunch.system.memory import read_cpu_quota
from nodelaunch.system.programs import ask, which

_HOST_FILES = ("PBS_NODEFILE", "LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE")


def read_machine(environ: Mapping[str, str], binding: bool = False) -> Machine:
    root = environ.get("NODELAUNCH_SYSROOT", "")
    cpus, quota = len(allowed_cpus(root)), read_cpu_quota(root)
    machine = Machine(
        host=os.uname().nodename,
        python=sys.executable,
        environ=environ,
        cpus=min(cpus, quota or cpus),
        gpus=read_gpus(root, environ),
        allocation=read_allocation(environ),
        cpu_quota=quota if quota and quota < cpus else None,
        torch=_read_torch_version(environ),
    )
    if "JOB_COMPLETION_INDEX" in environ:
        machine = machine._replace(first_pod=name_first_pod(root, environ, machine.host))
    if not binding:
        return machine
    return machine._replace(topology=read_topology(root), numactl=_try_numactl(environ))


def _read_torch_version(environ: Mapping[str, str]) -> str:
    """From its files, as importing it takes seconds."""
    folders = sys.path[1:]
    if python := environ.get("PYTHON_EXEC"):
        lib = os.path.dirname(os.path.dirname(which(python, environ) or python)) + "/lib"
        folders = [f"{lib}/{name}/site-packages" for name in list_folder(lib) if "python" in name]
    for folder in filter(None, (*environ.get("PYTHONPATH", "").split(":"), *folders)):
        text = read_text(f"{folder}/torch/version.py")
        if text and (found := re.search(r"""(?m)^__version__ = ['"](\d+\.\d+[\w.+]*)""", text)):
            return found[1]
    return ""


def _try_numactl(environ: Mapping[str, str]) -> Numactl:
    """Containers often refuse memory policies, and numactl then refuses to run the rank."""
    path = which("numactl", environ)
    if not path:
        return Numactl(problem="numactl is not installed")
    if problem := ask([path, "-m", "all", "/bin/sh", "-c", ":"], environ, timeout=10).problem:
        return Numactl(problem=f"numactl was refused ({problem})")
    return Numactl(path)


def read_gpus(root: str = "", environ: Mapping[str, str] = {}) -> tuple[Gpu, ...]:
    return _nvidia(root) or _amd(root) or _nvidia_device_files(root) or _ask_driver(root, environ)


def _nvidia(root: str) -> tuple[Gpu, ...]:
    base = f"{root}/proc/driver/nvidia/gpus"
    is_capture = root and not os.path.isdir(f"{root}/dev")
    gpus = []
    for address in list_folder(base):  # PCI order
        info = read_fields(f"{base}/{address}/information")
        # /proc lists every GPU of the host, also those that a container or cgroup withholds.
        minor = info.get("Device Minor")
        if is_capture or minor is None or _can_open(f"{root}/dev/nvidia{minor}"):
            gpus.append(Gpu(info.get("GPU UUID", ""), _local_cpus(root, address), address=address))
    return tuple(gpus)


def _ask_driver(root: str, environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    """/dev/nvidiaN is absent under WSL, and after a boot until some program has used the driver."""
    has_driver = list_folder(f"{root}/proc/driver/nvidia/gpus") or os.path.exists(f"{root}/dev/dxg")
    if not has_driver or any(map(_is_device_file, list_folder(f"{root}/dev"))):
        return ()
    listed = re.findall(r"(?m)^GPU \d+: .*\(UUID: (\S+)\)", ask(["nvidia-smi", "-L"], environ).out)
    # nvidia-smi creates missing device files, if it is allowed to.
    return _nvidia(root) or tuple(map(Gpu, listed))


def _is_device_file(name: str) -> bool:
    return name.startswith("nvidia") and name.removeprefix("nvidia").isdigit()


def _nvidia_device_files(root: str) -> tuple[Gpu, ...]:
    """Some sandboxes pass the devices on, but not the driver's part of /proc."""
    names = filter(_is_device_file, list_folder(f"{root}/dev"))
    return tuple(Gpu() for name in names if _can_open(f"{root}/dev/{name}"))


def _amd(root: str) -> tuple[Gpu, ...]:
    base = f"{root}/sys/class/kfd/kfd/topology/nodes"
    gpus = []
    for node in sorted(list_folder(base), key=lambda name: name.zfill(9)):  # the runtime's order
        words = read_text(f"{base}/{node}/properties").split()
        facts = {k: int(v) for k, v in zip(words[::2], words[1::2], strict=False) if v.isdigit()}
        render = f"/dev/dri/renderD{facts.get('drm_render_minor')}"
        if facts.get("simd_count") and (root or _can_open(render)):
            bus, slot = divmod(facts.get("location_id", 0), 256)
            address = f"{facts.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}"
            uuid = f"GPU-{facts.get('unique_id', 0):016x}"
            gpus.append(Gpu(uuid, _local_cpus(root, address), amd=True))
    return tuple(gpus)


def _can_open(device: str) -> bool:
    # access() obeys the device cgroup, and unlike open() it does not wake the GPU.
    return os.access(device, os.R_OK | os.W_OK)


def _local_cpus(root: str, address: str) -> frozenset[int]:
    device = f"{root}/sys/bus/pci/devices/{address}"
    return read_list(f"{device}/local_cpulist") or read_mask(f"{device}/local_cpus")


def read_allocation(environ: Mapping[str, str]) -> Allocation:
    """The files exist on the job's first host, and maybe on no other."""
    for variable in _HOST_FILES:
        if os.path.isfile(path := environ.get(variable, "")):
            return Allocation(variable, tuple(read_typed_file(path, variable).split()))
    if words := environ.get("LSB_MCPU_HOSTS", "").split():  # "boxa 4 boxb 4"
        counts = (min(int(count), 4096) if count.isdecimal() else 1 for count in words[1::2])
        pairs = zip(words[::2], counts, strict=False)
        return Allocation("LSB_MCPU_HOSTS", tuple(host for host, n in pairs for _ in range(n)))
    hosts = tuple(environ.get("LSB_HOSTS", "").split())
    return Allocation("LSB_HOSTS" if hosts else "", hosts)


def has_uneven_gpus(environ: Mapping[str, str]) -> bool:
    """Whether this is one srun task of several, a node each, on nodes whose GPUs differ in number.

    No variable tells a node how many the others have. Without scontrol, assume as many.
    """
    count = environ.get("SLURM_STEP_NUM_NODES", "1")
    is_mixed = environ.get("SLURM_HET_SIZE", "1") != "1"  # each component asks for its own GPUs
    if is_mixed and count != "1" and environ.get("SLURM_STEP_NUM_TASKS") == count:
        return True
    is_step = {"SLURM_JOB_ID", "SLURM_GPUS_ON_NODE"} <= environ.keys() and count != "1"
    was_even = "SLURM_GPUS_PER_NODE" in environ or "SLURM_GPUS_PER_TASK" in environ
    if not is_step or was_even or environ.get("SLURM_STEP_NUM_TASKS") != count:
        return False
    job = environ["SLURM_JOB_ID"]
    if {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"} <= environ.keys():  # see slurm/script.py
        job = f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    shown = ask(["scontrol", "--details", "show", "job", job], environ)
    nodes = re.findall(r"(?m)^\s*Nodes=.* GRES=(\S*)", shown.out)
    return len({sum(map(int, re.findall(r"gpu[^,(]*:(\d+)\(", gres))) for gres in nodes}) > 1


def slurm_version(environ: Mapping[str, str]) -> tuple[int, ...]:
    """Its year and month; empty if it does not say."""
    found = re.search(r" (\d+)\.(\d+)\.", ask(["sinfo", "--version"], environ).out)
    return (int(found[1]), int(found[2])) if found else ()


def name_first_pod(root: str, environ: Mapping[str, str], host: str) -> str:
    """Pods are called JOB-INDEX. With a subdomain they have names in DNS, and the kubelet writes
    a pod's own into its /etc/hosts. Empty without one.
    """
    own, index = host.partition(".")[0], environ.get("JOB_COMPLETION_INDEX")
    if not (index and own.endswith(f"-{index}")):
        return ""
    names = (name for name in read_text(f"{root}/etc/hosts").split() if name.startswith(f"{own}."))
    return next((f"{own.removesuffix(index)}0{name.removeprefix(own)}" for name in names), "")


def dlts_variables(root: str) -> dict[str, str]:
    """On DLTS clusters, DeepSpeed's elastic mode passes these two on from the pod's file."""
    lines = read_text(f"{root}/dlts-runtime/env/pod.env").splitlines()
    pairs = (line.strip().removeprefix("export ").partition("=") for line in lines)
    return {
        name: value for name, _, value in pairs if name in ("FC_TASKROLE_NAME", "FC_TASK_INDEX")
    }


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
