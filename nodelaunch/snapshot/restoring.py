"""Fills a `State`'s objects from a snapshot that is in memory.

If every rank's own shard has the very pieces that it needs, it just copies them. Otherwise the
ranks compare all shards, DCP's planner works out which part of which piece each needs, and they
send each other those parts one at a time.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nodelaunch.control.snapshotmessages import Caution
from nodelaunch.errors import SnapshotError
from nodelaunch.snapshot import peers
from nodelaunch.snapshot.buffer import Buffer
from nodelaunch.snapshot.client import Client
from nodelaunch.snapshot.gpu import has_group, transfer_device
from nodelaunch.snapshot.loading import Loaded
from nodelaunch.snapshot.merging import Chunk, Merged, Source, merge
from nodelaunch.snapshot.objects import Objects, Targets
from nodelaunch.snapshot.pieces import (
    Path,
    Piece,
    Shape,
    Shard,
    describe,
    is_state,
    join,
    local_part,
    whole_piece,
)
from nodelaunch.snapshot.shares import Shares
from nodelaunch.wording import counted, listed


class _Part(NamedTuple):
    """A block of a saved piece."""

    source: Source
    dtype: str
    offsets: Shape
    sizes: Shape


class Restoration:
    def __init__(
        self, client: Client, objects: Objects, loaded: Loaded, weights_only: bool
    ) -> None:
        self._client, self._objects, self._weights_only = client, objects, weights_only
        (self._resume, self._buffer), self._rank = loaded, client.rank
        self._copy, self._size = loaded.resume.snapshot.copy, int(os.environ["WORLD_SIZE"])
        self._peers: peers.Peers | None = None

    def run(self) -> set[Path]:
        """Returns the weights that are not to be checked for NaN and infinite values."""
        pieces = self._from_own_shard(self._buffer) if self._buffer else None
        if pieces is None:
            with contextlib.ExitStack() as borrowed:
                served = {self._rank: self._buffer} if self._buffer else {}
                for shard, server in self._resume.senders:
                    if server == self._rank:
                        buffer = self._client.borrow(self._copy, shard)
                        served[shard] = borrowed.enter_context(contextlib.closing(buffer))
                pieces = self._from_all_shards(served)
        return {piece.path for piece in pieces if piece.is_weight and not piece.is_checked}

    def _read(self, buffer: Buffer, on_cpu: bool = False) -> Shard:
        if not is_state(saved := buffer.read(self._weights_only, on_cpu)):
            raise SnapshotError(
                f"the snapshot of step {self._copy.step} was saved by snapshot.save; load it with "
                "snapshot.load, or start afresh with another --snapshot_dir"
            )
        kinds, values, pieces = Shard.of(saved)
        # A framework has loaded its own part, through read_checkpoint().
        values = {name: value for name, value in values.items() if kinds[name] != "checkpoint"}
        return Shard(kinds, values, [piece for piece in pieces if piece.path[0] in values])

    def _from_own_shard(self, buffer: Buffer) -> list[Piece] | None:
        """None unless that is enough for every rank."""
        shard, objects = self._read(buffer), self._objects
        pieces = [piece for piece in shard.pieces if piece.path[0] in objects.kinds]
        try:
            targets = objects.find_targets(shard.values, {p.path: p for p in pieces}, ())
            # A module may lack a buffer until its first step.
            unused = [p for p in pieces if p.path not in targets.tensors and _is_buffer(p, shard)]
            pieces = [p for p in pieces if p.path in targets.tensors or not _is_buffer(p, shard)]
            shares = Shares(objects, targets.tensors, ())
            fits = shares.fits(pieces)
        except SnapshotError:
            if not has_group():
                raise
            fits = False  # What it lacks may be in another rank's shard.
        if has_group() and self._size > 1:
            dist.all_reduce(votes := torch.tensor(int(not fits), device=transfer_device()))
            fits = not votes.item()
        if not fits:
            return None
        shares.fill(targets.tensors, pieces, buffer.views)
        objects.put(targets)
        self._tell_of_other_names(shard.values, objects.kinds, shard.kinds)
        if names := [describe(piece.path) for piece in unused]:
            snapshot = f"the snapshot of step {self._copy.step}"
            self._client.tell(Caution(f"{snapshot} has {listed(names)}, and the model has not"))
        return pieces

    def _from_all_shards(self, served: Mapping[int, Buffer]) -> list[Piece]:
        self._connect()
        own = {number: self._read(buffer, on_cpu=True) for number, buffer in served.items()}
        gathered = self._gather(own)
        servers = {number: rank for rank, shards in enumerate(gathered) for number in shards}

        def checksums(sources: Collection[Source]) -> dict[Source, int]:
            sums = {(s, number): served[s].checksum(number) for s, number in sources if s in served}
            return {source: sum for each in self._gather(sums) for source, sum in each.items()}

        merged = merge({n: shard for each in gathered for n, shard in each.items()}, checksums)
        self._refuse_clashes(merged)
        if self._copy.world == 1 < self._size:  # One rank's generators must not become all ranks'.
            generators = [name for name in merged.values if merged.kinds[name] == "generator"]
            merged.own.extend(generators)
        values = {name: value for name, value in merged.values.items() if name not in merged.own}
        if self._buffer:  # The world has its old size, so each rank can have its own back.
            mine = own[self._rank]
            values |= {name: mine.values[name] for name in merged.own if name in mine.values}
            for piece in mine.pieces:
                is_whole = piece.number >= 0 and piece.sizes == piece.shape
                if piece.path[0] in merged.own or (is_whole and piece.path in merged.differing):
                    merged.chunks[piece.path] = [Chunk(self._rank, piece)]
        pieces = {path: chunks[0].piece for path, chunks in merged.chunks.items()}
        targets = self._objects.find_targets(values, pieces, merged.partial)
        self._account_for_everything(merged, targets)
        self._exchange(list(_plan(merged, targets)), served, servers)
        self._objects.put(targets)
        return [chunk.piece for path in targets.tensors for chunk in merged.chunks[path]]

    # Between the ranks

    def _connect(self) -> None:
        if self._size == 1:
            return
        if not has_group():
            raise SnapshotError(
                f"the ranks must exchange parts of the snapshot of step {self._copy.step}, which "
                "needs a process group; call init_process_group() before restore()"
            )
        assert self._resume.baseline
        name = f"nodelaunch-{self._resume.baseline.commit.origin}"
        store, master = dist.distributed_c10d._get_default_store(), os.environ["MASTER_ADDR"]
        self._peers = peers.Peers(store, name, self._rank, self._size, master)

    def _rounds(self) -> Iterator[tuple[peers.Peers, int, int]]:
        """In each round, every rank sends to one rank and receives from another."""
        for distance in range(1, self._size):
            assert self._peers
            to, source = (self._rank + distance) % self._size, (self._rank - distance) % self._size
            yield self._peers, to, source

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._size
        for group, to, source in self._rounds():
            values[source] = group.exchange(value, to, source)
        return values

    @torch.no_grad()
    def _exchange(
        self,
        needs: list[tuple[_Part, torch.Tensor]],
        served: Mapping[int, Buffer],
        servers: Mapping[int, int],
    ) -> None:
        def view_of(part: _Part) -> torch.Tensor:
            shard, number = part.source
            return _block(served[shard].views[number], part.offsets, part.sizes)

        by_server = defaultdict(list)
        for part, target in needs:
            by_server[servers[part.source[0]]].append((part, target))
        for part, target in by_server[self._rank]:
            target.copy_(view_of(part))
        for group, to, source in self._rounds():
            asked = group.exchange([part for part, _ in by_server[source]], source, to)
            for outgoing, incoming in zip_longest(asked, by_server[source]):
                sending = group.send(to, view_of(outgoing).contiguous()) if outgoing else []
                if incoming:
                    _receive(group, source, *incoming)
                peers.wait(sending, peers.FOREVER)

    # What cannot be restored

    def _refuse_clashes(self, merged: Merged) -> None:
        if clashing := [path for path in merged.clashing if path[0] in self._objects.kinds]:
            raise SnapshotError(
                f"the snapshot of step {self._copy.step} fits only the "
                f"{counted(self._copy.world, 'rank')} that saved it, as they were laid out: they "
                f"had different weights under the name {describe(clashing[0])}. Run it as before; "
                "to make it fit others, use DTensors, and give a pipeline's layers distinct names"
            )

    def _account_for_everything(self, merged: Merged, targets: Targets) -> None:
        gathered = self._gather((self._objects.kinds, list(targets.tensors)))
        kinds = {name: kind for each, _ in gathered for name, kind in each.items()}
        taken = {path for _, paths in gathered for path in paths}
        restored = kinds.keys() - merged.own
        unused = [path for path in merged.chunks if path[0] in restored and path not in taken]
        if weights := [path for path in unused if merged.chunks[path][0].piece.is_weight]:
            raise SnapshotError(
                f"the snapshot has {describe(weights[0])}, and no rank has a place for it, so it "
                "is of another model; start afresh with another --snapshot_dir"
            )
        if self._rank:
            return
        self._tell_of_other_names([*merged.values, *merged.own], kinds, merged.kinds)
        before, now = counted(self._copy.world, "rank"), self._size
        change = f"step {self._copy.step} was saved by {before}, and is fitted to {now}"
        if self._buffer:
            change = f"step {self._copy.step} is fitted to another layout of the same {before}"
        own = "restored by rank number" if self._buffer else "not restored"
        lowest = "on the rank with its number, or the lowest" if self._buffer else "on the lowest"
        loaders = [name for name in merged.values if kinds.get(name) == "loader"]
        notes = {
            f"different on each rank, and so {own}": [name for name in merged.own if name in kinds],
            f"different on each rank, and now as {lowest}": [
                describe(path) for path in merged.differing if path[0] in kinds
            ],
            "given the count of batches that every rank had, whatever a batch now holds": loaders,
            "not used by any rank": list(map(describe, unused)),
        }
        for what, names in notes.items():
            if names:
                self._client.tell(Caution(f"{change}; {what}: {listed(names)}"))

    def _tell_of_other_names(
        self, saved: Collection[str], kinds: Mapping[str, str], saved_kinds: Mapping[str, str]
    ) -> None:
        snapshot = f"the snapshot of step {self._copy.step}"
        if unsaved := [name for name in kinds if name not in saved_kinds]:
            self._client.tell(Caution(f"{snapshot} has no {listed(unsaved)}, which starts afresh"))
        if unwanted := [name for name in saved if name not in kinds]:
            self._client.tell(Caution(f"{snapshot} has {listed(unwanted)}, and the State has not"))


def read_checkpoint(buffer: Buffer, name: str, weights_only: bool) -> Any:
    """An object of the kind "checkpoint", on the CPU. None if the shard has none of that name."""
    saved = buffer.read(weights_only, on_cpu=True)
    if not is_state(saved) or saved["kinds"].get(name) != "checkpoint":
        return None
    _, values, pieces = Shard.of(saved)
    views = {piece.path: buffer.views[piece.number] for piece in pieces if piece.path[0] == name}
    return join(values.get(name), (name,), lambda p: views[p].clone() if p in views else None)


def _is_buffer(piece: Piece, shard: Shard) -> bool:
    return shard.kinds[piece.path[0]] == "module" and not piece.is_weight


def _plan(merged: Merged, targets: Targets) -> Iterator[tuple[_Part, torch.Tensor]]:
    """Each part that this rank needs, with where it goes."""
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def place(piece: Piece) -> metadata.ChunkStorageMetadata:
        return metadata.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))

    for path, tensor in targets.tensors.items():
        chunks: list[Chunk] = merged.chunks[path]
        if not (wanted := whole_piece(path, tensor)).elements:
            continue
        places = [place(chunk.piece) for chunk in chunks]
        saved = metadata.TensorStorageMetadata(metadata.TensorProperties(), tensor.shape, places)
        for item in create_read_items_for_chunk_list(describe(path), saved, [place(wanted)]):
            chunk, sizes = chunks[item.storage_index.index or 0], tuple(item.lengths)
            part = _Part(chunk.source, chunk.piece.dtype, tuple(item.storage_offsets), sizes)
            yield part, _block(local_part(tensor).detach(), tuple(item.dest_offsets), sizes)


def _block(tensor: torch.Tensor, offsets: Shape, sizes: Shape) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


def _receive(group: peers.Peers, source: int, part: _Part, target: torch.Tensor) -> None:
    dtype = getattr(torch, part.dtype)
    if target.device.type == "cpu" and target.dtype == dtype and target.is_contiguous():
        group.receive(source, target, peers.FOREVER)
    else:
        staging = torch.empty(part.sizes, dtype=dtype, device="cpu")
        group.receive(source, staging, peers.FOREVER)
        target.copy_(staging)
