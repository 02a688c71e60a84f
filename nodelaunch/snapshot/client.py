"""A rank's line to its agent, on which it asks for buffers, and its saves into them."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from nodelaunch.control import snapshotmessages as m
from nodelaunch.control import snapshottexts as say
from nodelaunch.control.codec import Decoder, encode
from nodelaunch.errors import LAUNCH_FAILED, LaunchError, SnapshotError
from nodelaunch.snapshot.buffer import Buffer
from nodelaunch.snapshot.connecting import warn
from nodelaunch.snapshot.finite import NamedWeights
from nodelaunch.snapshot.gpu import has_aborted_collective
from nodelaunch.snapshot.layout import Packed
from nodelaunch.snapshot.sharedflags import SharedFlags
from nodelaunch.system import channel

_SLOW = 60.0  # Seconds after which a wait in load() is explained.
_CHECK_AT_ONCE = 4 << 20  # The weights in a larger snapshot are checked while the script goes on.
# Names a weight in a filled buffer that is not finite, if there is one. It gets `Packed.weights`.
FindSpoilt = Callable[[Buffer, dict[int, str]], str]


class Client:
    def __init__(self, folder: str, local_rank: int) -> None:
        self.local_rank, self.rank = local_rank, int(os.environ.get("RANK", "0"))
        self._pid, self._decoder = os.getpid(), Decoder()
        self._socket = channel.connect(folder, m.SOCKET)
        data, fds, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        self.welcome: m.Welcome = self._decoder.decode(data)
        self.flags = SharedFlags(fds[0])
        os.close(fds[0])
        self.named_weights = NamedWeights()
        # The first save checks that a load from disk would accept it.
        self.must_check_values = True
        self._buffers: dict[int, Buffer] = {}
        self._checker: threading.Thread | None = None
        self._is_saving = False
        self._uncounted = 0.0  # The seconds that the last save took after it had reported its cost.
        self.tell(m.Hello(sys.executable))

    # Saving

    def save_plain(self, step: int, state: object, is_replicated: bool) -> None:
        begin = m.Begin(self.local_rank, step, is_replicated)
        self.save(begin, partial(Packed, state, is_replicated), self.named_weights.find_spoilt)

    def save(
        self,
        begin: m.Begin,
        pack: Callable[[], Packed | None],
        find_spoilt: FindSpoilt,
        step_time: float = 0.0,
    ) -> m.Grant:
        """`pack` returns None if it needs the other ranks, and they have not come."""
        why = self.welcome.problem
        if self._is_saving:
            why = f"a signal handler or a thread saved step {begin.step} during another save"
        if why:
            self.tell(m.Skipped(self.local_rank, why))
            return m.Grant()
        self._is_saving, began = True, time.monotonic()
        try:
            grant, buffer = self.ask(begin)
            if grant.must_fill and (result := self._fill(begin, buffer, pack)):
                (cost, keys), filled = result, time.monotonic()
                cost = cost._replace(stall=filled - began + self._uncounted, step_time=step_time)
                self._end(begin.step, cost, buffer, keys, find_spoilt)
                self._uncounted = time.monotonic() - filled
            return grant
        finally:
            self._is_saving = False

    def _fill(
        self, begin: m.Begin, buffer: Buffer | None, pack: Callable[[], Packed | None]
    ) -> tuple[m.Cost, dict[int, str]] | None:
        """Also returns the `weights` of what it has packed."""
        if not buffer:  # Another rank copies this replicated state.
            return m.Cost(), {}
        try:
            packed, began = pack(), time.monotonic()
            if not packed:
                self.tell(m.End(self.local_rank, f"not all ranks came to save step {begin.step}"))
                return None
            readers = self.welcome.local_size if begin.is_replicated else 1
            # State.restore() works in place, and so needs no room for a copy.
            self.reserve(buffer, packed.size, 0 if begin.is_paced else packed.host_size * readers)
            buffer.prepare_to_write(packed.header)
            self._check_values(packed)
            setup = time.monotonic() - began
            buffer.write(packed)
        except BaseException:
            self.tell(m.End(self.local_rank, "it has raised an error", has_raised=True))
            raise
        return m.Cost(setup=setup, size=packed.size), packed.weights

    def _end(
        self,
        step: int,
        cost: m.Cost,
        buffer: Buffer | None,
        weights: dict[int, str],
        find_spoilt: FindSpoilt,
    ) -> None:
        end = m.End(self.local_rank, cost=cost)

        def check() -> None:
            what = ""
            try:
                what = find_spoilt(buffer, weights) if buffer and weights else ""
            finally:
                problem = what and say.nonfinite(step, self.rank, what)
                self.tell(end._replace(problem=problem, is_nonfinite=bool(what)))

        # Asked after the copy, which has waited for the step's collectives.
        if has_aborted_collective():
            self.tell(m.End(self.local_rank, f"a collective was aborted on rank {self.rank}"))
            return
        if weights and cost.size > _CHECK_AT_ONCE:
            self.tell(m.Unchecked(end, f"{sum(1 << number for number in weights):x}"))
            with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
                (checker := threading.Thread(target=check, daemon=False)).start()
                self._checker = checker
                return
        check()

    def _check_values(self, packed: Packed) -> None:
        if self.must_check_values:
            self.must_check_values = False
            if why := packed.why_unsafe():
                self.tell(m.Caution(f"a new job could not load this snapshot from disk: {why}"))

    # The socket

    def reserve(self, buffer: Buffer, size: int, loaded_size: int = 0) -> None:
        if os.fstat(buffer.fd).st_size < size:
            self.ask(m.Reserve(self.local_rank, size, loaded_size))

    def borrow(self, copy: m.Copy, shard: int, size: int = 0) -> Buffer:
        """Close it after use, as the agent may then free its memory."""
        return Buffer(self._request(m.Borrow(self.local_rank, copy, shard, size))[1][0])

    def tell(self, message: object) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "snapshots belong to the rank's own process, and this is a fork of it"
            )
        self._socket.send(encode(message))

    def ask(self, request: m.Offer | m.Begin | m.Reserve) -> tuple[m.Grant, Buffer | None]:
        grant, fds = self._request(request)
        if grant.buffer is None:
            return grant, None
        if grant.buffer in self._buffers:
            os.close(fds[0])
        else:
            self._buffers[grant.buffer] = Buffer(fds[0])
        return grant, self._buffers[grant.buffer]

    def _request(self, request: object) -> tuple[m.Grant, list[int]]:
        if self._checker:
            self._checker.join()
        self.tell(request)
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        if isinstance(request, m.Offer) and not poll.poll(_SLOW * 1000):
            warn(f"rank {self.rank} still waits to load its snapshot, which every rank must do")
        data, fds, _, _ = socket.recv_fds(self._socket, 1 << 18, 1)
        if not data:
            raise LaunchError("the launcher that held the snapshots has gone", LAUNCH_FAILED)
        grant: m.Grant = self._decoder.decode(data)
        if grant.problem:
            raise (SnapshotError if grant.is_final else LaunchError)(grant.problem, LAUNCH_FAILED)
        for fd in fds:
            os.set_inheritable(fd, False)
        return grant, fds
