"""This machine's addresses, found through sockets."""

from __future__ import annotations

import functools
import os
import socket

from nodelaunch.plan.machine import is_loopback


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
