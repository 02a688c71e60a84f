"""The socket to a standby or a fork server. worker/line.py is its other end."""

from __future__ import annotations

import contextlib
import marshal
import socket
from collections.abc import Callable, Sequence
from typing import Any

from nodelaunch.system.kernel import nameless_file
from nodelaunch.system.loop import Loop

Message = dict[str, Any]


class Line:
    """Messages are in marshal's format, which a rank can read without importing anything."""

    def __init__(self, loop: Loop, on_message: Callable[[Message], object]) -> None:
        self._loop, self._on_message = loop, on_message
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self.is_open = True
        loop.watch(self._socket.fileno(), self.read)

    def send(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Never blocks, as the message travels in a file."""
        with open(nameless_file(), "wb") as file, contextlib.suppress(OSError):
            marshal.dump(message, file, 2)
            file.seek(0)
            return bool(socket.send_fds(self._socket, [b"."], [file.fileno(), *fds]))
        return False

    def read(self) -> None:
        """Handle whatever has come."""
        while self.is_open:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                return
            except ConnectionError:  # it left something unread; what it sent is still to come
                continue
            if data:
                self._on_message(marshal.loads(data))
            else:
                self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.forget(self._socket.fileno())
            self._socket.close()
            self.far_end.close()
