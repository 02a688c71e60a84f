"""How `nodelaunch stacks` reaches the coordinator: a FIFO to the launcher, and a file back."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable

from nodelaunch.host.files import read_text
from nodelaunch.monitors.live import LiveJob
from nodelaunch.system.channel import on_fifo_write
from nodelaunch.system.files import write_json
from nodelaunch.system.loop import Loop

_ASK_EVERY = 3.0  # a request is lost while the job has no coordinator yet, or changes it


def take_requests(folder: str, loop: Loop, on_request: Callable[[], object]) -> None:
    on_fifo_write(f"{folder}/ask", loop, on_request)


def answer_request(folder: str, text: str) -> None:
    with contextlib.suppress(OSError):
        write_json(f"{folder}/stacks.json", text)


def takes_requests(job: LiveJob) -> bool:
    return os.path.exists(f"{job.folder}/ask")


def ask_launcher(job: LiveJob) -> str:
    answer, deadline = f"{job.folder}/stacks.json", time.monotonic() + 30
    with contextlib.suppress(OSError):
        os.unlink(answer)
    asked_at = -_ASK_EVERY
    while not (text := read_text(answer)) and job.is_running and time.monotonic() < deadline:
        if time.monotonic() - asked_at >= _ASK_EVERY:
            asked_at = time.monotonic()
            with (
                contextlib.suppress(OSError),
                open(f"{job.folder}/ask", "r+b", buffering=0) as fifo,
            ):
                fifo.write(b"?")
        time.sleep(0.02)
    return str(json.loads(text)) if text else "its launcher did not answer"
