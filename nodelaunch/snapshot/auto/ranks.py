"""What the ranks of a training tell each other, through its own process group and store."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nodelaunch.snapshot.gpu import has_group, transfer_device
from nodelaunch.snapshot.pieces import Path, join, split

T = TypeVar("T")
_PATIENCE = timedelta(seconds=30)
_keys: list[str] = []  # Those of the meetings so far, which rank 0 has yet to delete.


def _is_alone() -> bool:
    return not has_group() or dist.get_world_size() == 1


def from_rank_0(value: T) -> T:
    return _broadcast(value, 0)


def _broadcast(value: T, source: int) -> T:
    values = [value]
    if not _is_alone():
        dist.broadcast_object_list(values, source, device=transfer_device())
    return values[0]


def gather(value: T) -> list[T]:
    if _is_alone():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def share(value: Any) -> Any:
    """At most one rank has a value. The others get it, one tensor at a time and on the CPU."""
    if _is_alone():
        return value
    device, rank = transfer_device(), dist.get_rank()
    holder = torch.tensor(-1 if value is None else rank, device=device)
    dist.all_reduce(holder, dist.ReduceOp.MAX)
    if (source := int(holder)) < 0:
        return None
    tensors: dict[Path, torch.Tensor] = {}
    rest = split(value, (), tensors)
    rest, forms = _broadcast((rest, {p: (t.shape, t.dtype) for p, t in tensors.items()}), source)
    for path, (shape, dtype) in forms.items():
        data = (
            tensors[path].to(device)
            if rank == source
            else torch.empty(shape, dtype=dtype, device=device)
        )
        if data.numel():
            dist.broadcast(data.view(-1).view(torch.uint8), source)
        if rank != source:
            tensors[path] = data.cpu()
    return join(rest, (), tensors.get)


def all_come_to(meeting: str) -> bool:
    """Whether every rank calls this in time. All that do get the same answer. Unlike a barrier, it
    cannot be taken for one of the script's collectives by a rank that has gone on.
    """
    if _is_alone():
        return True
    store = dist.distributed_c10d._get_default_store()
    count, verdict = f"nodelaunch/{meeting}/count", f"nodelaunch/{meeting}/verdict"
    is_last = store.add(count, 1) == dist.get_world_size()
    if not is_last:
        with contextlib.suppress(RuntimeError):  # The time is up.
            store.wait([verdict], _PATIENCE)
    have_come: bool = store.compare_set(verdict, "", "yes" if is_last else "no") == b"yes"
    if dist.get_rank() == 0:
        while have_come and _keys:  # Every rank has left the earlier meetings.
            store.delete_key(_keys.pop())
        _keys.extend((count, verdict))
    return have_come
