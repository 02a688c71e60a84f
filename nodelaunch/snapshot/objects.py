"""The objects of a `State` together: their tensors, which of those are weights or alike on several
ranks, and where a load puts each.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from nodelaunch.errors import SnapshotError
from nodelaunch.snapshot.adapters import Adapter, Module, Optimizer, adapt, global_generators
from nodelaunch.snapshot.finite import CHECKED_DTYPES, is_finite
from nodelaunch.snapshot.gpu import present_gpu
from nodelaunch.snapshot.pieces import (
    Path,
    Piece,
    describe,
    is_distributed,
    join,
    local_part,
    split,
)

Tensors = dict[Path, torch.Tensor]
_ORDER = ("module", "optimizer", "other", "checkpoint", "loader", "generator")


class Targets(NamedTuple):
    """Once `tensors` are filled, `states` can be put into the objects."""

    states: dict[str, Any]
    tensors: Tensors


class Objects:
    def __init__(self, given: Mapping[str, object]) -> None:
        adapters = [adapter for name, value in given.items() for adapter in adapt(name, value)]
        # Modules come first, as FSDP then puts its sharded parameters back. Generators come last,
        # since getting or putting another state may draw from them.
        adapters = sorted([*adapters, *global_generators()], key=lambda a: _ORDER.index(a.kind))
        self._adapters = {adapter.name: adapter for adapter in adapters}
        self._modules = [each for each in adapters if isinstance(each, Module)]
        self._optimizers = [each for each in adapters if isinstance(each, Optimizer)]
        for optimizer in self._optimizers:
            optimizer.modules = self._modules
        self.kinds = {adapter.name: adapter.kind for adapter in adapters}

    # Saving

    def take_apart(self) -> tuple[dict[str, Any], Tensors]:
        """Each object's state without its tensors, and the tensors."""
        values: dict[str, Any] = {}
        tensors: Tensors = {}
        for name, adapter in self._adapters.items():
            if (state := adapter.get()) is not None:
                values[name] = split(state, (name,), tensors)
        return values, tensors

    def weights(self, tensors: Mapping[Path, torch.Tensor]) -> set[Path]:
        for module in self._modules:
            module.find_parameters()
        return {path for path, t in tensors.items() if self._adapters[path[0]].is_weight(path, t)}

    def must_be_finite(self, weight: Path) -> bool:
        return self._adapters[weight[0]].must_be_finite(weight)

    def nonfinite_weights(self) -> set[Path]:
        tensors: Tensors = {}
        for name, adapter in self._adapters.items():
            split(adapter.current(), (name,), tensors)
        parts = {path: local_part(tensors[path]).detach() for path in self.weights(tensors)}
        return {path for path, t in parts.items() if t.dtype in CHECKED_DTYPES and not is_finite(t)}

    def groups(self, tensors: Mapping[Path, torch.Tensor]) -> dict[Path, Any]:
        """For each tensor that other ranks are known to have alike, their process group. The same
        name is no evidence of that: two stages of a pipeline may use it for different weights.
        """
        for module in self._modules:
            module.find_parameters()
        if not self._trains_in_the_usual_way():
            return {}
        under_ddp, groups = self._parameters_under_ddp(), {}
        for path, tensor in tensors.items():
            parameter, local = self._adapters[path[0]].parameter_of(path), local_part(tensor)
            if parameter is None or not (local.dim() and local.numel() and local.is_contiguous()):
                continue
            if is_distributed(tensor):
                group = _replicating_group(tensor)
            elif (tensor.shape, tensor.device) == (parameter.shape, parameter.device):
                group = under_ddp.get(id(parameter))
            else:
                continue
            if group is not None and group.size() > 1:
                groups[path] = group
        return groups

    def _trains_in_the_usual_way(self) -> bool:
        """Otherwise each rank may keep the state of other parameters, as under ZeRO, or step by
        itself for a while, as under local SGD.
        """
        if not all(type(o.given).__module__.startswith("torch.optim.") for o in self._optimizers):
            return False
        trained = {id(each) for o in self._optimizers for each in o.parameters.values()}
        for module in self._modules:
            own = {id(each) for each in module.parameters.values() if each.requires_grad}
            is_synced = any(map(is_distributed, module.parameters.values())) or any(
                isinstance(each, DistributedDataParallel) for each in module.wrapped.modules()
            )
            if is_synced and not own <= trained:
                return False
        return True

    def _parameters_under_ddp(self) -> dict[int, Any]:
        """By id, each with its group."""
        return {
            id(parameter): wrapper.process_group
            for module in self._modules
            for wrapper in module.wrapped.modules()
            if isinstance(wrapper, DistributedDataParallel)
            for key, parameter in wrapper.module.named_parameters()
            if key not in wrapper.parameters_to_ignore
        }

    # Loading

    def find_targets(
        self, values: Mapping[str, Any], pieces: Mapping[Path, Piece], partial: Collection[Path]
    ) -> Targets:
        """Where the saved `values` go. It changes no object. `pieces` has one for each tensor."""
        targets, taken = Targets({}, {}), set[int]()
        for name, adapter in self._adapters.items():
            if name in values:
                self._find_for(adapter, values[name], pieces, partial, targets, taken)
            elif adapter.kind == "module":
                raise SnapshotError(
                    f"the snapshot has no module {name}; give each object the name that it was "
                    "saved under, or start afresh with another --snapshot_dir"
                )
        return targets

    def _find_for(
        self,
        adapter: Adapter,
        saved: Any,
        pieces: Mapping[Path, Piece],
        partial: Collection[Path],
        targets: Targets,
        taken: set[int],
    ) -> None:
        """`taken` has the addresses of the tensors that are targets already."""
        root, live = (adapter.name,), Tensors()
        current = split(adapter.current(), root, live)
        if isinstance(adapter, Module):
            adapter.find_parameters()

        def target_at(path: Path) -> torch.Tensor | None:
            if not (piece := pieces.get(path)):
                return None
            if (tensor := _in_place(adapter, piece, live.get(path), taken)) is None:
                tensor = _make(adapter, piece, live)
            taken.add(local_part(tensor).data_ptr())
            targets.tensors[path] = tensor
            return tensor

        targets.states[adapter.name] = join(
            adapter.narrow(saved, current, partial), root, target_at
        )

    def put(self, targets: Targets) -> None:
        for name, state in targets.states.items():
            self._adapters[name].put(state)


