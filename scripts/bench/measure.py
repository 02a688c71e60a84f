"""The launchers' command lines, and fair timing of them."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PYTHON = str(ROOT / ".venv/bin/python")
PEER_PYTHON = str(ROOT / ".venv-peers/bin/python")
ENVIRONMENT = {**os.environ, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}

Row = dict[str, float]
Rows = dict[str, Row]


def launchers(ranks: int, python: str = PYTHON) -> dict[str, list[str]]:
    """For each launcher, the words that come before a Python script."""
    world = base64.urlsafe_b64encode(json.dumps({"localhost": list(range(ranks))}).encode())
    found = {
        "nodelaunch": [python, "-m", "nodelaunch", f"--nproc_per_node={ranks}"],
        "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        "torchrun": [python, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"],
        "DeepSpeed": [PEER_PYTHON, "-m", "deepspeed.launcher.launch", "--no_local_rank"],
    }
    found["mpirun"] += ["-n", str(ranks), PYTHON, "-u"]
    found["DeepSpeed"].append(f"--world_info={world.decode()}")
    return {name: command for name, command in found.items() if shutil.which(command[0])}


def restarting_launchers(ranks: int, modules: str, python: str = PYTHON) -> dict[str, list[str]]:
    found = launchers(ranks, python)
    ours = [*found["nodelaunch"], "--max_restarts=100", "--restart_backoff=0"]
    # torchrun at its best. With its shared store, restarted ranks read stale keys and fail.
    theirs = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *found["torchrun"], "--standalone"]
    return {
        "nodelaunch": ours,
        "nodelaunch --preload": [*ours, f"--preload={modules}"],
        "nodelaunch --no_standby": [*ours, "--no_standby"],
        "torchrun": [*theirs, "--max_restarts=100", "--monitor_interval=0.01"],
    }


def await_standbys(command: list[str], log: str, times: int) -> None:
    """Until the launcher has said that often that they are ready, if it keeps any."""
    if "nodelaunch" in command and "--no_standby" not in command:
        until(lambda: Path(log).read_text().count(" ready, in ") >= times, interval=0.2)


def program(name: str, source: str) -> str:
    Path(name).write_text(textwrap.dedent(source))
    return name


@contextlib.contextmanager
def started(command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(command, **{"env": ENVIRONMENT, **quiet, **options})
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def testbed(nodes: int, *flags: str) -> Iterator[str]:
    """The testbed's command, with that many nodes up. Needs root."""
    command = str(ROOT / "scripts/testbed")
    ENVIRONMENT["TESTBED_DIR"] = f"/tmp/nodelaunch-bench-testbed-{os.getpid()}"
    wall_time([command, "up", str(nodes), *flags])
    try:
        yield command
    finally:
        wall_time([command, "down"])


def wall_time(command: list[str]) -> float:
    began = time.monotonic()
    with started(command) as process:
        if process.wait():
            raise SystemExit(f"bench: {command} exited with {process.returncode}")
        return time.monotonic() - began


def until(condition: Callable[[], object], patience: float = 300, interval: float = 0.02) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(interval)


def forget(pattern: str) -> None:
    for path in Path().glob(pattern):
        path.unlink()


def interleaved(
    runs: int, commands: Mapping[str, list[str]], trial: Callable[[list[str]], Row]
) -> Rows:
    """Medians of each figure that `trial` returns. The launchers take turns, so that a noisy
    minute falls on all of them.
    """
    samples: dict[str, dict[str, list[float]]] = {}
    for _ in range(runs):
        for name, command in commands.items():
            for figure, value in trial(command).items():
                samples.setdefault(figure, {}).setdefault(name, []).append(value)
    return {
        figure: {name: statistics.median(values) for name, values in row.items()}
        for figure, row in samples.items()
    }


def only(commands: Mapping[str, list[str]], names: Iterable[str]) -> dict[str, list[str]]:
    return {name: commands[name] for name in names if name in commands}
