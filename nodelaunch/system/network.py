"""This machine's addresses, and the port of rank 0's store. Nothing here listens."""

from __future__ import annotations

import errno
import functools
import os
import socket

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.spec.machine import is_loopback

# Below the kernel's ephemeral range, so that no outgoing connection takes the port meanwhile.
_FIRST, _COUNT = 20_000, 9_000


def resolve(host: str) -> list[str]:
    """Its numeric addresses; none if the name is unknown. This can block."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _datagram_socket(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def is_own(address: str) -> bool:
    try:
        with _datagram_socket(address) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def source_for(address: str) -> str | None:
    """The address from which we would reach that one. No packet is sent."""
    try:
        with _datagram_socket(address) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def interfaces() -> dict[str, str]:
    """Each address that another host might reach, and its interface. IPv4 comes first."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    entries = [(a, name) for name, own in psutil.net_if_addrs().items() if name in up for a in own]
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for entry, name in entries
        if entry.family == family and not is_loopback(entry.address) and "%" not in entry.address
    }


def own_address(endpoint: str, may_be_here: bool) -> str:
    """The one to advertise. Loopback only if the job's endpoint may be on this very machine."""
    address = source_for(endpoint) or "127.0.0.1"
    return (
        next(iter(interfaces()), address) if is_loopback(address) and not may_be_here else address
    )


def address_towards(master: str) -> str:
    """The one at which the job's other nodes reach this one. This can block."""
    address = next(iter(resolve(master)), master)
    return own_address(address, may_be_here=master == "localhost" or is_loopback(master))


@functools.cache
def own_name_addresses() -> list[str]:
    return resolve(socket.gethostname())


def gloo_warning(address: str) -> str:
    """Gloo gives its peers whatever the host's own name resolves to."""
    name, own = socket.gethostname(), own_name_addresses()
    if (
        "GLOO_SOCKET_IFNAME" in os.environ
        or is_loopback(address)
        or not all(map(is_loopback, own[:1]))
    ):
        return ""
    return (
        f"the name {name} resolves to {own[0] if own else 'nothing'} here, so gloo would give its "
        f"peers a loopback address; set GLOO_SOCKET_IFNAME={interfaces().get(address, 'INTERFACE')}"
    )


class PortClaim:
    """Keeps other launchers off a port during the seconds before rank 0 binds it."""

    def __init__(self) -> None:
        self._lock: socket.socket | None = None

    def named(self, port: int) -> int:
        if problem := self._take(port):
            raise LaunchError(
                f"port {port} {problem} on {os.uname().nodename}; choose another with "
                f"--master_port, or see who has it with: ss -tlpn 'sport = {port}'",
                LAUNCH_FAILED,
            )
        return port

    def free(self, preferred: int | None = None) -> int:
        if preferred and not self._take(preferred):
            return preferred
        start = int.from_bytes(os.urandom(2), "big")
        for step in range(_COUNT):
            port = _FIRST + (start + step) % _COUNT
            if not self._take(port):
                return port
        raise LaunchError("no port is free; name one with --master_port", LAUNCH_FAILED)

    def release(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def _take(self, port: int) -> str:
        """Claim the port, or say why not."""
        if self._lock and self._lock.getsockname() == f"\0nodelaunch-port-{port}".encode():
            # The lock may be our own, held by a forked helper.
            return "is in use" if is_taken(port) else ""
        self.release()
        # An abstract socket's name is a lock with the port's own scope, the network namespace,
        # and it goes when we do. Holding the port itself would get in the ranks' way.
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0nodelaunch-port-{port}")
            _try_binding(port)
        except OSError as error:
            lock.close()
            busy = error.errno == errno.EADDRINUSE
            return "is in use" if busy else f"cannot be used ({error.strerror})"
        self._lock = lock
        return ""


def is_taken(port: int) -> bool:
    try:
        _try_binding(port)
    except OSError:
        return True
    return False


def _try_binding(port: int) -> None:
    try:
        probe = socket.socket(socket.AF_INET6)
        probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        probe = socket.socket()
    with probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the store does
        probe.bind(("", port))
