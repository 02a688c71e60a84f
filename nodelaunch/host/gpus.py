"""This machine's GPUs, found without loading a GPU runtime."""

from __future__ import annotations

import os

from nodelaunch.host.sysfs import list_folder, read_fields, read_list, read_mask
from nodelaunch.plan.machine import Gpu


def read_gpus(root: str = "") -> tuple[Gpu, ...]:
    return _nvidia(root)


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


def _can_open(device: str) -> bool:
    # access() obeys the device cgroup, and unlike open() it does not wake the GPU.
    return os.access(device, os.R_OK | os.W_OK)


def _local_cpus(root: str, address: str) -> frozenset[int]:
    device = f"{root}/sys/bus/pci/devices/{address}"
    return read_list(f"{device}/local_cpulist") or read_mask(f"{device}/local_cpus")
