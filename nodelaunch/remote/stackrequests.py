"""Both ends of how `nodelaunch stacks` asks a driver: a FIFO in, and a file back."""

from __future__ import annotations

import contextlib
import json
import os
import time

from nodelaunch.host.sysfs import read_text
from nodelaunch.node.files import write_json
from nodelaunch.node.live import LiveJob
from nodelaunch.node.loop import Loop


class StackRequests:
    def __init__(self, folder: str, loop: Loop) -> None:
        self.asked = False
        self._folder = folder
        with contextlib.suppress(OSError):
            os.mkfifo(f"{folder}/ask", 0o600)
            self._fifo = os.open(f"{folder}/ask", os.O_RDWR | os.O_NONBLOCK)
            loop.watch(self._fifo, self._on_request)

    def answer(self, text: str) -> None:
        with contextlib.suppress(OSError):
            write_json(f"{self._folder}/stacks.json", text)

    def _on_request(self) -> None:
        os.read(self._fifo, 4096)
        self.asked = True


def has_driver(job: LiveJob) -> bool:
    return os.path.exists(f"{job.folder}/ask")


def ask_driver(job: LiveJob) -> str:
    answer, deadline = f"{job.folder}/stacks.json", time.monotonic() + 30
    with contextlib.suppress(OSError):
        os.unlink(answer)
    with contextlib.suppress(OSError), open(f"{job.folder}/ask", "r+b", buffering=0) as fifo:
        fifo.write(b"?")
    while not (text := read_text(answer)) and job.is_running and time.monotonic() < deadline:
        time.sleep(0.02)
    return str(json.loads(text)) if text else "its driver did not answer"
