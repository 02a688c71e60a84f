"""Writes a step on disk as a checkpoint of torch.distributed.checkpoint (DCP). It needs no process
group and no GPU, and holds only a batch of pieces in memory.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import shutil
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from nodelaunch.control.snapshotmessages import Copy
from nodelaunch.errors import LaunchError
from nodelaunch.snapshot import archive
from nodelaunch.snapshot.layout import unpack
from nodelaunch.snapshot.merging import Chunk, Source, merge
from nodelaunch.snapshot.pieces import (
    Path,
    Piece,
    Shard,
    describe,
    is_state,
    join,
    local_part,
    split,
    whole_piece,
)

_BATCH = 128 << 20  # DCP's writer keeps all tensors of a file in memory until the file is whole.
_READ_AT_ONCE = 8 << 20
OWN = "ranks"  # The key under which what differs between ranks is exported.


class _RankFile:
    """It is opened for each use, as a step can have more files than may be open at once."""

    def __init__(self, path: str) -> None:
        self._path = path
        with self._opened() as file:
            self._header = archive.read_header(file)
            self._entries = self._header.entries
            names = map(archive.member_name, range(len(self._entries)))
            self.checksums = [file.getinfo(name).CRC for name in names]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as file:
                yield file
        except (LaunchError, MemoryError):
            raise
        except Exception as error:  # As in archive.read_file.
            problem = archive.describe_damage(self._path, error)
            raise LaunchError(f"{problem}; name another step with --step", 1) from None

    def read(self, numbers: Collection[int]) -> dict[int, torch.Tensor]:
        tensors = {}
        with self._opened() as file:
            for number in numbers:
                data = bytearray(self._entries[number].size)
                with file.open(archive.member_name(number)) as member:
                    for at in range(0, len(data), _READ_AT_ONCE):
                        data[at : at + _READ_AT_ONCE] = member.read(_READ_AT_ONCE)
                tensors[number] = self._shaped(number, data)
        return tensors

    def _shaped(self, number: int, data: bytearray | None) -> torch.Tensor:
        """With no data, a tensor that has only the form."""
        entry = self._entries[number]
        dtype = getattr(torch, entry.dtype)
        if data:
            return torch.frombuffer(data, dtype=dtype).as_strided(entry.shape, entry.stride)
        device = "meta" if data is None else "cpu"
        return torch.empty_strided(entry.shape, entry.stride, dtype=dtype, device=device)

    def shard(self, weights_only: bool) -> Shard:
        """What snapshot.save() has saved is taken apart here, as State would have done."""
        forms: dict[int, torch.Tensor] = {}
        state = unpack(
            self._header, lambda n: forms.setdefault(n, self._shaped(n, None)), weights_only
        )
        if is_state(state):
            return Shard.of(unpack(self._header, self.read(forms).__getitem__, weights_only))
        numbers = {_identity(form): number for number, form in forms.items()}
        pieces = []
        for path, tensor in _take_apart(state)[1].items():
            number = numbers[_identity(local_part(tensor))]
            pieces.append(whole_piece(path, tensor)._replace(number=number))
        # Tensors that stay inside other values need their data after all.
        forms |= self.read(forms.keys() - {piece.number for piece in pieces})
        values = _take_apart(unpack(self._header, forms.__getitem__, weights_only))[0]
        return Shard(dict.fromkeys(values, "module"), values, pieces)


def _identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _take_apart(state: Any) -> tuple[dict[str, Any], dict[Path, torch.Tensor]]:
    has_names = isinstance(state, dict) and all(isinstance(key, str) for key in state)
    tensors: dict[Path, torch.Tensor] = {}
    named = state if has_names else {"state": state}
    return {name: split(value, (name,), tensors) for name, value in named.items()}, tensors


class _StandIns:
    """Empty tensors that stand for real ones, whose chunks are read only as they are written."""

    def __init__(self) -> None:
        self.chunks: dict[int, list[Chunk]] = {}  # By the id of the stand-in.

    def stand_in(self, chunks: list[Chunk] | None) -> torch.Tensor | None:
        if not chunks:
            return None
        self.chunks[id(tensor := torch.empty(0, device="meta"))] = chunks
        return tensor


def export(step_folder: str, copy: Copy, out: str, weights_only: bool) -> list[str]:
    """Returns the names of the objects that differ between ranks. `out` appears whole, or not."""
    if copy.world > 1:  # This allows DTensors in what snapshot.save() has saved.
        import torch.distributed.tensor  # noqa: F401

        # It warns for each mesh that it unpickles without a process group.
        logging.getLogger("torch.distributed.device_mesh").setLevel(logging.ERROR)

    files = [_RankFile(f"{step_folder}/{copy.file(rank)}") for rank in range(copy.world or 1)]
    stand_ins = _StandIns()
    state, own = _one_state(files, stand_ins, weights_only)
    draft = f"{out}.{os.urandom(4).hex()}.partial"
    try:
        _write(state, stand_ins, files, draft)
        os.rename(draft, out)
    except RuntimeError as error:  # torch.save raises this while it cleans up after a failed write.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return own


def _one_state(
    files: list[_RankFile], stand_ins: _StandIns, weights_only: bool
) -> tuple[dict[str, Any], list[str]]:
    shards = {rank: file.shard(weights_only) for rank, file in enumerate(files)}

    def checksums(sources: Collection[Source]) -> dict[Source, int]:
        return {(rank, number): files[rank].checksums[number] for rank, number in sources}

    merged = merge(shards, checksums)
    # An object with weights that clash has no one state. With lesser differences it has one, and
    # each rank's values for those are exported beside it.
    own = dict.fromkeys([*merged.own, *(path[0] for path in merged.clashing)])
    lesser = [path for path in merged.differing if path[0] not in own]
    state = {
        name: join(value, (name,), lambda path: stand_ins.stand_in(merged.chunks.get(path)))
        for name, value in merged.values.items()
        if name not in own
    }
    for name, value in state.items():
        if merged.kinds[name] == "optimizer":
            value["param_groups"] = list(value["param_groups"])
    for rank, shard in shards.items():
        chunks = {p.path: [Chunk(rank, _alone(p))] for p in shard.pieces if p.number >= 0}
        for path in [*((name,) for name in own), *lesser]:
            with contextlib.suppress(LookupError):  # This rank has no such value.
                value = shard.values
                for key in path:
                    value = value[key]
                value = join(value, path, lambda path: stand_ins.stand_in(chunks.get(path)))  # noqa: B023
                state.setdefault(OWN, {}).setdefault(str(rank), {})[describe(path)] = value
    return state, [*own, *map(describe, lesser)]


def _alone(piece: Piece) -> Piece:
    """The piece as a tensor of its own."""
    return piece._replace(shape=piece.sizes, offsets=(0,) * len(piece.sizes))


class _Resolver:
    """What DCP's writer asks of a planner."""

    def __init__(self, data: dict[metadata.MetadataIndex, Any]) -> None:
        self._data = data

    def resolve_data(self, item: planner.WriteItem) -> Any:
        return self._data[item.index]


