"""scripts/examples/train_hf.py, with a fault on demand and each launcher's best watch for hangs.

    failures_job.py LAUNCHER ARGUMENTS...

The first steps may compile, so each watch begins after them.
"""

from __future__ import annotations

import datetime
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import train_hf

LAUNCHER = sys.argv.pop(1)
TIMEOUT, WATCHED_FROM = 5, 3
HOST, FAULT = socket.gethostname(), Path("fault")


def watch() -> Callable[[], object]:
    """Returns what to call after each step."""
    if LAUNCHER == "torchrun":  # It watches nothing, but a collective can time out.
        torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=TIMEOUT))
        return lambda: None
    if LAUNCHER == "ft_launcher":
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        (client := RankMonitorClient()).init_workload_monitoring()
        return client.send_heartbeat  # type: ignore[no-any-return]
    return sys.modules["nodelaunch"].heartbeat  # type: ignore[no-any-return]


class Progress(train_hf.Progress):
    steps = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, self.steps = state.global_step, self.steps + 1
        compiling = torch._dynamo.utils.calculate_time_spent().get("total_wall_time", 0)
        print(f"step {step} {HOST} {os.getpid()} {time.time()} {compiling}\n", end="", flush=True)
        if self.steps == WATCHED_FROM:
            self.beat = watch()
        if self.steps >= WATCHED_FROM:
            self.beat()
        # Half way between two checkpoints, which is where a failure comes on average.
        if HOST == "node2" and step % 20 == 10 and FAULT.exists():
            kind = FAULT.read_text()
            FAULT.unlink()
            if kind == "a killed rank":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(10**5)


if LAUNCHER == "nodelaunch":
    __import__("nodelaunch").heartbeat(allow=600)
train_hf.Progress = Progress  # type: ignore[misc]
train_hf.main()
