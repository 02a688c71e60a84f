"""How a `State` lies in a rank's buffer. Its tensors are taken out of their dicts and lists, and
the rank saves a *piece* of each: its shard of a DTensor, or its share of a tensor that several
ranks have alike.

The saved value is {MARK: VERSION, "kinds", "values", "pieces"}. The first two of those are by
object, and "pieces" is JSON that says where each of the buffer's first tensors belongs.
"""

from __future__ import annotations

import copy
import functools
import json
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nodelaunch.snapshot.archive import check_version

MARK, VERSION = "nodelaunch.State", 1
DICTS = (dict, OrderedDict)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOT_NESTED = {int, float, bool, str, bytes, tuple, type(None)}

Path = tuple[Any, ...]  # An object's name, and then keys and indexes.
Shape = tuple[int, ...]


class Piece(NamedTuple):
    path: Path
    number: int  # Among the buffer's tensors; -1 if other ranks have saved all of this one.
    dtype: str
    device: str
    shape: Shape  # Of the whole tensor.
    offsets: Shape  # Of the piece in that.
    sizes: Shape
    is_distributed: bool = False
    is_weight: bool = False
    is_checked: bool = False  # For values that are not finite.

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)


class Shard(NamedTuple):
    """What one rank has saved, but for the bytes of its pieces."""

    kinds: dict[str, str]  # Each object's `Adapter.kind`.
    values: dict[str, Any]  # Each object's state, with None in the place of each piece.
    pieces: list[Piece]

    @staticmethod
    def of(saved: dict[str, Any]) -> Shard:
        check_version(saved[MARK], VERSION, "this snapshot")
        rows = json.loads(saved["pieces"])
        pieces = [Piece._make(tuple(f) if type(f) is list else f for f in row) for row in rows]
        return Shard(saved["kinds"], saved["values"], pieces)


def is_state(saved: object) -> bool:
    return type(saved) is dict and MARK in saved


def describe(path: Path) -> str:
    return ".".join(map(str, path))


def split(value: Any, path: Path, tensors: dict[Path, torch.Tensor]) -> Any:
    """Returns `value` without its tensors, which go into `tensors`. What cannot be cut into pieces,
    such as a sparse tensor or anything inside a tuple, stays in it.
    """
    kind = type(value)
    if kind in _PLAIN or kind.__name__ == "DTensor":
        if _is_dense(value) if kind in _PLAIN else _has_region(value):
            tensors[path] = value
            return None
    elif kind in DICTS and {*map(type, value)} <= {str, int}:
        rest = copy.copy(value)  # A module's state has its versions in an attribute.
        for key, item in value.items():
            rest[key] = split(item, (*path, key), tensors)
        return rest
    elif kind is list and not {*map(type, value)} <= _NOT_NESTED:
        return [split(item, (*path, index), tensors) for index, item in enumerate(value)]
    return value


def join(value: Any, path: Path, tensor_at: Callable[[Path], torch.Tensor | None]) -> Any:
    """The reverse of `split`."""
    if value is None:
        return tensor_at(path)
    if type(value) in DICTS:
        whole = copy.copy(value)
        for key, item in value.items():
            whole[key] = join(item, (*path, key), tensor_at)
        return whole
    if type(value) is list and not {*map(type, value)} <= _NOT_NESTED - {type(None)}:
        return [join(item, (*path, index), tensor_at) for index, item in enumerate(value)]
    return value


def is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor if type(tensor) in _PLAIN else tensor._local_tensor
    return local


def whole_piece(path: Path, tensor: Any) -> Piece:
    """All that this rank has of the tensor."""
    local, shape = local_part(tensor), tuple(tensor.shape)
    offsets = _offsets(tensor._spec) if is_distributed(tensor) else None
    dtype, device = str(local.dtype).removeprefix("torch."), local.device.type
    place = (offsets or (0,) * len(shape), tuple(local.shape))
    return Piece(path, -1, dtype, device, shape, *place, is_distributed(tensor))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _has_region(tensor: Any) -> bool:
    """Whether the DTensor's local part is a plain block of the whole."""
    return type(tensor._local_tensor) in _PLAIN and _offsets(tensor._spec) is not None


def _offsets(spec: Any) -> Shape | None:
    coordinate = spec.mesh.get_coordinate()
    return None if coordinate is None else _offsets_at(spec, tuple(coordinate))


@functools.lru_cache(maxsize=1 << 16)
def _offsets_at(spec: Any, coordinate: Shape) -> Shape | None:
    """An export has the specs of all ranks, which are equal but for the `coordinate`."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(each.is_partial() for each in spec.placements):
        return None
    return tuple(compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)[1])
