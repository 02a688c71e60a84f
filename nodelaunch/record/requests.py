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
from functools import partial

from nodelaunch.control.codec import encode
from nodelaunch.control.events import Asked
from nodelaunch.control.news import Answer, Request
from nodelaunch.system.channel import on_fifo_write
from nodelaunch.system.files import is_ours, list_folder, read_text, write_whole
from nodelaunch.system.runtime import Runtime

FOLDER, FIFO = "requests", "wakeup"
_INTERVAL = 1.0


class Requests:
    """The launcher's side."""

    def __init__(self, runtime: Runtime, on_asked: Callable[[Asked], object]) -> None:
        self._runtime, self._on_asked = runtime, on_asked
        self._folders: set[str] = set()
        self._open: dict[Request, str] = {}  # Each with the folder in which its answer is awaited.
        self._is_polling = self._is_due = False

    def listen(self, state_folder: str) -> None:
        self._folders.add(f"{state_folder}/{FOLDER}")
        on_fifo_write(f"{state_folder}/{FIFO}", self._runtime.loop, self._look)

    def poll(self, job_folder: str) -> None:
        self._folders.add(f"{job_folder}/{FOLDER}")
        self._is_polling = True
        self._look_later()

    def answer(self, answer: Answer) -> None:
        for request in [request for request in self._open if request.id == answer.request]:
            path = f"{self._open.pop(request)}/{request.id}.answer"
            self._runtime.writer.run(path, partial(write_whole, path, encode(answer).decode()))

    def _look(self) -> None:
        folders = sorted(self._folders)

        def take_all() -> dict[Request, str]:
            return {request: folder for folder in folders for request in _take(folder)}

        self._runtime.writer.read(take_all, self._on_found)

    def _on_found(self, requests: dict[Request, str]) -> None:
        self._open |= requests
        if self._open:
            self._on_asked(Asked(tuple(self._open)))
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
                if time.time() > expiry:  # The asker was killed before the job saw its request.
                    os.unlink(f"{folder}/{name}")
                else:
                    os.rename(f"{folder}/{name}", f"{folder}/{id}.taken")
                    taken.append(Request(id, action, argument))
    return taken
