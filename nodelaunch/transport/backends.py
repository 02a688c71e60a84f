"""Connects to the store that the flags name, through torch, and serves it if it is ours."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
from datetime import timedelta
from typing import Any

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.spec.rendezvous import BUILT_IN
from nodelaunch.system.network import is_own, own_address, own_name_addresses, resolve
from nodelaunch.transport.messages import ClientSetup, Term
from nodelaunch.transport.stores import EtcdStore, FolderStore, Store, TorchStore
from nodelaunch.wording import endpoint

_CALL_TIMEOUT = 3  # Seconds until a call is given up and we connect anew. TCP would take minutes.


class Backend:
    """Each call returns a connection for one thread. ConnectionRefusedError means that the
    store's host is there and the store is not.
    """

    def __init__(self, setup: ClientSetup, local_addr: str | None, node_rank: int | None) -> None:
        self._spec, self._rendezvous = setup.store, setup.rendezvous
        self._local_addr, self._node_rank = local_addr, node_rank
        self._name = f"nodelaunch-{setup.run_id}"  # The start of our keys, apart from torchrun's.
        self._server: Any = None
        # A registered rendezvous handler, kept so that its store stays open.
        self._handler: Any = None
        self._shared: Any = None
        self.endpoint_address = ""  # numeric, once connected

    @property
    def may_serve(self) -> bool:
        """A registered backend does not say where it keeps its store."""
        return bool(self._server or self._handler)

    def own_address(self) -> str:
        return self._local_addr or own_address(self.endpoint_address, self._spec.is_on_a_node)

    def for_elections(self) -> Store:
        spec = self._spec
        if not spec.folder:
            return self._connect()
        if spec.backend and not self.endpoint_address:
            self.endpoint_address = next(iter(resolve(spec.host)), "")
        return FolderStore(spec.folder, self._rendezvous.max_nodes)

    def for_term(self, term: Term) -> Store:
        if term.host:
            return TorchStore(_tcp_client(term.host, term.port)[0], self._name)
        return self.for_elections()

    def candidacy(self, number: int, agent: str) -> Term:
        """Where a folder is all that outlives the nodes, each coordinator serves a faster store."""
        if not (self._spec.folder and self._spec.backend):
            return Term(number, agent)
        self._server = self._server or serve_tcp_store(self._spec.port) or serve_tcp_store(0)
        return Term(number, agent, self.own_address(), self._server.port)

    def _connect(self) -> Store:
        spec = self._spec
        state: Any = None
        if spec.is_on_a_node:
            self._serve_if_ours()
            client, address = _tcp_client("localhost" if self._server else spec.host, spec.port)
            self.endpoint_address = (self._server and self.endpoint_address) or address
        elif spec.backend == "etcd-v2":
            from torch.distributed.elastic.rendezvous import etcd_rendezvous_backend

            self.endpoint_address = _probe(spec.host, spec.port)
            parameters = self._parameters(read_timeout=_CALL_TIMEOUT)
            state, client = etcd_rendezvous_backend.create_backend(parameters)
        else:
            state, client = self._shared = self._shared or self._open_once()
        if state and state.name == "etcd-v2":
            return EtcdStore(state._client, self._name)
        return TorchStore(client, self._name, is_shared=bool(self._shared))

    def _serve_if_ours(self) -> None:
        spec = self._spec
        if self._server or self.endpoint_address or spec.is_host is False:
            return
        if (own := next(filter(is_own, resolve(spec.host)), "")) or spec.is_host:
            self._server = serve_tcp_store(spec.port)
            self.endpoint_address = own if self._server else ""
            # Without is_host, a taken port only means that another agent here was quicker.
            if spec.is_host and not self._server:
                problem = f"port {spec.port} is in use; choose another for the rendezvous"
                raise LaunchError(problem, LAUNCH_FAILED)

    def _open_once(self) -> tuple[Any, Any]:
        """A file store, or that of a registered handler: torch's backend, and its store."""
        from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, registry

        if self._spec.backend in BUILT_IN:
            return c10d_rendezvous_backend.create_backend(self._parameters())
        try:
            self._handler = handler = registry.get_rendezvous_handler(self._parameters())
        except ValueError as error:
            known = "c10d, static, etcd-v2 or a registered one"
            raise LaunchError(f"--rdzv_backend: {error} Expected {known}") from None
        self.endpoint_address = next(iter(resolve(self._spec.host)), "")
        if hasattr(handler, "_state_holder"):  # built, like c10d, on a RendezvousBackend
            return self._handler._state_holder._backend, self._handler._store
        return None, handler.next_rendezvous().store

    def _parameters(self, **defaults: object) -> Any:
        from torch.distributed.elastic.rendezvous import RendezvousParameters

        spec, nodes = self._spec, self._rendezvous[:2]
        is_path = spec.conf.get("store_type") == "file"
        where = endpoint(spec.host, spec.port) if spec.port and not is_path else spec.host
        conf: dict[str, Any] = {"rank": self._node_rank, **spec.conf, **defaults}
        return RendezvousParameters(
            spec.backend, where, self._name, *nodes, local_addr=self._local_addr, **conf
        )


def serve_tcp_store(port: int) -> Any:
    """None if the port is taken."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    try:
        server = TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    except RuntimeError:
        return None
    # The server looks up each new peer's name, and serves nobody meanwhile: one lost DNS packet
    # would silence the job for 5 s. This process has no more use for DNS, once this is cached.
    own_name_addresses()
    with contextlib.suppress(AttributeError):  # Only glibc has this function.
        ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", b"files")
    return server


def _tcp_client(host: str, port: int) -> tuple[Any, str]:
    """With the host's numeric address."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address, timeout = _probe(host, port), timedelta(seconds=_CALL_TIMEOUT)
    client = TCPStore(address, port, timeout=timeout, wait_for_workers=False)
    for fd in os.listdir("/proc/self/fd"):
        _fail_when_silent(int(fd), port)
    return client, address


def _probe(host: str, port: int) -> str:
    with socket.create_connection((host, port), _CALL_TIMEOUT / 2) as probe:
        return str(probe.getpeername()[0])


def _fail_when_silent(fd: int, port: int) -> None:
    """TCPStore waits for a reply without limit, and does not hand out its socket."""
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
            with socket.socket(fileno=os.dup(fd)) as line:
                if line.family != socket.AF_UNIX and line.getpeername()[1] == port:
                    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    line.setsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE, 1)
                    line.setsockopt(socket.SOL_TCP, socket.TCP_KEEPINTVL, 1)
                    line.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, _CALL_TIMEOUT * 1000)
