"""Takes a state apart into its tensors and the rest, and puts it together again."""

from __future__ import annotations

import functools
import io
import json
import math
import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nodelaunch.errors import SnapshotError
from nodelaunch.snapshot.header import ALIGNMENT, Entry, Header

Form = tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device, bool]


# These classes are not made for each call. A class is a reference cycle, which would keep the
# state's tensors, and their GPU memory, until the garbage collector next ran.
class _SkeletonPickler(pickle.Pickler):
    """Pickles each tensor as its number in `tensors`."""

    def __init__(self, file: io.BytesIO, is_replicated: bool) -> None:
        super().__init__(file, protocol=2)  # torch.load needs protocol 2.
        self.tensors: list[torch.Tensor] = []
        self.forms: list[Form] = []
        self._at_address: dict[int, list[int]] = {}
        self._is_replicated = is_replicated
        self.weights: dict[int, str] = {}  # By number: the tensors whose key has "weight" in it.
        self._key = ""  # The last text, which in a dict is the key of the value that follows.
        self._wrappers_key = ""  # That of a Parameter or DTensor whose plain tensor is yet to come.

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not torch.Tensor:
            if type(value) is str:
                self._key = value
            elif isinstance(value, torch.Tensor):
                self._wrappers_key = self._wrappers_key or self._key
                if self._is_replicated and type(value).__name__ == "DTensor":
                    _refuse_shards(value)
            return None
        key, self._key, self._wrappers_key = self._wrappers_key or self._key, "", ""
        if value.layout is not torch.strided or value.is_quantized or value.is_meta:
            return None
        form = (value.dtype, value.shape, value.stride(), value.device, value.requires_grad)
        known = self._at_address.setdefault(value.data_ptr(), [])
        for number in known:  # Tied tensors are saved once.
            if self.forms[number] == form and _signs(self.tensors[number]) == _signs(value):
                return number
        if "weight" in key:
            self.weights[len(self.tensors)] = key
        known.append(len(self.tensors))
        self.tensors.append(value)
        self.forms.append(form)
        return known[-1]


class _SkeletonUnpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensor_of: Callable[[int], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton), encoding="utf-8")
        self._tensor_of = tensor_of

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensor_of(number)


class Packed:
    """Subclasses, such as DTensor and Parameter, and sparse tensors pickle as plain ones."""

    def __init__(
        self,
        state: object,
        is_replicated: bool,
        leading: Sequence[torch.Tensor] = (),
        leading_forms: Sequence[Form] = (),
    ) -> None:
        """The `leading` tensors get the first numbers, although `state` does not hold them."""
        pickler = _SkeletonPickler(skeleton := io.BytesIO(), is_replicated)
        pickler.tensors += leading
        pickler.forms += leading_forms
        pickler.dump(state)
        self.tensors, self.weights = pickler.tensors, pickler.weights
        start, table, self.host_size = _lay_out(tuple(pickler.forms))
        self.header = Header(start, table, skeleton.getvalue())
        self.size = self.header.end

    def why_unsafe(self) -> str:
        """Why load() would refuse it from disk; empty if it would not."""
        try:
            from nodelaunch.snapshot.safeloading import unpickle_safely

            unpickle_safely(self.header.skeleton, self.tensors.__getitem__)
        except pickle.UnpicklingError as error:
            return _explain(error)
        except Exception:  # This is only a check, and must not fail the save.
            return ""
        return ""


def _signs(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def _refuse_shards(value: Any) -> None:
    if not all(placement.is_replicate() for placement in value.placements):
        raise ValueError("this state has a sharded DTensor, so it is not replicated=True")


@functools.lru_cache(maxsize=1)  # A step's tensors mostly have the forms of the last step's.
def _lay_out(forms: Sequence[Form]) -> tuple[int, bytes, int]:
    """Where the table begins, the table, and the size of the tensors that are on the CPU."""
    entries, offset = [], ALIGNMENT
    for dtype, shape, stride, device, requires_grad in forms:
        size = shape.numel() * torch.empty(0, dtype=dtype, device="cpu").element_size()
        name = str(dtype).removeprefix("torch.")
        dense = _dense_strides(shape, stride)
        entries.append(Entry(offset, size, name, shape, dense, str(device), requires_grad))
        offset += -(-size // ALIGNMENT) * ALIGNMENT
    host_size = sum(entry.size for entry in entries if entry.device == "cpu")
    return offset, json.dumps(entries).encode(), host_size


def _dense_strides(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """The same strides if they leave no gaps and no overlaps, as with channels_last. To ask
    empty_like() of a meta tensor would cost the first save a second of imports.
    """
    dense, size = list(stride), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (stride[dim] or math.inf, -dim)):
        if shape[dim] > 1:
            dense[dim], size = size, size * shape[dim]
    return tuple(dense)


def unpack(header: Header, make: Callable[[int], torch.Tensor], weights_only: bool) -> Any:
    """`make` gives the tensor of a number, and is asked only once for a tied one."""
    tensors = functools.cache(make)
    if not (weights_only and header.is_from_disk):
        return _SkeletonUnpickler(header.skeleton, tensors).load()
    from nodelaunch.snapshot.safeloading import unpickle_safely

    try:
        return unpickle_safely(header.skeleton, tensors)
    except pickle.UnpicklingError as error:
        raise SnapshotError(f"the snapshot on disk is not loaded: {_explain(error)}") from None


def _explain(error: pickle.UnpicklingError) -> str:
    found = re.search(r"GLOBAL (\S+)", str(error))
    return (
        f"it holds more than tensors and plain values ({found[1] if found else error}), and to "
        "read it could run code from the file. Save such an object's state_dict(), or allow its "
        "class with torch.serialization.add_safe_globals, or load with weights_only=False"
    )
