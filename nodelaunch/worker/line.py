"""A standby's or a fork server's socket to the supervisor. warm/standby.py is its other end."""

from __future__ import annotations

import _socket
import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

_MOST_FDS = 8


class Line:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.fd = fd
        self._socket = _socket.socket(fileno=fd)

    def send(self, **message: object) -> None:
        self._socket.send(marshal.dumps(message, 2))

    def receive(self) -> tuple[Message, list[int]]:
        """A message and its descriptors. An empty one means that the supervisor has hung up."""
        space = _socket.CMSG_SPACE(4 * _MOST_FDS)
        try:
            _, extras, _, _ = self._socket.recvmsg(1, space, _socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            extras = []
        if not extras:
            return {}, []
        body, *fds = memoryview(extras[0][2]).cast("i")
        with open(body, "rb") as file:
            return marshal.loads(file.read()), fds

    def has_message(self, patience: float = 0) -> bool:
        self._socket.settimeout(patience)
        try:
            self._socket.recv(1, _socket.MSG_PEEK)
        except (BlockingIOError, TimeoutError):
            return False
        except ConnectionError:
            pass
        finally:
            self._socket.settimeout(None)
        return True

    def close(self) -> None:
        self._socket.close()
