"""A rank's side of snapshots: it asks its agent for a buffer, and fills or reads that."""

from __future__ import annotations

import functools
import os
import select
import socket
import sys
from typing import Any

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control.codec import Decoder, encode
from nodelaunch.control.lineage import precedence
from nodelaunch.errors import LAUNCH_FAILED, LaunchError, SnapshotError
from nodelaunch.snapshot import archive, steps
from nodelaunch.snapshot.buffer import Buffer, broadcast
from nodelaunch.snapshot.gpu import has_aborted_collective, has_group
from nodelaunch.snapshot.layout import Packed
from nodelaunch.system import channel

_SLOW = 60.0  # seconds after which a wait in load() is explained
_MOST_OFFERED = 16  # Only so many of a folder's steps are offered, to fit in one message.


def _warn(text: str) -> None:
    print(f"nodelaunch: warning: {text}", file=sys.stderr, flush=True)


class Client:
    def __init__(self, folder: str, local_rank: int) -> None:
        self._local_rank, self._rank = local_rank, int(os.environ.get("RANK", "0"))
        self._pid, self._decoder = os.getpid(), Decoder()
        self._socket = channel.connect(folder, m.SOCKET)
        self._welcome: m.Welcome = self._decoder.decode(self._socket.recv(1 << 16))
        self._buffers: dict[int, Buffer] = {}
        self._is_saving = False
        # The first save checks that a load from disk would accept it.
        self._must_check_values = True

    # Saving

    def save(self, step: int, state: object, is_replicated: bool) -> None:
        why = self._welcome.problem
        if self._is_saving:
            why = f"a signal handler or a thread saved step {step} during another save"
        if why:
            self._tell(m.Skipped(self._local_rank, why))
            return
        self._is_saving = True
        try:
            self._save(step, state, is_replicated)
        finally:
            self._is_saving = False

    def _save(self, step: int, state: object, is_replicated: bool) -> None:
        grant, buffer = self._ask(m.Begin(self._local_rank, step, is_replicated))
        if not grant.must_fill:
            return
        problem = f"the save of step {step} has raised an error on rank {self._rank}"
        try:
            if buffer:
                packed = Packed(state, is_replicated)
                readers = self._welcome.local_size if is_replicated else 1
                self._reserve(buffer, packed.size, packed.host_size * readers)
                buffer.write(packed)
                self._check_values(packed)
            # Asked after the copy, which has waited for the step's collectives.
            is_spoilt = has_aborted_collective()
            problem = f"a collective was aborted on rank {self._rank}" if is_spoilt else ""
        finally:
            self._tell(m.End(self._local_rank, problem))

    def _check_values(self, packed: Packed) -> None:
        if self._must_check_values:
            self._must_check_values = False
            if why := packed.why_unsafe():
                self._tell(m.Caution(f"a new job could not load this snapshot from disk: {why}"))

    # Loading

    def load(self, weights_only: bool) -> tuple[int, Any] | None:
        if self._welcome.problem:
            return None
        self._must_check_values &= weights_only
        offer = m.Offer(self._local_rank, has_group())
        if self._local_rank == 0:
            offer = self._with_steps_on_disk(offer)
        while True:
            grant, buffer = self._ask(offer)
            assert grant.resume
            action, copy = grant.resume.action, grant.resume.snapshot.copy
            if action == "refuse":
                raise SnapshotError(grant.resume.problem)
            if action == "use":
                return (copy.step, buffer.read(weights_only)) if buffer else None
            problem = self._fill(buffer, grant.resume, grant.must_fill)
            if grant.must_fill:
                self._tell(m.End(self._local_rank, problem))

    def _fill(self, buffer: Buffer | None, resume: m.Resume, must_fill: bool) -> str:
        """Returns why the buffer could not be filled, if it could not."""
        reserve = functools.partial(self._reserve, buffer)
        copy, _, is_in_source = resume.snapshot
        if resume.action == "fetch":
            is_ours = must_fill or resume.sender == self._rank
            broadcast(buffer if is_ours else None, resume.sender, reserve)
        elif buffer and must_fill:
            folder = self._welcome.source if is_in_source else self._welcome.folder
            path = f"{steps.path_of(folder, copy)}/{copy.file(self._rank)}"
            return archive.read_file(path, buffer.fd, reserve)
        return ""

    def _with_steps_on_disk(self, offer: m.Offer) -> m.Offer:
        own, source, local_size, _ = self._welcome
        size, on_disk = int(os.environ["WORLD_SIZE"]), []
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
            for step in {*likeliest, *sorted(found, key=lambda s: s.copy)[-_MOST_OFFERED:]}:
                copy, ranks = step.copy, range(self._rank, self._rank + local_size)
                ranks = ranks if copy.world == size else range(copy.world or 1)
                problem = steps.why_incomplete(steps.path_of(folder, copy), copy, ranks)
                on_disk.append(step._replace(is_in_source=is_in_source, problem=problem))
        return offer._replace(on_disk=tuple(on_disk))

    # The socket

    def _reserve(self, buffer: Buffer | None, size: int, loaded_size: int = 0) -> None:
        if buffer and os.fstat(buffer.fd).st_size < size:
            self._ask(m.Reserve(self._local_rank, size, loaded_size))

    def _tell(self, message: object) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "snapshots belong to the rank's own process, and this is a fork of it"
            )
        self._socket.send(encode(message))

    def _ask(self, request: m.Offer | m.Begin | m.Reserve) -> tuple[m.Grant, Buffer | None]:
        self._tell(request)
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        if isinstance(request, m.Offer) and not poll.poll(_SLOW * 1000):
            _warn(f"rank {self._rank} still waits in snapshot.load(), which every rank must call")
        data, fds, _, _ = socket.recv_fds(self._socket, 1 << 18, 1)
        if not data:
            raise LaunchError("the launcher that held the snapshots has gone", LAUNCH_FAILED)
        grant: m.Grant = self._decoder.decode(data)
        if grant.problem:
            raise (SnapshotError if grant.is_final else LaunchError)(grant.problem, LAUNCH_FAILED)
        if grant.buffer is None:
            return grant, None
        if grant.buffer in self._buffers:
            os.close(fds[0])
        else:
            os.set_inheritable(fds[0], False)
            self._buffers[grant.buffer] = Buffer(fds[0])
        return grant, self._buffers[grant.buffer]