def _write(
    state: dict[str, Any], stand_ins: _StandIns, files: list[_RankFile], folder: str
) -> None:
    flat, paths = flatten_state_dict(state)
    chunks: dict[metadata.MetadataIndex, Chunk] = {}
    items = []
    for key, value in flat.items():
        if id(value) in stand_ins.chunks:
            for chunk in stand_ins.chunks[id(value)]:
                items.append(item := _tensor_item(key, chunk.piece))
                chunks[item.index] = chunk
        elif type(value) is torch.Tensor and value.layout is torch.strided:
            items.append(_tensor_item(key, whole_piece((), value)))
        else:
            index = metadata.MetadataIndex(key)
            items.append(planner.WriteItem(index, planner.WriteItemType.BYTE_IO))

    def data_of(batch: list[planner.WriteItem]) -> dict[metadata.MetadataIndex, Any]:
        sources = {i.index: chunks[i.index].source for i in batch if i.index in chunks}
        by_rank = {
            rank: files[rank].read({number for each, number in sources.values() if each == rank})
            for rank in {rank for rank, _ in sources.values()}
        }
        data: dict[Any, Any] = {i: by_rank[rank][n] for i, (rank, n) in sources.items()}
        for item in batch:
            if item.type is planner.WriteItemType.BYTE_IO:
                torch.save(flat[item.index.fqn], data.setdefault(item.index, io.BytesIO()))
            elif item.index not in data:
                data[item.index] = flat[item.index.fqn]
        return data

    items.sort(key=lambda item: chunks[item.index].shard if item.index in chunks else -1)
    plans, described = create_default_global_save_plan(list(map(planner.SavePlan, _batches(items))))
    described.planner_data = paths
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    os.mkdir(folder)
    results = []
    for plan in writer.prepare_global_plan(plans):
        resolver: Any = _Resolver(data_of(plan.items))
        results.append(writer.write_data(plan, resolver).wait())
        del resolver
    writer.finish(described, results)


def _tensor_item(key: str, piece: Piece) -> planner.WriteItem:
    offsets = torch.Size(piece.offsets)
    properties = metadata.TensorProperties(dtype=getattr(torch, piece.dtype))
    chunk = metadata.ChunkStorageMetadata(offsets, torch.Size(piece.sizes))
    data = planner.TensorWriteData(chunk, properties, torch.Size(piece.shape))
    index = metadata.MetadataIndex(key, offsets)
    return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


def _batches(items: list[planner.WriteItem]) -> Iterator[list[planner.WriteItem]]:
    batch: list[planner.WriteItem] = []
    size = 0
    for item in items:
        data = item.tensor_data
        own = data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
        if batch and size + own > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += own
    yield batch
