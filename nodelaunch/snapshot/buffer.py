"""One of the launcher's memory files, mapped into a rank: filled from the rank's state, read by
it, or sent to a node that lacks it through the job's own process group.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nodelaunch.snapshot.gpu import call_runtime, devices_for, transfer_device
from nodelaunch.snapshot.header import Entry, Header
from nodelaunch.snapshot.layout import Packed, unpack

_PIECE = 64 << 20


class Buffer:
    """Its tensors are made outside inference mode, as they outlive the call that makes them."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned_for = ""  # The GPU for which the memory is pinned, if it is.
        self._has_tried_pinning = False
        self._table = b""
        self._entries: list[Entry] = []
        self._views: list[torch.Tensor] = []  # One for each entry.

    @torch.inference_mode(False)
    def as_bytes(self) -> torch.Tensor:
        if len(self._bytes) != (size := os.fstat(self.fd).st_size):
            if self._pinned_for:
                call_runtime(self._pinned_for, "cudaHostUnregister", self._bytes.data_ptr())
            self._table, self._views = b"", []
            self._pinned_for, self._has_tried_pinning = "", False
            mapped = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._bytes = torch.frombuffer(mapped, dtype=torch.uint8)
        return self._bytes

    def write(self, packed: Packed) -> None:
        """A GPU's tensors are copied on its current stream, behind the work that changes them."""
        gpus = self._prepare(packed.header)
        if gpus and not self._has_tried_pinning:  # Unpinned, the copy is slower but still right.
            self._has_tried_pinning, whole = True, self._bytes
            if call_runtime(gpus[0], "cudaHostRegister", whole.data_ptr(), len(whole), 1):
                self._pinned_for = gpus[0]
        with torch.no_grad():
            if self._views and not gpus and hasattr(torch, "_foreach_copy_"):  # since torch 2.1
                torch._foreach_copy_(self._views, packed.tensors)
            else:
                for view, tensor in zip(self._views, packed.tensors, strict=True):
                    view.copy_(tensor, non_blocking=tensor.is_cuda)
        packed.header.write(self.fd)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()

    @torch.inference_mode(False)
    def read(self, weights_only: bool) -> Any:
        self._prepare(header := Header.read(self.fd))
        devices = devices_for(self._devices)
        tensors = [
            view.to(devices[entry.device], copy=True).requires_grad_(entry.requires_grad)
            for view, entry in zip(self._views, self._entries, strict=True)
        ]
        return unpack(header, tensors, weights_only)

    @torch.inference_mode(False)
    def _prepare(self, header: Header) -> Sequence[str]:
        """Make the views for it. Returns its GPUs."""
        whole = self.as_bytes()
        if header.table != self._table:
            self._entries = header.entries
            self._views = _views(whole, self._entries)
            self._table, self._devices = header.table, {entry.device for entry in self._entries}
        return [name for name in self._devices if name.startswith("cuda")]


def _views(whole: torch.Tensor, entries: Iterable[Entry]) -> list[torch.Tensor]:
    typed: dict[str, tuple[torch.Tensor, int]] = {}
    views = []
    for offset, _, dtype, shape, stride, _, _ in entries:
        if dtype not in typed:
            typed[dtype] = (flat := whole.view(getattr(torch, dtype))), flat.element_size()
        flat, each = typed[dtype]
        views.append(flat.as_strided(shape, stride, offset // each))
    return views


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
