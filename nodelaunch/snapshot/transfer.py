"""Brings replicated state to a node that lacks it, through the job's own process group."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist

from nodelaunch.snapshot.buffer import Buffer
from nodelaunch.snapshot.gpu import transfer_device
from nodelaunch.snapshot.header import Header

_PIECE = 64 << 20


@torch.inference_mode(False)
def broadcast(buffer: Buffer | None, source: int, reserve: Callable[[int], None]) -> None:
    """Every rank takes part. One with no `buffer` throws the bytes away."""
    is_source = dist.get_rank() == source
    device = transfer_device()
    total = torch.tensor(Header.read(buffer.fd).end if buffer and is_source else 0, device=device)
    dist.broadcast(total, source)
    size = int(total)
    if buffer:
        reserve(size)
    staging = torch.empty(min(size, _PIECE), dtype=torch.uint8, device=device)
    for start in range(0, size, _PIECE):
        piece = staging[: size - start]
        if buffer and is_source:
            piece.copy_(buffer.as_bytes()[start : start + len(piece)])
        dist.broadcast(piece, source)
        if buffer and not is_source:
            buffer.as_bytes()[start : start + len(piece)].copy_(piece)
