"""This machine's GPUs, found without loading a GPU runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from nodelaunch.host.files import list_folder, read_text
from nodelaunch.host.queries import ask
from nodelaunch.host.sysfs import read_fields, read_list, read_mask
from nodelaunch.plan.machine import Gpu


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
    return _nvidia(root) or tuple(map(Gpu, listed))  # asking makes the files, where it may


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
