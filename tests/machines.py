"""Machines that we lack: generated values, and generated /sys trees."""

from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Gpu, Machine, Numactl
from nodelaunch.spec.plan import AttemptInfo, make_plan
from nodelaunch.spec.world import find_world
from nodelaunch.wording import format_ranges


def plan_for(env=None, gpus=0, topology=None, amd=False, facts=None, **flags):
    gpus = (Gpu(amd=amd),) * gpus if isinstance(gpus, int) else gpus
    machine = Machine("here", "python", env or {}, 64, gpus, topology, Numactl("numactl"))
    machine = machine._replace(**facts or {})
    spec = Spec(words=["train.py"]).replace(**flags)
    spec.check()
    return make_plan(spec, machine, find_world(spec, machine), AttemptInfo("id", "/job"))


def put(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(f"{text}\n")


def write_sysroot(root, nodes=2, cores=4, threads=2, gpu_nodes=(), allowed=None, per_cache=2):
    """Two NUMA nodes a socket, numbered as Linux does: every core's first thread comes first.
    Returns the CPUs of each node.
    """
    total = nodes * cores
    cpu_root, node_cpus = "sys/devices/system/cpu", [[] for _ in range(nodes)]
    put(root, f"{cpu_root}/online", f"0-{total * threads - 1}")
    for core in range(total):
        node = core // cores
        siblings = range(core, total * threads, total)
        node_cpus[node] += siblings
        cache = [
            c for c in range(total) if (c // cores, c // per_cache) == (node, core // per_cache)
        ]
        for cpu in siblings:
            folder = f"{cpu_root}/cpu{cpu}"
            put(root, f"{folder}/topology/thread_siblings_list", format_ranges(siblings))
            put(root, f"{folder}/topology/physical_package_id", node // 2)
            put(root, f"{folder}/cache/index3/level", 3)
            put(root, f"{folder}/cache/index3/shared_cpu_list", format_ranges(cache))
    for node, cpus in enumerate(node_cpus):
        put(root, f"sys/devices/system/node/node{node}/cpulist", format_ranges(cpus))
    for index, node in enumerate(gpu_nodes):
        address = f"0000:{index + 1:02x}:00.0"
        put(root, f"proc/driver/nvidia/gpus/{address}/information", f"GPU UUID: \t GPU-{index}abc")
        put(root, f"sys/bus/pci/devices/{address}/local_cpulist", format_ranges(node_cpus[node]))
    if allowed:
        put(root, "proc/self/status", f"Cpus_allowed_list:\t{format_ranges(allowed)}")
    return node_cpus
