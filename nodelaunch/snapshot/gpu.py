"""What snapshots need to know of a rank's GPUs, and of NCCL."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def present_gpu() -> int:
    """The one that this rank works on. A script need never call set_device, so the current device
    says something only if it is not the first.
    """
    bound = getattr(dist.group.WORLD, "bound_device_id", None) if has_group() else None
    if bound is not None and bound.type == "cuda" and bound.index is not None:
        return int(bound.index)
    if current := torch.cuda.current_device():
        return current
    given = next(iter(_given_gpus()), 0)
    uses_first = torch.cuda.memory_allocated(0) and not torch.cuda.memory_allocated(given)
    return 0 if uses_first else given


def _given_gpus() -> list[int]:
    given = map(int, filter(None, os.environ.get("NODELAUNCH_DEVICES", "").split(",")))
    return [index for index in given if index < torch.cuda.device_count()]


def devices_for(saved: Collection[str]) -> dict[str, str]:
    """Where the tensors of each saved device go. The rank may have had other GPUs then, and
    replicated state was saved by another rank.
    """
    gpus = sorted(int(name[5:]) for name in saved if name.startswith("cuda:"))
    devices = {name: name for name in saved}
    if gpus and not torch.cuda.is_available():
        devices |= {f"cuda:{index}": "cpu" for index in gpus}
    elif gpus:
        moved = move_gpus(gpus, present_gpu(), _given_gpus(), torch.cuda.device_count())
        devices |= {f"cuda:{old}": f"cuda:{new}" for old, new in zip(gpus, moved, strict=True)}
    return devices


def move_gpus(saved: Sequence[int], present: int, given: Sequence[int], count: int) -> list[int]:
    if len(given) > 1:  # Under --gpus_per_rank, a tensor keeps its place among the rank's GPUs.
        return [given[index % len(given)] for index in saved]
    if present in saved and max(saved) < count:
        return list(saved)
    return [(present + index - saved[0]) % count for index in saved]


def transfer_device() -> torch.device:
    """One that the default group can broadcast from. After a bare init_process_group(), only
    get_backend_config() names the backends.
    """
    describe = getattr(dist, "get_backend_config", dist.get_backend)  # since torch 2.0
    if "nccl" in describe() and torch.cuda.is_available():
        return torch.device("cuda", present_gpu())
    return torch.device("cpu")


def has_aborted_collective() -> bool:
    """NCCL's watchdog aborts a failed collective before it ends the process, and the script runs on
    in between with values that were never reduced. The watchdog notes its error first.
    """
    if not (has_group() and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
        return False
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError, AttributeError):  # The group's backend is not NCCL.
            backend: Any = group._get_backend(torch.device("cuda"))
            if backend.get_error().name != "SUCCESS":
                return True
    return False


def call_runtime(gpu: str, function: str, *arguments: int) -> bool:
    """Whether it has succeeded. The CUDA runtime keeps an error for the calling thread, whose next
    kernel launch would report it, so the call gets a thread of its own.
    """
    codes: list[int] = []

    def call() -> None:
        torch.cuda.set_device(gpu)  # Otherwise the call would make a context on the first GPU.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        codes.append(int(getattr(runtime, function)(*arguments)))

    with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
        (thread := threading.Thread(target=call)).start()
        thread.join()
    return codes == [0]
