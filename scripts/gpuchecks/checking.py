"""What every check needs: the machine's GPUs, and jobs that end with the check."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("ranks")
TRAIN = PROGRAMS / "train.py"
NOTHING_TO_CHECK = "ran, but only a GPU can show this"
_PATIENCE = 180  # For any one wait, so that one stuck job leaves time for the other checks.


class Gpu(NamedTuple):
    name: str
    uuid: str


# Asking for properties makes no context, so this process holds no GPU memory.
_PROPERTIES = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
GPUS = [Gpu(each.name, f"GPU-{each.uuid}") for each in _PROPERTIES]
RANKS = max(len(GPUS), 2)
DEVICE = "cuda" if GPUS else "cpu"


def expect(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"expected {what}")


def used_mebibytes() -> int:
    if not GPUS:
        return 0
    query = ["--query-gpu=memory.used", f"--id={','.join(gpu.uuid for gpu in GPUS)}"]
    answer = subprocess.check_output(["nvidia-smi", *query, "--format=csv,noheader,nounits"])
    return sum(map(int, answer.split()))


def events(kind: str) -> list[dict[str, Any]]:
    text = "".join(path.read_text() for path in Path().glob("logs/*/events.jsonl"))
    return [event for event in map(json.loads, text.split("\n")[:-1]) if event["event"] == kind]


class Step(NamedTuple):
    number: int
    pid: int
    time: float


class Check(NamedTuple):
    """One check that is running, in an empty folder of its own."""

    deadline: float
    log: TextIO
    closing: ExitStack
    captured: dict[str, object]  # What the hardware has said, for use as test data.

    def launch(self, *words: object, ranks: int = RANKS, **variables: str) -> Job:
        command = ["-m", "nodelaunch", "--no_defaults", f"--nproc_per_node={ranks}", *words]
        return Job(self, command, variables)

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = min(self.deadline, time.monotonic() + _PATIENCE)
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"waiting for {what}")
            time.sleep(0.02)


class Job:
    def __init__(self, check: Check, words: list[object], variables: dict[str, str]) -> None:
        self._check, self._path = check, Path(f"output-{time.monotonic_ns()}").resolve()
        environ = {**os.environ, "NODELAUNCH_STATE_DIR": os.path.abspath("state"), **variables}
        command = [sys.executable, *map(str, words)]
        with self._path.open("w") as output:
            self.process = subprocess.Popen(
                command, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        check.closing.callback(self._close)

    @property
    def output(self) -> str:
        return self._path.read_text(errors="replace")

    def steps(self, rank: int = 0) -> list[Step]:
        found = re.findall(rf"rank {rank} step (\d+) pid (\d+) at (\S+)\n", self.output)
        return [Step(int(number), int(pid), float(at)) for number, pid, at in found]

    def find(self, pattern: str) -> str:
        """The last match."""
        expect(found := re.findall(pattern, self.output), f"{pattern!r} in the output")
        return str(found[-1])

    def until(self, condition: Callable[[], object], what: str) -> None:
        self._check.until(lambda: condition() or self.process.poll() is not None, what)
        expect(condition(), f"{what}, but the job has ended")

    def await_text(self, text: str, count: int = 1) -> None:
        self.until(lambda: self.output.count(text) >= count, repr(text))

    def wait(self, status: int = 0) -> Job:
        self._check.until(lambda: self.process.poll() is not None, "the job's end")
        expect(self.process.returncode == status, f"status {status}, not {self.process.returncode}")
        return self

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _close(self) -> None:
        self.stop()
        self._check.log.write(f"--- {self.process.args!r}\n{self.output[-20_000:]}")
