"""The rate of prefixed output: 4 ranks write 100-byte lines as fast as they can, into a pipe."""

from __future__ import annotations

import os
import subprocess
import time

from measure import Row, Rows, interleaved, launchers, only, program, started

BLOCKS = 1500
FLOODS = f"""
    import os
    block = (b"x" * 99 + b"\\n") * 640
    for _ in range({BLOCKS}):
        os.write(1, block)
"""


def rate(command: list[str]) -> Row:
    with started([*command, program("floods.py", FLOODS)], stdout=subprocess.PIPE) as job:
        assert job.stdout
        received = len(os.read(job.stdout.fileno(), 1 << 20))
        began = ended = time.monotonic()
        while block := os.read(job.stdout.fileno(), 1 << 20):
            received, ended = received + len(block), time.monotonic()
    payload = 4 * BLOCKS * 64_000
    assert received > payload, f"{command} lost output"
    return {"prefixed output (MB/s of the ranks' own bytes)": payload / 1e6 / (ended - began)}


def run(runs: int) -> Rows:
    commands = only(launchers(4), ["nodelaunch", "mpirun", "torchrun"])
    commands["nodelaunch"].append("--log_prefix=[1,${rank}]<stdout>:")  # as long as mpirun's
    commands["torchrun"] += ["--tee=1", "--log_dir=logs"]
    if "mpirun" in commands:
        commands["mpirun"].insert(1, "--tag-output")
    return interleaved(runs, commands, rate)