def _replicating_group(tensor: Any) -> Any:
    mesh = tensor.device_mesh
    if local_part(tensor).device.type != mesh.device_type:  # It is offloaded.
        return None
    dims = (dim for dim, each in enumerate(tensor.placements) if each.is_replicate())
    dim = max(dims, key=mesh.size, default=None)
    return None if dim is None else mesh.get_group(dim)


def _in_place(
    adapter: Adapter, piece: Piece, tensor: torch.Tensor | None, taken: Collection[int]
) -> torch.Tensor | None:
    """The object's own tensor, if the saved one can be copied into it."""
    if tensor is None:
        return None
    is_fixed = is_distributed(tensor) or (adapter.kind == "module" and piece.is_weight)
    if tuple(tensor.shape) != piece.shape:
        if is_fixed:
            raise SnapshotError(
                f"{describe(piece.path)} has the shape {list(tensor.shape)}, and in the snapshot "
                f"{list(piece.shape)}; start afresh with another --snapshot_dir"
            )
        return None
    # Two values of a fresh object can be one tensor, and yet differ in the snapshot.
    is_free = tensor.is_contiguous() and local_part(tensor).data_ptr() not in taken
    return tensor if is_fixed or (is_free and tensor.dtype == getattr(torch, piece.dtype)) else None


def _make(adapter: Adapter, piece: Piece, live: Tensors) -> torch.Tensor:
    """For state that a fresh object does not have yet, such as an optimizer's."""
    parameter, dtype = adapter.parameter_of(piece.path), getattr(torch, piece.dtype)
    if parameter is not None and piece.shape and tuple(parameter.shape) == piece.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if piece.is_distributed and isinstance(adapter, Optimizer):
        adapter.make_state()
        split(adapter.current(), (adapter.name,), live)
        if piece.path in live:
            return live[piece.path]
    elif piece.is_distributed:
        raise SnapshotError(
            f"{describe(piece.path)} was a DTensor, and the state_dict() of {adapter.name} has "
            "none there to be filled; have it make its tensors, as torch's get_state_dict() does"
        )
    is_on_gpu = piece.device == "cuda" and torch.cuda.is_available()
    return torch.empty(piece.shape, dtype=dtype, device=present_gpu() if is_on_gpu else "cpu")
