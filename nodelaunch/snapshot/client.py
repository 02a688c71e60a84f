"""A rank's side of snapshots: it asks its agent for a buffer, and fills or reads that."""

from __future__ import annotations

import functools
import os
import select
import socket
import sys
from typing import TYPE_CHECKING, Any

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.protocol import snapshots as m
from nodelaunch.protocol.codec import Decoder, encode

if TYPE_CHECKING:
    from nodelaunch.snapshot.buffer import Buffer

_SLOW = 60.0  # seconds after which a wait in load() is explained


@functools.cache
def connect() -> Client | None:
    """None, said once, if no launcher holds our snapshots."""
    why = "this script was not started by nodelaunch"
    if state := os.environ.get("NODELAUNCH_RANK_STATE"):
        try:
            client = Client(*os.path.split(state))
            if not (why := client.welcome.problem):
                return client
        except OSError as error:
            why = f"the launcher does not answer ({error.strerror}); it may be of another version"
    if os.environ.get("RANK", "0") == "0":
        _warn(f"no launcher holds the snapshots, so none is kept: {why}")
    return None


def _warn(text: str) -> None:
    print(f"nodelaunch: warning: {text}", file=sys.stderr, flush=True)


class Client:
    def __init__(self, folder: str, local_rank: str) -> None:
        self._local_rank, self._rank = int(local_rank), int(os.environ.get("RANK", "0"))
        self._pid, self._decoder = os.getpid(), Decoder(m)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        handle = os.open(folder, os.O_PATH)  # a socket's own path may have only 107 bytes
        try:
            self._socket.connect(f"/proc/self/fd/{handle}/{m.SOCKET}")
        finally:
            os.close(handle)
        self.welcome: m.Welcome = self._decoder.decode(self._socket.recv(1 << 16))
        self._buffers: dict[int, Buffer] = {}
        self._is_saving = False

    def save(self, step: int, state: object, is_replicated: bool) -> None:
        if self._is_saving:
            _warn(
                f"step {step} is not saved: a signal handler or a thread came during another save"
            )
            return
        self._is_saving = True
        try:
            self._save(step, state, is_replicated)
        finally:
            self._is_saving = False

    def _save(self, step: int, state: object, is_replicated: bool) -> None:
        _, buffer = self._ask(m.Begin(self._local_rank, step, is_replicated))
        if not buffer:
            return
        from nodelaunch.snapshot.layout import Packed

        is_whole = False
        try:
            packed = Packed(state, is_replicated)
            self._reserve(buffer, packed.size)
            buffer.write(packed)
            is_whole = True
        finally:
            self._socket.send(encode(m.End(self._local_rank, is_whole)))

    def load(self, weights_only: bool) -> tuple[int, Any] | None:
        import torch.distributed as dist

        from nodelaunch.snapshot import files

        on_disk, trouble = [], ""
        try:
            on_disk = files.list_copies(self.welcome.folder, self._rank)
        except OSError as error:
            _warn(trouble := f"cannot read {self.welcome.folder}: {error.strerror}")
        has_group = dist.is_available() and dist.is_initialized()
        while True:
            grant, buffer = self._ask(m.Offer(self._local_rank, tuple(on_disk), has_group))
            assert grant.resume
            action, copy = grant.resume.action, grant.resume.copy
            if not copy and trouble:  # to start afresh would supersede what is there
                raise LaunchError(trouble, LAUNCH_FAILED)
            if not copy:
                return None
            if action == "refuse":
                raise LaunchError(_refusal(copy), LAUNCH_FAILED)
            if action == "use":
                assert buffer
                return copy.step, buffer.read(weights_only, is_replicated=not copy.world)
            reserve = functools.partial(self._reserve, buffer)
            is_whole = True
            if action == "fetch":
                from nodelaunch.snapshot.transfer import broadcast

                is_ours = grant.must_fill or grant.resume.source == self._rank
                broadcast(buffer if is_ours else None, grant.resume.source, reserve)
            elif copy in on_disk:
                on_disk.remove(copy)  # it is in memory next time, or else of no use
                if buffer and grant.must_fill:
                    path = f"{self.welcome.folder}/{copy.file(self._rank)}"
                    if problem := files.read_file(path, buffer.fd, reserve):
                        _warn(
                            f"the snapshot {path} cannot be used ({problem}); trying an older one"
                        )
                    is_whole = not problem
            else:
                is_whole = False
            if grant.must_fill:
                self._socket.send(encode(m.End(self._local_rank, is_whole)))

    def _reserve(self, buffer: Buffer | None, size: int) -> None:
        if buffer and os.fstat(buffer.fd).st_size < size:
            self._ask(m.Reserve(self._local_rank, size))

    def _ask(self, request: m.Offer | m.Begin | m.Reserve) -> tuple[m.Grant, Buffer | None]:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "snapshots belong to the rank's own process, and this is a fork of it"
            )
        self._socket.send(encode(request))
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        if isinstance(request, m.Offer) and not poll.poll(_SLOW * 1000):
            _warn(f"rank {self._rank} still waits in snapshot.load(), which every rank must call")
        data, fds, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        if not data:
            raise LaunchError("the launcher that held the snapshots has gone", LAUNCH_FAILED)
        grant: m.Grant = self._decoder.decode(data)
        if grant.problem:
            raise LaunchError(grant.problem, LAUNCH_FAILED)
        if grant.buffer is None:
            return grant, None
        if grant.buffer in self._buffers:
            os.close(fds[0])
        else:
            from nodelaunch.snapshot.buffer import Buffer

            os.set_inheritable(fds[0], False)
            self._buffers[grant.buffer] = Buffer(fds[0])
        return grant, self._buffers[grant.buffer]


def _refusal(copy: m.Copy) -> str:
    newest = f"the newest snapshot, of step {copy.step},"
    if not copy.world:
        fix = "call init_process_group() before snapshot.load()"
        return f"{newest} must come from another node, which needs a process group; {fix}"
    return (
        f"{newest} is sharded over {copy.world} ranks, and the job has {os.environ['WORLD_SIZE']}; "
        "run it with as many, or start afresh with another --snapshot_dir. State that is the same "
        "on every rank fits any number when it is saved with replicated=True"
    )
