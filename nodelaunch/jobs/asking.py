"""The asker's side of record/requests.py."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from nodelaunch.control.codec import Decoder
from nodelaunch.control.news import Answer, Status
from nodelaunch.errors import HANG, LAUNCH_FAILED, LaunchError
from nodelaunch.jobs.targets import Target
from nodelaunch.record.requests import FIFO, FOLDER
from nodelaunch.system.files import list_folder, make_private, read_text, write_json

_TAKEN_WITHIN = 30.0
_CLOCK_SKEW = 30.0
_STATUS_WAIT = {"status": 4.0, "report": 4.0, "ranks": 12.0}


class _Question:
    def __init__(self, target: Target, action: str, argument: str = "") -> None:
        home = target.live.folder if target.live else target.folder
        self._path = f"{home}/{FOLDER}/{os.urandom(8).hex()}"
        make_private(os.path.dirname(self._path))
        expiry = time.time() + _TAKEN_WITHIN + _CLOCK_SKEW
        write_json(f"{self._path}.request", [action, argument, expiry])
        if target.live:
            with open(f"{home}/{FIFO}", "r+b", buffering=0) as fifo:
                fifo.write(b"?")

    def answer(self) -> Answer | None:
        folder, name = os.path.split(f"{self._path}.answer")
        # Over NFS, asking for a file that is not there yet would hide it for up to a minute.
        text = read_text(f"{folder}/{name}") if name in list_folder(folder) else ""
        return Decoder().decode(text.encode()) if text else None

    def withdraw(self) -> bool:
        """False if a launcher has taken it."""
        return self._remove("request")

    def close(self) -> None:
        for suffix in ("request", "taken", "answer"):
            self._remove(suffix)

    def _remove(self, suffix: str) -> bool:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._path}.{suffix}")
            return True
        return False


def ask_status(targets: Sequence[Target], action: str = "status") -> dict[Target, Status]:
    """Of running jobs, all at once. One that does not answer soon is left out."""
    questions, found = {}, {}
    for target in targets:
        with contextlib.suppress(OSError):
            questions[target] = _Question(target, action)
    deadline = time.monotonic() + _STATUS_WAIT[action]
    while questions:
        time.sleep(0.02)
        for target, question in list(questions.items()):
            if (answer := question.answer()) and answer.status:
                found[target] = answer.status
            if answer or time.monotonic() > deadline:
                questions.pop(target).close()
    return found


def request(
    target: Target, action: str, argument: str, environ: Mapping[str, str], timeout: float
) -> Answer:
    """Waits for the outcome."""
    if not (target.live or (target.entry and target.entry.record.kind != "folder")):
        fix = "ask as its owner, and for one in the foreground, on its launcher's host"
        raise LaunchError(f"no job of yours is running with {target.folder}; {fix}", 1)
    if (state := target.state(environ)) not in ("running", "unknown"):
        raise LaunchError(f"job {target.id} is {state}, and not running", 1)
    began, pause, looked = time.monotonic(), 2.0, 0.0
    with contextlib.closing(_Question(target, action, argument)) as question:
        while not (answer := question.answer()):
            waited = time.monotonic() - began
            if waited > min(timeout, _TAKEN_WITHIN) and question.withdraw():
                why = "it may be starting, be stopped, or have roles"
                raise LaunchError(
                    f"job {target.id} does not answer, and is unchanged; {why}", LAUNCH_FAILED
                )
            if waited > timeout:
                why = f"has the request, but no outcome after {timeout:g} s"
                raise LaunchError(f"job {target.id} {why}; see nodelaunch status", HANG)
            if waited > looked + pause:
                looked, pause = waited, min(pause * 1.3, 30)
                if target.state(environ) not in ("running", "unknown"):
                    return question.answer() or Answer("", "it has stopped running", False)
            time.sleep(0.02)
        return answer
