"""Joins the job's process group, on NCCL if there is a GPU."""

from __future__ import annotations

import datetime
import os

import torch
import torch.distributed as dist


def join(timeout: float = 600) -> torch.device:
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
        if int(os.environ["WORLD_SIZE"]) > gpus:
            # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
            host = f"host{os.environ['RANK']}"
            os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            os.environ["LOCAL_RANK"] = str(device.index)
    dist.init_process_group("nccl" if gpus else "gloo", timeout=datetime.timedelta(seconds=timeout))
    return device


def is_first_attempt() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"


def say(text: str) -> None:
    """In one write, since torchrun's ranks share their output."""
    print(f"{text}\n", end="", flush=True)
