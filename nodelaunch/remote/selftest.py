"""The rank program of `nodelaunch check`: describes its host, then all-reduces."""

from __future__ import annotations

import json
import os
import platform
import resource
import sys
import time
from datetime import timedelta

from nodelaunch import __version__
from nodelaunch.host import network
from nodelaunch.host.memory import read_memory
from nodelaunch.wording import amount

MARK = "@check@"
_BYTES = 16 << 20
_REPEATS = 3


def tell(**facts: object) -> None:
    if os.environ["LOCAL_RANK"] == "0":
        print(f"{MARK}{json.dumps({'node': int(os.environ['GROUP_RANK']), **facts})}", flush=True)


def main() -> None:
    import torch
    import torch.distributed as dist

    gpus = torch.cuda.device_count()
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
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if gpus else "gloo", timeout=timedelta(seconds=float(sys.argv[1]))
    )
    size, times = dist.get_world_size(), []
    for _ in range(_REPEATS):
        numbers = torch.full((_BYTES // 4,), dist.get_rank() + 1.0, device=device)
        dist.all_reduce(
            torch.zeros(1, device=device).add_(numbers[0])
        )  # so that all start together
        numbers[0].item()
        began = time.perf_counter()
        dist.all_reduce(numbers)
        numbers[0].item()  # waits for a GPU
        times.append(time.perf_counter() - began)
        if not torch.allclose(numbers, torch.tensor(size * (size + 1) / 2, device=device)):
            sys.exit("the all-reduce gave a wrong sum")
    rate = 2 * (size - 1) / size * _BYTES / min(times)  # bus bandwidth, as nccl-tests define it
    tell(bandwidth=f"{rate / 1e9:.2f} GB/s" if size > 1 else "one rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
