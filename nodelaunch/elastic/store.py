"""The connection to torch's rendezvous backend. Only the delegate's process imports this."""

from __future__ import annotations

import contextlib
import os
import socket
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import (
    RendezvousParameters,
    c10d_rendezvous_backend,
    registry,
)

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.network import is_own, resolve
from nodelaunch.plan.meeting import BUILT_IN, Meeting
from nodelaunch.wording import endpoint

_CALL_TIMEOUT = 3  # seconds; after it we connect anew, which TCP's own retries would put off


class Store:
    """One value that changes by compare-and-swap, and counters. Any call may raise or block."""

    def __init__(self, meeting: Meeting, run_id: str, local_addr: str | None) -> None:
        self._meeting, self._local_addr = meeting, local_addr
        self._name = f"nodelaunch.{run_id}"  # apart from torchrun's state, which is pickled
        self._server: TCPStore | None = None
        self._backend: Any = None
        self._counters: Any = None
        self.address = ""  # numeric, once connected

    @property
    def is_ours(self) -> bool:
        return self._server is not None

    @property
    def may_be_ours(self) -> bool:
        """A registered backend does not say where it keeps its store."""
        return self.is_ours or self._meeting.backend not in (*BUILT_IN, "etcd-v2")

    def connect(self) -> None:
        """Raises ConnectionRefusedError if the store's host is there and the store is not."""
        meeting = self._meeting
        if meeting.store_is_a_node:
            self._host_if_ours()
            self._probe("localhost" if self.is_ours else meeting.host)
            timeout = timedelta(seconds=_CALL_TIMEOUT)
            client = TCPStore(self.address, meeting.port, timeout=timeout, wait_for_workers=False)
            _fail_when_silent(meeting.port)
            self._use(client)
            if self.is_ours:
                self.address = next(filter(is_own, resolve(meeting.host)), self.address)
        elif meeting.backend in BUILT_IN:
            self._backend, self._counters = c10d_rendezvous_backend.create_backend(
                self._parameters()
            )
        elif meeting.backend == "etcd-v2":
            from torch.distributed.elastic.rendezvous import etcd_rendezvous_backend

            self._probe(meeting.host)
            parameters = self._parameters(read_timeout=_CALL_TIMEOUT)
            self._backend, self._counters = etcd_rendezvous_backend.create_backend(parameters)
        else:
            self._use_registered()

    def read(self) -> tuple[bytes, object] | None:
        found: tuple[bytes, object] | None = self._backend.get_state()
        return found

    def swap(self, data: bytes, token: object) -> bool:
        result = self._backend.set_state(data, token)
        return bool(result and result[2])

    def count(self, name: str, step: int = 0) -> int:
        return int(self._counters.add(f"{self._name}.{name}", step))

    def _host_if_ours(self) -> None:
        meeting = self._meeting
        wanted = meeting.hosts_store
        if self._server or self.address or wanted is False:
            return
        if wanted or any(map(is_own, resolve(meeting.host))):
            try:
                self._server = TCPStore(
                    "localhost", meeting.port, is_master=True, wait_for_workers=False
                )
            except RuntimeError:
                if wanted:  # otherwise another agent on this machine was quicker
                    problem = f"port {meeting.port} is in use; choose another for the rendezvous"
                    raise LaunchError(problem, LAUNCH_FAILED) from None

    def _probe(self, host: str) -> None:
        with socket.create_connection((host, self._meeting.port), _CALL_TIMEOUT / 2) as probe:
            self.address = probe.getpeername()[0]

    def _use(self, store: Any) -> None:
        self._backend = c10d_rendezvous_backend.C10dRendezvousBackend(store, self._name)
        self._counters = store

    def _use_registered(self) -> None:
        if self._backend:
            return  # a handler is made once, and its connection is its own affair
        try:
            handler: Any = registry.get_rendezvous_handler(self._parameters())
        except ValueError as error:
            known = "c10d, static, etcd-v2 or a registered one"
            raise LaunchError(f"--rdzv_backend: {error} Expected {known}") from None
        self.address = next(iter(resolve(self._meeting.host)), "")
        if hasattr(handler, "_state_holder"):  # built, like c10d, on a RendezvousBackend
            self._backend, self._counters = handler._state_holder._backend, handler._store
        else:
            self._handler = handler  # kept, as its store may go with it
            self._use(handler.next_rendezvous().store)

    def _parameters(self, **defaults: object) -> RendezvousParameters:
        meeting = self._meeting
        where = endpoint(meeting.host, meeting.port) if meeting.port else meeting.host
        if meeting.conf.get("store_type") == "file":
            where = meeting.host
        conf: dict[str, Any] = {"rank": meeting.node_rank, **meeting.conf, **defaults}
        return RendezvousParameters(
            meeting.backend,
            where,
            self._name,
            meeting.least,
            meeting.most,
            local_addr=self._local_addr,
            **conf,
        )


def _fail_when_silent(port: int) -> None:
    """TCPStore waits for a reply without limit, and does not hand out its socket."""
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(fd))) as line:
                    if line.family != socket.AF_UNIX and line.getpeername()[1] == port:
                        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        line.setsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE, 1)
                        line.setsockopt(socket.SOL_TCP, socket.TCP_KEEPINTVL, 1)
                        line.setsockopt(
                            socket.SOL_TCP, socket.TCP_USER_TIMEOUT, _CALL_TIMEOUT * 1000
                        )
