"""The rank program of `nodelaunch check`: describes its host, then times its device and links."""

from __future__ import annotations

import json
import os
import platform
import resource
import sys
import time
from datetime import timedelta
from typing import Any

from nodelaunch import __version__
from nodelaunch.system import network
from nodelaunch.system.memory import read_memory
from nodelaunch.wording import amount

MARK = "@check@"
_BYTES = 16 << 20
_REPEATS = 3


def tell(**facts: object) -> None:
    told = {"node": int(os.environ["GROUP_RANK"]), **facts}
    print(f"{MARK}{json.dumps(told)}", flush=True)


def main() -> None:
    import torch
    import torch.distributed as dist

    gpus, is_first = torch.cuda.device_count(), os.environ["LOCAL_RANK"] == "0"
    if is_first:
        _describe_host(torch, gpus)
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=float(sys.argv[1]))
    dist.init_process_group("nccl" if gpus else "gloo", timeout=timeout)
    rank, everyone = dist.get_rank(), list(range(dist.get_world_size()))
    rate = _time_all_reduce(torch, device, everyone, None)
    if is_first:
        tell(bandwidth=rate)
    model = torch.cuda.get_device_name(device) if gpus else "cpu"
    tell(matmul=[rank, str(device), model, _time_matmul(torch, device)])

    nodes = torch.zeros(len(everyone), device=device)
    nodes[rank] = int(os.environ["GROUP_RANK"])
    dist.all_reduce(nodes)
    firsts = sorted({node: r for r, node in reversed(list(enumerate(nodes.tolist())))}.values())
    pairs = list(zip(firsts, [*firsts[1:], firsts[0]], strict=True)) if firsts[2:] else []
    groups = [dist.new_group(sorted(pair), timeout) for pair in pairs]
    # Every other link first, so that a host works on one at a time and few wait.
    for link in [*range(0, len(pairs), 2), *range(1, len(pairs), 2)]:
        if rank in pairs[link]:
            rate = _time_all_reduce(torch, device, sorted(pairs[link]), groups[link])
            if rank == pairs[link][0]:
                tell(to_next=rate)
    dist.all_reduce(nodes)  # rank 0 has the store, and must stay to the end
    nodes[0].item()
    dist.destroy_process_group()


def _describe_host(torch: Any, gpus: int) -> None:
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    master = next(iter(network.resolve(os.environ["MASTER_ADDR"])), "")
    tell(
        versions=f"{__version__}, {platform.python_version()}, {torch.__version__}",
        devices=f"{gpus} x {torch.cuda.get_device_name(0)}" if gpus else "no GPU",
        address=network.source_for(master) or "no route",
        shm=amount(read_memory().shm_free),
        files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        memlock="unlimited" if locked == resource.RLIM_INFINITY else amount(locked),
    )


def _time_all_reduce(torch: Any, device: Any, ranks: list[int], group: Any) -> float:
    """Bus bandwidth in bytes a second, as nccl-tests define it."""
    dist, size, times = torch.distributed, len(ranks), []
    for _ in range(_REPEATS):
        numbers = torch.full((_BYTES // 4,), ranks.index(dist.get_rank()) + 1.0, device=device)
        dist.all_reduce(first := numbers[:1].clone(), group=group)  # so that all start together
        first.item()
        began = time.perf_counter()
        dist.all_reduce(numbers, group=group)
        numbers[0].item()  # waits for a GPU
        times.append(time.perf_counter() - began)
        if not torch.allclose(numbers, torch.tensor(size * (size + 1) / 2, device=device)):
            sys.exit("the all-reduce gave a wrong sum")
    return 2 * (size - 1) / size * _BYTES / min(times)


def _time_matmul(torch: Any, device: Any) -> float:
    """Operations a second. A GPU works for two seconds, so that heat or a power cap can show, and
    its last times count. A CPU counts at its best, as others may share it.
    """
    is_gpu = device.type == "cuda"
    side, dtype, seconds = (8192, torch.float16, 2.0) if is_gpu else (256, torch.float32, 0.3)
    matrix, times = torch.randn(side, side, dtype=dtype, device=device), list[float]()
    while len(times) < 10 or sum(times[1:]) < seconds:
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times[-10:] if is_gpu else times)


if __name__ == "__main__":
    main()
