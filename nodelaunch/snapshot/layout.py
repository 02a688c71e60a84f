"""Takes a state apart into its tensors and the rest, and puts it together again."""

from __future__ import annotations

import functools
import io
import json
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.snapshot.header import ALIGNMENT, Entry, Header

Form = tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device, bool]


class Packed:
    """Subclasses, such as DTensor and Parameter, and sparse tensors pickle as plain ones."""

    def __init__(self, state: object, is_replicated: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        numbers: dict[tuple[int, Form], int] = {}
        tensor, strided = torch.Tensor, torch.strided

        def number_of(value: Any) -> int | None:
            if type(value) is not tensor:
                if is_replicated and type(value).__name__ == "DTensor":
                    _refuse_shards(value)
                return None
            if value.layout is not strided or value.is_quantized or value.is_meta:
                return None
            if value.is_conj() or value.is_neg():
                value = value.resolve_conj().resolve_neg()
            form = (value.dtype, value.shape, value.stride(), value.device, value.requires_grad)
            number = numbers.setdefault(
                (value.data_ptr(), form), len(numbers)
            )  # tied ones share it
            if number == len(self.tensors):
                self.tensors.append(value)
            return number

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(number_of)

        Pickler(skeleton := io.BytesIO(), protocol=2).dump(state)  # as torch.load wants it
        start, table = _lay_out(tuple([form for _, form in numbers]))
        self.header = Header(start, table, skeleton.getvalue())
        self.size = self.header.end


def _refuse_shards(value: Any) -> None:
    if not all(placement.is_replicate() for placement in value.placements):
        raise ValueError("this state has a sharded DTensor, so it is not replicated=True")


@functools.lru_cache(maxsize=1)  # it is mostly that of the last step
def _lay_out(forms: Sequence[Form]) -> tuple[int, bytes]:
    entries, offset = [], ALIGNMENT
    for dtype, shape, stride, device, requires_grad in forms:
        # The same strides if it has no gaps and no overlaps, as with channels_last.
        dense = torch.empty_like(torch.empty_strided(shape, stride, dtype=dtype, device="meta"))
        size, name = dense.numel() * dense.element_size(), str(dtype).removeprefix("torch.")
        entries.append(Entry(offset, size, name, shape, dense.stride(), str(device), requires_grad))
        offset += -(-size // ALIGNMENT) * ALIGNMENT
    return offset, json.dumps(entries).encode()


def unpack(header: Header, tensors: Sequence[torch.Tensor], weights_only: bool) -> Any:
    is_guarded = weights_only and header.is_from_disk
    base: Any = pickle.Unpickler
    if is_guarded:
        from torch._weights_only_unpickler import Unpickler

        base = Unpickler
    unpickler = type("Unpickler", (base,), {"persistent_load": tensors.__getitem__})
    try:
        return unpickler(io.BytesIO(header.skeleton), encoding="utf-8").load()
    except pickle.UnpicklingError as error:
        if not is_guarded:
            raise
        raise LaunchError(
            "the snapshot on disk holds more than tensors and plain values, and to read it could "
            f"run code from it: {error} If you trust it, call snapshot.load(weights_only=False)",
            LAUNCH_FAILED,
        ) from None
