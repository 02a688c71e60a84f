"""One of the launcher's memory files, mapped into a rank."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nodelaunch.snapshot.header import Entry, Header
from nodelaunch.snapshot.layout import Packed, unpack


class Buffer:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._is_pinned = False
        self._table = b""
        self._entries: list[Entry] = []
        self._views: list[torch.Tensor] = []  # of those

    def as_bytes(self) -> torch.Tensor:
        if len(self._bytes) != (size := os.fstat(self.fd).st_size):
            if self._is_pinned:
                _cuda_runtime().cudaHostUnregister(self._bytes.data_ptr())
            self._table, self._views, self._is_pinned = b"", [], False
            mapped = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._bytes = torch.frombuffer(mapped, dtype=torch.uint8)
        return self._bytes

    def write(self, packed: Packed) -> None:
        """A GPU's tensors are copied on its current stream, behind the work that changes them."""
        gpus = self._prepare(packed.header)
        if gpus and not self._is_pinned:  # without it the copy is slower, and still right
            _cuda_runtime().cudaHostRegister(self._bytes.data_ptr(), len(self._bytes), 1)
            self._is_pinned = True
        with torch.no_grad():
            if self._views and not gpus and hasattr(torch, "_foreach_copy_"):  # since torch 2.1
                torch._foreach_copy_(self._views, packed.tensors)
            else:
                for view, tensor in zip(self._views, packed.tensors, strict=True):
                    view.copy_(tensor, non_blocking=tensor.is_cuda)
        packed.header.write(self.fd)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def read(self, weights_only: bool, is_replicated: bool) -> Any:
        self._prepare(header := Header.read(self.fd))
        devices = {name: _device_for(name, is_replicated) for name in self._devices}
        tensors = [
            view.to(devices[entry.device], copy=True).requires_grad_(entry.requires_grad)
            for view, entry in zip(self._views, self._entries, strict=True)
        ]
        return unpack(header, tensors, weights_only)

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


def _device_for(name: str, is_replicated: bool) -> str:
    """Replicated state was saved by another rank, and so on another GPU than ours."""
    kind = name.partition(":")[0]
    if kind == "cuda" and not torch.cuda.is_available():
        return "cpu"
    return kind if is_replicated else name


def _cuda_runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
