"""Which piece of each tensor this rank saves. Where ranks are known to have a tensor alike, as
under DDP and HSDP, each saves an equal share, and after a load they broadcast their shares.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nodelaunch.snapshot.finite import CHECKED_DTYPES
from nodelaunch.snapshot.layout import Form
from nodelaunch.snapshot.objects import Objects
from nodelaunch.snapshot.pieces import Path, Piece, describe, local_part, whole_piece

Tensors = Mapping[Path, torch.Tensor]


class Share(NamedTuple):
    """Some rows of a tensor's local part, and who in the group saves them."""

    path: Path
    rows: range
    group: Any
    member: int


def signature(tensors: Tensors) -> object:
    """While this stays equal, so do the `Shares`. It is taken at each save, and so is brief."""
    forms = [(t.dtype, t.shape, t.device, t.__dict__.get("_spec")) for t in tensors.values()]
    return list(tensors), forms, len({*map(id, tensors.values())})


class Shares:
    def __init__(self, objects: Objects, tensors: Tensors, unchecked: Collection[Path]) -> None:
        """`unchecked` are the weights that were not finite from the start."""
        first_paths: dict[int, Path] = {}  # A tied tensor is saved once, under its first path.
        for path, tensor in tensors.items():
            first_paths.setdefault(id(tensor), path)
        alike = objects.groups({path: tensors[path] for path in first_paths.values()})
        self._shares = list(_cut(tensors, alike))
        own = {s.path: s.rows for s in self._shares if s.member == s.group.rank()}
        weights = objects.weights(tensors)

        self._saved: list[tuple[Path, range | None]] = []  # In the order of their numbers.
        self.forms: list[Form] = []
        pieces: dict[Path, Piece] = {}
        for path, tensor in tensors.items():
            if (first := first_paths[id(tensor)]) != path:
                pieces[path] = pieces[first]._replace(path=path)
                continue
            is_weight = path in weights
            is_checked = (
                is_weight and objects.must_be_finite(path) and tensor.dtype in CHECKED_DTYPES
            )
            is_checked = is_checked and path not in unchecked
            piece = whole_piece(path, tensor)._replace(is_weight=is_weight, is_checked=is_checked)
            rows = own.get(path, range(0)) if path in alike else None
            pieces[path] = self._add(piece, local_part(tensor), rows)
        self.pieces = list(pieces.values())
        self.as_json = json.dumps(self.pieces)
        checked = (piece for piece in self.pieces if piece.is_checked and piece.number >= 0)
        self.weights = {piece.number: describe(piece.path) for piece in checked}

    def _add(self, piece: Piece, local: torch.Tensor, rows: range | None) -> Piece:
        if rows is not None:
            offsets = (piece.offsets[0] + rows.start, *piece.offsets[1:])
            piece = piece._replace(offsets=offsets, sizes=(len(rows), *piece.sizes[1:]))
            if not rows:
                return piece
        shape = torch.Size(piece.sizes)
        strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
        self.forms.append((local.dtype, shape, strides, local.device, False))
        is_whole = rows is None or len(rows) == len(local)
        self._saved.append((piece.path, None if is_whole else rows))
        return piece._replace(number=len(self._saved) - 1)

    def select(self, tensors: Tensors) -> list[torch.Tensor]:
        """The pieces, by number."""
        return [
            local_part(tensors[path]) if rows is None else _rows_of(tensors[path], rows)
            for path, rows in self._saved
        ]

    def fits(self, saved: Collection[Piece]) -> bool:
        """Whether these are the very pieces that the rank would save now."""

        def places(pieces: Collection[Piece]) -> object:
            return {piece.path: (piece.shape, piece.offsets, piece.sizes) for piece in pieces}

        return places(saved) == places(self.pieces)

    def fill(self, tensors: Tensors, saved: Collection[Piece], views: list[torch.Tensor]) -> None:
        """From the pieces that `fits` has accepted. Every rank of the groups must call it."""
        numbers = {piece.path: piece.number for piece in saved}
        with torch.no_grad():
            for (path, _), target in zip(self._saved, self.select(tensors), strict=True):
                target.copy_(views[numbers[path]])
            for path, rows, group, member in self._shares:
                data = _rows_of(tensors[path], rows).view(torch.uint8)
                dist.broadcast(data, dist.get_global_rank(group, member), group)


def _rows_of(tensor: torch.Tensor, rows: range) -> torch.Tensor:
    return local_part(tensor).detach()[rows.start : rows.stop]


def _cut(tensors: Tensors, alike: Mapping[Path, Any]) -> Iterator[Share]:
    """Each group's tensors are laid end to end, and cut between rows into equal lengths."""
    by_group: defaultdict[Any, list[Path]] = defaultdict(list)
    for path, group in alike.items():
        by_group[group].append(path)
    for group, paths in by_group.items():
        parts = [local_part(tensors[path]) for path in paths]
        total, members, start = sum(part.nbytes for part in parts), group.size(), 0
        for path, part in zip(paths, parts, strict=True):
            row_size, row = part.nbytes // len(part), 0
            while row < len(part):
                member = (start + row * row_size) * members // total
                members_end = -(-total * (member + 1) // members)
                end = min(-(-(members_end - start) // row_size), len(part))
                yield Share(path, range(row, end), group, member)
                row = end
            start += part.nbytes
