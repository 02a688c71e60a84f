"""Choosing and checking the port of rank 0's store. Nothing here listens."""

from __future__ import annotations

import errno
import os
import socket

from nodelaunch.errors import LAUNCH_FAILED, LaunchError

# Below the kernel's ephemeral range, so that no outgoing connection takes the port meanwhile.
_FIRST, _COUNT = 20_000, 9_000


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
            return "is in use" if is_taken(port) else ""  # a forked helper may share our lock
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
