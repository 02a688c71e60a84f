"""Puts all ranks' shards together into one state, for another world or for an export. What is the
same on all ranks and what is each rank's own is told by comparing them.
"""

from __future__ import annotations

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from nodelaunch.snapshot.pieces import DICTS, Path, Piece, Shard, is_distributed

Source = tuple[int, int]  # A shard, and the number of a tensor in it.
Checksums = Callable[[Collection[Source]], Mapping[Source, int]]


class Chunk(NamedTuple):
    shard: int
    piece: Piece

    @property
    def source(self) -> Source:
        return self.shard, self.piece.number


class Merged(NamedTuple):
    kinds: dict[str, str]  # As in Shard, as are the values.
    values: dict[str, Any]
    chunks: dict[Path, list[Chunk]]  # For each tensor, pieces that cover it once.
    partial: set[Path]  # Keys that only some ranks have.
    own: list[str]  # Objects that differ between ranks. They are in none of the above but `kinds`.
    differing: list[Path]  # Lesser values that differ. The lowest rank's is taken.
    clashing: list[Path]  # Weights that differ under one name, so that there is no one state.


def merge(shards: Mapping[int, Shard], checksums: Checksums) -> Merged:
    shards = dict(sorted(shards.items()))
    kinds = {name: kind for shard in shards.values() for name, kind in shard.kinds.items()}
    found: defaultdict[Path, list[Chunk]] = defaultdict(list)
    for number, shard in shards.items():
        for piece in shard.pieces:
            if piece.number >= 0:
                found[piece.path].append(Chunk(number, piece))
    sums = checksums({c.source for chunks in found.values() if _overlap(chunks) for c in chunks})
    by_object: defaultdict[str, dict[Path, list[Chunk]]] = defaultdict(dict)
    for path, chunks in found.items():
        by_object[path[0]][path] = chunks

    merged = Merged(kinds, {}, {}, set(), [], [], [])
    for name, kind in kinds.items():
        if values := [shard.values[name] for shard in shards.values() if name in shard.values]:
            _add_object(merged, name, kind, values, by_object[name], sums)
    return merged


def _add_object(
    merged: Merged,
    name: str,
    kind: str,
    values: list[Any],
    tensors: Mapping[Path, list[Chunk]],
    sums: Mapping[Source, int],
) -> None:
    one = Merged({}, {}, {}, set(), [], [], [])
    if kind == "optimizer":
        groups = _merge_groups([value["param_groups"] for value in values], name, one)
        values = [{**value, "param_groups": groups} for value in values]
    value = _merge_values(values, (name,), one)
    holds_model = kind in ("module", "optimizer")
    for path, chunks in tensors.items():
        first = chunks[0].piece
        if distinct := _without_duplicates(chunks, sums):
            one.chunks[path] = distinct
            holds_model |= first.is_weight or first.is_distributed
        elif first.is_weight or first.sizes != first.shape or (kind == "optimizer" and first.shape):
            one.clashing.append(path)
        else:
            one.chunks[path] = chunks[:1]
            one.differing.append(path)
    if not holds_model and (one.differing or one.clashing or one.partial):
        merged.own.append(name)
        return
    merged.values[name] = value
    merged.chunks.update(one.chunks)
    merged.partial.update(one.partial)
    merged.differing.extend(one.differing)
    merged.clashing.extend(one.clashing)


def _overlap(chunks: list[Chunk]) -> bool:
    return sum(chunk.piece.elements for chunk in chunks) > math.prod(chunks[0].piece.shape)


def _without_duplicates(chunks: list[Chunk], sums: Mapping[Source, int]) -> list[Chunk]:
    """Empty if the pieces contradict each other."""
    first = chunks[0].piece
    if any((c.piece.shape, c.piece.dtype) != (first.shape, first.dtype) for c in chunks):
        return []
    distinct: dict[object, Chunk] = {}
    for chunk in [chunk for chunk in chunks if chunk.piece.elements] or chunks[:1]:
        kept = distinct.setdefault((chunk.piece.offsets, chunk.piece.sizes), chunk)
        if sums.get(kept.source) != sums.get(chunk.source):
            return []
    is_whole = sum(chunk.piece.elements for chunk in distinct.values()) == math.prod(first.shape)
    return list(distinct.values()) if is_whole else []


def _merge_groups(values: list[tuple[Any, ...]], name: str, found: Merged) -> tuple[Any, ...]:
    """An optimizer's groups. Those of a pipeline's stages have different parameters."""
    by_parameters: dict[tuple[str, ...], Any] = {}
    for groups in values:
        for place, group in enumerate(groups):
            kept = by_parameters.setdefault(tuple(group["params"]), group)
            path = (name, "param_groups", place)
            if group["params"] and path not in found.differing and not are_equal(kept, group):
                found.differing.append(path)
    return tuple(by_parameters.values())


def _merge_values(values: list[Any], path: Path, found: Merged) -> Any:
    first = values[0]
    if all(type(value) in DICTS for value in values):
        by_key: defaultdict[Any, list[Any]] = defaultdict(list)
        for value in values:
            for key, item in value.items():
                by_key[key].append(item)
        found.partial.update((*path, key) for key in by_key if len(by_key[key]) < len(values))
        merged = first.copy()
        merged.update((k, _merge_values(items, (*path, k), found)) for k, items in by_key.items())
        return merged
    if not all(are_equal(first, other) for other in values[1:]):
        # A tensor that could not be cut into pieces may well be a weight.
        is_tensor = isinstance(first, torch.Tensor) and first.dim() > 0
        (found.clashing if is_tensor else found.differing).append(path)
    return first


def are_equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other) or is_distributed(one):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(v, other[k]) for k, v in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if isinstance(one, torch.Tensor):
        return one.layout is other.layout is torch.strided and torch.equal(one, other)
    if isinstance(one, int | str | bytes | set | frozenset):
        return bool(one == other)
    return pickle.dumps(one) == pickle.dumps(other)  # This also serves for NaN and for arrays.
