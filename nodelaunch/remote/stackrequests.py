"""Both ends of how `nodelaunch stacks` asks a driver: a FIFO in, and a file back."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable

from nodelaunch.host.sysfs import read_text
from nodelaunch.monitors.live import LiveJob
from nodelaunch.system.files import write_json
from nodelaunch.system.loop import Loop


def take_requests(folder: str, loop: Loop, on_request: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        os.mkfifo(f"{folder}/ask", 0o600)
        fifo = os.open(f"{folder}/ask", os.O_RDWR | os.O_NONBLOCK)
        loop.watch(fifo, lambda: os.read(fifo, 4096) and on_request())


def answer_request(folder: str, text: str) -> None:
    with contextlib.suppress(OSError):
        write_json(f"{folder}/stacks.json", text)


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
