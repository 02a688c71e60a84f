"""The stores that a rendezvous can use: how to connect to each or serve it, and the few operations
that are needed on it. Any of those may raise or block.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import time
from datetime import timedelta
from typing import Any

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.spec.rendezvous import BUILT_IN
from nodelaunch.system.network import is_own, own_address, own_name_addresses, resolve
from nodelaunch.transport.messages import ClientSetup, Term
from nodelaunch.wording import endpoint

_WAKEUPS_KEPT = 64
_ETCD_TTL = 7200
# Starts each value. Before 2.4, torch makes a reply's bytes without the GIL, and on Python 3.10
# that crashes if they are fewer than two.
_PAD = b"::"
_CALL_TIMEOUT = 3  # Seconds until a call is given up and we connect anew. TCP would take minutes.


class Store:
    """A key that is missing reads as empty."""

    poll = 0.05  # seconds between two looks at one key

    def get(self, key: str) -> bytes:
        raise NotImplementedError

    def set(self, key: str, value: bytes) -> None:
        raise NotImplementedError

    def claim(self, key: str, value: bytes) -> bytes:
        """Set it unless it has a value. Returns the one that it has now."""
        raise NotImplementedError

    def take_slot(self, group: str, agent: str) -> str:
        """A key of the agent's own, which `get_slots` reads."""
        return f"{group}/{agent}"

    def get_slots(self, group: str) -> list[bytes]:
        raise NotImplementedError

    def wake(self, wakeup: str, number: int) -> None:
        """Wake those who await that number."""

    def await_wakeup(self, wakeup: str, number: int, timeout: float) -> None:
        """May return early."""
        time.sleep(self.poll)


class TorchStore(Store):
    poll = 0.01

    def __init__(self, client: Any, name: str, is_shared: bool = False) -> None:
        """A client that `is_shared` among threads must not wait, as that would block the others."""
        self._client, self._prefix, self._is_shared = client, f"{name}/", is_shared
        self._slots: list[str] = []

    def get(self, key: str) -> bytes:
        # Its own get() would wait for the key. This hands back what it expected of a missing one.
        return self._compare_set(key, _PAD, b"")

    def set(self, key: str, value: bytes) -> None:
        self._client.set(self._prefix + key, _PAD + value)

    def claim(self, key: str, value: bytes) -> bytes:
        return self._compare_set(key, b"", value)

    def take_slot(self, group: str, agent: str) -> str:
        return f"{group}/{self._client.add(self._prefix + group, 1)}"

    def get_slots(self, group: str) -> list[bytes]:
        client = self._client
        for number in range(len(self._slots), client.add(self._prefix + group, 0)):
            # Close the gap that an agent leaves if it dies between taking a number and writing.
            self.claim(f"{group}/{number + 1}", b"")
            self._slots.append(f"{self._prefix}{group}/{number + 1}")
        if self._slots and hasattr(client, "multi_get"):  # since torch 2.1
            values = client.multi_get(self._slots)
        else:
            values = map(client.get, self._slots)
        return [value.removeprefix(_PAD) for value in values]

    def wake(self, wakeup: str, number: int) -> None:
        if not self._is_shared:
            self.set(f"{wakeup}/{number}", b".")
            self._client.delete_key(f"{self._prefix}{wakeup}/{number - _WAKEUPS_KEPT}")

    def await_wakeup(self, wakeup: str, number: int, timeout: float) -> None:
        if self._is_shared:
            time.sleep(Store.poll)
        else:
            self._client.wait([f"{self._prefix}{wakeup}/{number}"], timedelta(seconds=timeout))

    def _compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        now = self._client.compare_set(self._prefix + key, expected, _PAD + value)
        return bytes(now).removeprefix(_PAD)


class EtcdStore(Store):
    """The keys are in one directory, which etcd removes two hours after the last write."""

    def __init__(self, client: Any, name: str) -> None:
        import etcd  # type: ignore[import-untyped]

        self._client, self._folder = client, f"/{name.replace('/', '-')}.keys"
        self._missing, self._taken = etcd.EtcdKeyNotFound, (etcd.EtcdAlreadyExist, etcd.EtcdNotFile)
        self._renewal_due = 0.0
        with contextlib.suppress(*self._taken):
            client.write(self._folder, None, dir=True, ttl=_ETCD_TTL, prevExist=False)

    def get(self, key: str) -> bytes:
        # Read from a quorum, as one etcd server may lag behind the leader.
        with contextlib.suppress(self._missing):
            return str(self._client.read(f"{self._folder}/{key}", quorum=True).value).encode()
        return b""

    def set(self, key: str, value: bytes) -> None:
        self._client.write(f"{self._folder}/{key}", value.decode())
        if time.monotonic() >= self._renewal_due:
            self._client.write(self._folder, None, dir=True, ttl=_ETCD_TTL, prevExist=True)
            self._renewal_due = time.monotonic() + _ETCD_TTL / 10

    def claim(self, key: str, value: bytes) -> bytes:
        with contextlib.suppress(*self._taken):
            self._client.write(f"{self._folder}/{key}", value.decode(), prevExist=False)
        return self.get(key)

    def get_slots(self, group: str) -> list[bytes]:
        with contextlib.suppress(self._missing):
            found = self._client.read(f"{self._folder}/{group}", recursive=True, quorum=True)
            return [leaf.value.encode() for leaf in found.leaves if leaf.value]
        return []


class FolderStore(Store):
    """A file for each key, on a file system that the nodes share."""

    def __init__(self, folder: str, nodes: int) -> None:
        self._folder, self.poll = folder, max(Store.poll, nodes / 500)

    def get(self, key: str) -> bytes:
        path = f"{self._folder}/{key}"
        with contextlib.suppress(FileNotFoundError):
            # Opening the folder makes NFS forget that it has found the file missing.
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))
            with open(path, "rb") as file:
                return file.read()
        return b""

    def set(self, key: str, value: bytes) -> None:
        os.replace(self._draft(key, value), f"{self._folder}/{key}")

    def claim(self, key: str, value: bytes) -> bytes:
        draft = self._draft(key, value)
        with contextlib.suppress(FileExistsError):
            os.link(draft, f"{self._folder}/{key}")
        os.unlink(draft)
        return self.get(key)

    def get_slots(self, group: str) -> list[bytes]:
        os.makedirs(f"{self._folder}/{group}", exist_ok=True)
        names = os.listdir(f"{self._folder}/{group}")
        return [self.get(f"{group}/{name}") for name in names if not name.endswith(".draft")]

    def _draft(self, key: str, value: bytes) -> str:
        path = f"{self._folder}/{key}.{os.urandom(6).hex()}.draft"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(value)
        return path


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
