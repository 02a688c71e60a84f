"""One of the launcher's memory files, mapped into a rank: filled from the rank's state, read by
it, or sent to a node that lacks it through the job's own process group.
"""

from __future__ import annotations

import mmap
import os
import zlib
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
        self._mapped: mmap.mmap | bytes = b""
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned_for = ""  # The GPU for which the memory is pinned, if it is.
        self._has_tried_pinning = False
        self._table = b""
        self.entries: list[Entry] = []
        self.views: list[torch.Tensor] = []  # One for each entry.

    @torch.inference_mode(False)
    def as_bytes(self) -> torch.Tensor:
        if len(self._bytes) != (size := os.fstat(self.fd).st_size):
            if self._pinned_for:
                call_runtime(self._pinned_for, "cudaHostUnregister", self._bytes.data_ptr())
            self._table, self.views = b"", []
            self._pinned_for, self._has_tried_pinning = "", False
            self._mapped = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._bytes = torch.frombuffer(self._mapped, dtype=torch.uint8)
        return self._bytes

    def close(self) -> None:
        """The memory stays mapped for as long as any tensor of it lives."""
        os.close(self.fd)
        self._mapped, self._bytes, self.views = b"", self._bytes.new_empty(0), []

    def prepare_to_write(self, header: Header) -> None:
        """Map and pin the memory, unless that has been done."""
        gpus = self._prepare(header)
        if gpus and not self._has_tried_pinning:  # Unpinned, the copy is slower but still right.
            self._has_tried_pinning, whole = True, self._bytes
            if call_runtime(gpus[0], "cudaHostRegister", whole.data_ptr(), len(whole), 1):
                self._pinned_for = gpus[0]

    def write(self, packed: Packed) -> None:
        """A GPU's tensors are copied on its current stream, behind the work that changes them."""
        gpus = self._prepare(packed.header)
        with torch.no_grad():
            if self.views and not gpus and hasattr(torch, "_foreach_copy_"):  # since torch 2.1
                torch._foreach_copy_(self.views, packed.tensors)
            else:
                for view, tensor in zip(self.views, packed.tensors, strict=True):
                    view.copy_(tensor, non_blocking=tensor.is_cuda)
        packed.header.write(self.fd)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()

    @torch.inference_mode(False)
    def read(self, weights_only: bool, on_cpu: bool = False) -> Any:
        """The state, with a copy of each tensor that it names."""
        self._prepare(header := Header.read(self.fd))
        devices = dict.fromkeys(self._devices, "cpu") if on_cpu else devices_for(self._devices)

        def copy_of(number: int) -> torch.Tensor:
            entry = self.entries[number]
            copy = self.views[number].to(devices[entry.device], copy=True)
            return copy.requires_grad_(entry.requires_grad)

        return unpack(header, copy_of, weights_only)

    @torch.inference_mode(False)
    def _prepare(self, header: Header) -> Sequence[str]:
        """Make the views for it. Returns its GPUs."""
        whole = self.as_bytes()
        if header.table != self._table:
            self.entries = header.entries
            self.views = _views(whole, self.entries)
            self._table, self._devices = header.table, {entry.device for entry in self.entries}
        return [name for name in self._devices if name.startswith("cuda")]

    def checksum(self, number: int) -> int:
        offset, size, *_ = self.entries[number]
        return zlib.crc32(memoryview(self._mapped)[offset : offset + size])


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
def broadcast(buffer: Buffer | None, source: int, reserve: Callable[[Buffer, int], None]) -> None:
    """Every rank takes part. One with no `buffer` throws the bytes away."""
    is_source = dist.get_rank() == source
    device = transfer_device()
    total = torch.tensor(Header.read(buffer.fd).end if buffer and is_source else 0, device=device)
    dist.broadcast(total, source)
    size = int(total)
    if buffer:
        reserve(buffer, size)
    staging = torch.empty(min(size, _PIECE), dtype=torch.uint8, device=device)
    for start in range(0, size, _PIECE):
        piece = staging[: size - start]
        if buffer and is_source:
            piece.copy_(buffer.as_bytes()[start : start + len(piece)])
        dist.broadcast(piece, source)
        if buffer and not is_source:
            buffer.as_bytes()[start : start + len(piece)].copy_(piece)
