"""This machine's GPUs, found without loading a GPU runtime."""

from __future__ import annotations

import os

from nodelaunch.host.sysfs import list_folder, read_fields, read_list, read_mask, read_text
from nodelaunch.plan.machine import Gpu


def read_gpus(root: str = "") -> tuple[Gpu, ...]:
    return _nvidia(root) or _amd(root) or _nvidia_device_files(root)


def _nvidia(root: str) -> tuple[Gpu, ...]:
    base = f"{root}/proc/driver/nvidia/gpus"
    gpus = []
    for address in list_folder(base):  # PCI order
        info = read_fields(f"{base}/{address}/information")
        # /proc lists every GPU of the host, also those that a container or cgroup withholds.
        minor = info.get("Device Minor")
        if root or minor is None or _can_open(f"/dev/nvidia{minor}"):
            gpus.append(Gpu(info.get("GPU UUID", ""), _local_cpus(root, address)))
    return tuple(gpus)


def _nvidia_device_files(root: str) -> tuple[Gpu, ...]:
    """Some sandboxes pass the devices on, but not the driver's part of /proc."""
    names = [name for name in list_folder(f"{root}/dev") if name.removeprefix("nvidia").isdigit()]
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
