"""From a failure until the job is back at the step where it failed. Needs root and micromamba.

Each job is failures_job.py on two hosts. It meets a killed rank, a hang, and then the loss of a
host, for which a spare has been started. Every launcher takes 5 s of silence for a failure.
"""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from measure import ROOT, Row, Rows, started, testbed, until, wall_time
from recovery import PYTHON

FAULTS = KILL, HANG, LOST_NODE = "a killed rank", "a hang", "a lost node"
HEARTBEATS = "--rdzv_conf=keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=1"
LAUNCHERS = {
    "nodelaunch": [
        *(PYTHON, "-m", "nodelaunch", "--nnodes=2", "--auto_snapshot", "--log_dir=logs"),
        *("--hang_timeout=5", "--first_progress_timeout=600"),
    ],
    "torchrun": [
        *("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", PYTHON, "-m", "torch.distributed.run"),
        *("--nnodes=2", "--monitor_interval=0.01", HEARTBEATS),
    ],
    "ft_launcher": [
        *(f"{ROOT}/.venv-ft/bin/python", "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"),
        *("--nnodes=2:3", "--monitor-interval=0.01", "--ft-gpu-memory-reclaim-timeout=0"),
        *("--ft-rank-heartbeat-timeout=5", "--ft-workload-check-interval=0.2"),
        *("--workers-stop-timeout=1", "--ft-max-no-progress-cycles=0"),
    ],
}
SPARE_STARTS_IN = 20  # Seconds, for a launcher that does not say when it is ready.


class Step(NamedTuple):
    number: int
    host: str
    pid: int
    time: float
    compiling: float  # Seconds that the process has spent in torch.compile.


def steps() -> list[Step]:
    found = re.findall(r"step (\d+) (node\d) (\d+) (\S+) (\S+)\n", Path("log").read_text())
    return [Step(int(n), host, int(pid), float(at), float(c)) for n, host, pid, at, c in found]


def is_warm(host: str) -> bool:
    """Whether standbys were the last news in that host's record."""
    lines = "".join(path.read_text() for path in Path().glob(f"logs/*{host}*/events.jsonl"))
    news = re.findall(r'"event": "(start|standby|compile_cache)"', lines)
    return news[-1:] == ["standby"]


def strike(bed: str, fault: str) -> tuple[Step, list[Step]]:
    """Returns the step at which the job has failed, and those from then until it was back there."""
    Path("next").write_text(fault)
    Path("next").rename("fault")
    until(lambda: not Path("fault").exists(), interval=0.005)
    if fault == LOST_NODE:
        wall_time([bed, "crash", "node2"])
    before = steps()
    failed, old = [s for s in before if s.host == "node2"][-1], {s.pid for s in before}

    def since() -> list[Step]:
        return [step for step in steps() if step.pid not in old]

    until(lambda: any(step.number > failed.number + 5 for step in since()), interval=0.5)
    assert since()[0].number > 1, "it has started afresh"
    assert fault != LOST_NODE or "node3" in {step.host for step in since()}
    return failed, since()


def trial(bed: str, name: str, model: str) -> Row:
    for folder in ("checkpoints", "logs", "nodelaunch-jobs", "tmp-node3"):
        shutil.rmtree(folder, ignore_errors=True)
    flags = ["--nproc_per_node=1", "--max_restarts=10", "--rdzv_backend=c10d", "--rdzv_id=bench"]
    job = [str(ROOT / "scripts/bench/failures_job.py"), name, "--steps=1000000"]
    job += ["--compile"] if model == "compiled" else []
    row = {}
    with ExitStack() as running, open("log", "w") as log:

        def start(host: str) -> None:
            (own := Path(f"tmp-{host}").resolve()).mkdir(exist_ok=True)  # It holds the caches.
            words = [bed, "on", host, "env", f"TMPDIR={own}", f"PYTHONPATH={ROOT}/scripts/examples"]
            words += [*LAUNCHERS[name], *flags, "--rdzv_endpoint=node1:29400", *job]
            running.enter_context(started(words, stdout=log, stderr=subprocess.STDOUT))

        start("node1")
        start("node2")
        until(lambda: len(steps()) > 60, patience=600, interval=0.5)
        for fault in FAULTS:
            if fault == LOST_NODE:
                start("node3")
                time.sleep(SPARE_STARTS_IN)
            if name == "nodelaunch":
                hosts = ["node1", "node2", "node3"][: 2 + (fault == LOST_NODE)]
                until(lambda hosts=hosts: all(map(is_warm, hosts)), interval=0.5)  # type: ignore[misc]
            failed, since = strike(bed, fault)
            back = next(step for step in since if step.number >= failed.number)
            row[f"{model}, {fault} (s)"] = back.time - failed.time
            if name == "nodelaunch" and model == "compiled":
                row |= explain(fault, since)
    wall_time([bed, "boot", "node2"])
    return row


def explain(fault: str, since: list[Step]) -> Row:
    """Where nodelaunch's time has gone, by its own report and by torch's clock."""

    def phases() -> Row:
        report = subprocess.check_output([PYTHON, "-m", "nodelaunch", "report", "logs", "--json"])
        return dict(json.loads(report)["recoveries"][-1]["seconds"])

    until(lambda: phases()["first_step"], interval=1)
    row = {f"  {fault}: {phase} (s)": seconds for phase, seconds in phases().items()}
    firsts = {step.host: step for step in reversed(since)}
    return row | {f"  {fault}: torch.compile on {h} (s)": s.compiling for h, s in firsts.items()}


def run(runs: int) -> Rows:
    for part in ("frameworks", "ft"):
        subprocess.run([ROOT / "scripts/setup", part], check=True)
    rows: Rows = {}
    with testbed(3) as bed:
        for model in ("eager", "compiled"):
            for name in LAUNCHERS:
                for title, figure in trial(bed, name, model).items():
                    rows.setdefault(title, {})[name] = figure
    return rows
