"""A rank's part in a load: it says what its node has on disk, and does what the coordinator then
asks, until the snapshot is in the right nodes' memory.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from functools import partial
from typing import Any, NamedTuple

import torch

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.lineage import precedence
from nodelaunch.errors import SnapshotError
from nodelaunch.snapshot import archive, peers, steps
from nodelaunch.snapshot.buffer import Buffer, broadcast
from nodelaunch.snapshot.client import Client
from nodelaunch.snapshot.gpu import has_group
from nodelaunch.snapshot.header import Header
from nodelaunch.snapshot.pieces import is_state

_MOST_OFFERED = 16  # Only so many of a folder's steps are offered, to fit in one message.


class Loaded(NamedTuple):
    resume: m.Resume
    buffer: Buffer | None  # None if there is no snapshot, or if it is of another world.


def load_plain(client: Client, weights_only: bool) -> tuple[int, Any] | None:
    loaded = Loader(client).load(weights_only)
    if not (loaded and loaded.buffer):
        return None
    step, state = loaded.resume.snapshot.copy.step, loaded.buffer.read(weights_only)
    if is_state(state):
        raise SnapshotError(
            f"the snapshot of step {step} was saved by snapshot.State; load it with restore(), or "
            "start afresh with another --snapshot_dir"
        )
    client.named_weights.loaded = loaded.buffer
    client.tell(m.Restored(client.local_rank))
    return step, state


class Loader:
    """Lasts for one load."""

    def __init__(self, client: Client) -> None:
        self._client, self._rank = client, client.rank
        self._size, self._master = int(os.environ["WORLD_SIZE"]), os.environ["MASTER_ADDR"]
        self._own_store: Any = None  # Rank 0 serves one if shards must be fetched.

    def load(
        self,
        weights_only: bool,
        is_paced: bool = False,
        can_reshard: bool = False,
        newer_than: int = -1,
    ) -> Loaded | None:
        """None if the agent keeps no snapshots."""
        client = self._client
        if client.welcome.problem:
            return None
        client.must_check_values &= weights_only
        offer = m.Offer(
            client.local_rank, has_group(), (), (), "", is_paced, can_reshard, newer_than
        )
        if client.local_rank == 0:
            offer = self._with_steps_on_disk(offer)
        while True:
            grant, buffer = client.ask(offer)
            assert grant.resume
            match grant.resume.action:
                case "refuse":
                    raise SnapshotError(grant.resume.problem)
                case "use":
                    return Loaded(grant.resume, buffer)
                case "meet" if self._rank == 0:
                    self._own_store = peers.serve_store(self._master)
                    offer = offer._replace(store_port=self._own_store.port)
                case "read" | "fetch":
                    problem = self._collect(grant.resume, buffer, grant.must_fill)
                    if grant.must_fill:
                        client.tell(m.End(client.local_rank, problem))

    def _collect(self, resume: m.Resume, buffer: Buffer | None, must_fill: bool) -> str:
        """Returns why the rank's own buffer could not be filled, if it could not."""
        own, world = buffer if must_fill else None, resume.snapshot.copy.world
        if resume.action == "fetch" and not world:
            is_ours = buffer and (must_fill or resume.sender == self._rank)
            broadcast(buffer if is_ours else None, resume.sender, self._client.reserve)
        elif resume.action == "fetch":
            return self._fetch_shards(resume, own)
        elif own:
            return archive.read_file(self._path(resume, self._rank), partial(self._grow, own))
        else:
            for shard, reader in resume.senders:
                if reader == self._rank:
                    self._read_guest(resume, shard)
        return ""

    def _grow(self, buffer: Buffer, size: int) -> int:
        self._client.reserve(buffer, size)
        return buffer.fd

    def _read_guest(self, resume: m.Resume, shard: int) -> None:
        with contextlib.ExitStack() as borrowed:

            def allocate(size: int) -> int:
                buffer = self._client.borrow(resume.snapshot.copy, shard, size)
                return borrowed.enter_context(contextlib.closing(buffer)).fd

            problem = archive.read_file(self._path(resume, shard), allocate)
        self._client.tell(m.Collected(resume.snapshot, shard, problem))

    def _path(self, resume: m.Resume, shard: int) -> str:
        (copy, _, is_in_source), welcome = resume.snapshot, self._client.welcome
        folder = welcome.source if is_in_source else welcome.folder
        return f"{steps.path_of(folder, copy)}/{copy.file(shard)}"

    def _fetch_shards(self, resume: m.Resume, own: Buffer | None) -> str:
        """All ranks go through the pairs in the same order, so none waits in a circle."""
        own_problem = ""
        for shard, sender in resume.senders:
            try:
                self._move_shard(resume, shard, sender, own)
            except RuntimeError as error:
                what = f"the state of rank {shard} could not be sent by rank {sender}"
                problem = f"{what} ({peers.describe_error(error)})"
                own_problem = problem if shard == self._rank else own_problem
                self._client.tell(m.Collected(resume.snapshot, shard, problem))
        return own_problem

    def _move_shard(self, resume: m.Resume, shard: int, sender: int, own: Buffer | None) -> None:
        def connect(rank: int) -> peers.Peers:
            store = peers.join_store(self._master, resume.store_port)
            return peers.Peers(store, f"{resume.turn}-{shard}", rank, 2, self._master)

        def space_for(size: int) -> torch.Tensor:
            assert own
            self._client.reserve(own, size)
            # Not mapped in advance, so that the kernel finds the pages while the network works.
            return torch.frombuffer(mmap.mmap(own.fd, size), dtype=torch.uint8)

        if sender != self._rank:
            peer = connect(1)
            peer.receive(0, space_for(int(peer.receive_bytes(0))))
            return
        with contextlib.closing(self._client.borrow(resume.snapshot.copy, shard)) as held:
            data = held.as_bytes()[: Header.read(held.fd).end]
            if shard == self._rank:
                space_for(len(data)).copy_(data)
                return
            peer = connect(0)
            peers.wait(peer.send_bytes(1, b"%d" % len(data)))
            peers.wait(peer.send(1, data))

    def _with_steps_on_disk(self, offer: m.Offer) -> m.Offer:
        own, source, local_size, *_ = self._client.welcome
        on_disk = []
        for folder, is_in_source in ((own, False), (source, True)):
            try:
                found = steps.list_steps(folder) if folder else []
            except FileNotFoundError:
                continue
            except OSError as error:
                offer = offer._replace(problem=f"cannot read {folder} ({error.strerror})")
                continue
            if not is_in_source:
                offer = offer._replace(origins=tuple({step.copy.origin for step in found}))
            likeliest = sorted(found, key=precedence)[-_MOST_OFFERED:]
            newest = sorted(found, key=lambda step: step.copy)[-_MOST_OFFERED:]
            wanted = [step for step in found if step.copy.step == self._client.welcome.requested]
            for step in {*likeliest, *newest, *wanted[-_MOST_OFFERED:]}:
                copy, ranks = step.copy, range(self._rank, self._rank + local_size)
                ranks = ranks if copy.world == self._size else range(copy.world or 1)
                problem = steps.why_incomplete(steps.path_of(folder, copy), copy, ranks)
                on_disk.append(step._replace(is_in_source=is_in_source, problem=problem))
        return offer._replace(on_disk=tuple(on_disk))
