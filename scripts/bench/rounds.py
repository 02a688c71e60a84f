"""A round of the rendezvous as the agents grow: from a rank's crash until every rank has started
again. The ranks are shells, and all agents share this machine. Each agent needs about 200 MiB.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from pathlib import Path

import psutil
from measure import Rows, forget, launchers, started, until

RANK = "echo $$ >.$RANK; mv .$RANK up-$TORCHELASTIC_RESTART_COUNT-$RANK; exec sleep 600"


def round_times(agents: int, runs: int) -> list[float]:
    def await_round(number: int) -> None:
        until(lambda: len(list(Path().glob(f"up-{number}-*"))) == agents)

    forget("up-*")
    command = [*launchers(1)["nodelaunch"], f"--nnodes={agents}", f"--master_port={28000 + agents}"]
    command += ["--max_restarts=100", "--restart_backoff=0", "--no_python", "sh", "-c", RANK]
    times = []
    with contextlib.ExitStack() as running:
        for _ in range(agents):
            running.enter_context(started(command))
        await_round(0)
        for number in range(runs):
            time.sleep(1)
            began = time.monotonic()
            psutil.Process(int(Path(f"up-{number}-1").read_text())).kill()
            await_round(number + 1)
            times.append(time.monotonic() - began)
    return times


def run(runs: int) -> Rows:
    most = min(64, psutil.virtual_memory().available // (300 << 20))
    return {
        f"{agents} agents (s)": {"nodelaunch": statistics.median(round_times(agents, runs))}
        for agents in (3, 8, most)
    }
