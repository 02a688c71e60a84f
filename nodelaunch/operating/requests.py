"""How the owner's requests reach a job: as files in a folder that only the owner can enter.

    ID.request   the asker writes it
    ID.taken     a launcher renames it so, which only one can
    ID.answer    that launcher writes it

A job folder, which other hosts share, is looked at every second. A state folder has a FIFO.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable

from nodelaunch.host.files import list_folder, read_text
from nodelaunch.protocol.codec import encode
from nodelaunch.protocol.operating import Answer, Asked, Request
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.channel import on_fifo_write
from nodelaunch.system.files import is_ours, write_whole

FOLDER, FIFO = "requests", "knock"
_INTERVAL = 1.0


class Requests:
    """The launcher's side."""

    def __init__(self, runtime: Runtime, on_asked: Callable[[Asked], object]) -> None:
        self._runtime, self._on_asked = runtime, on_asked
        self._folder = ""
        self._open: dict[str, Request] = {}
        self._is_polling = self._is_due = False

    def listen(self, state_folder: str) -> None:
        self._folder = f"{state_folder}/{FOLDER}"
        on_fifo_write(f"{state_folder}/{FIFO}", self._runtime.loop, self._look)

    def poll(self, job_folder: str) -> None:
        self._folder, self._is_polling = f"{job_folder}/{FOLDER}", True
        self._look_later()

    def answer(self, answer: Answer) -> None:
        if self._open.pop(answer.request, None):
            path, text = f"{self._folder}/{answer.request}.answer", encode(answer).decode()
            self._runtime.writer.run(path, lambda: write_whole(path, text))

    def _look(self) -> None:
        self._runtime.writer.read(lambda: _take(self._folder), self._on_found)

    def _on_found(self, requests: list[Request]) -> None:
        self._open |= {request.id: request for request in requests}
        if self._open:
            self._on_asked(Asked(tuple(self._open.values())))
        if self._open or self._is_polling:
            self._look_later()

    def _look_later(self) -> None:
        def look() -> None:
            self._is_due = False
            self._look()

        if not self._is_due:
            self._is_due = True
            self._runtime.loop.after(_INTERVAL, look)


def _take(folder: str) -> list[Request]:
    taken = []
    for name in list_folder(folder) if is_ours(folder) else ():
        id, _, suffix = name.partition(".")
        with contextlib.suppress(OSError, ValueError, TypeError):
            if suffix == "request":
                action, argument, expiry = json.loads(read_text(f"{folder}/{name}"))
                if time.time() > expiry:  # its asker was killed while the job was not listening
                    os.unlink(f"{folder}/{name}")
                else:
                    os.rename(f"{folder}/{name}", f"{folder}/{id}.taken")
                    taken.append(Request(id, action, argument))
    return taken
