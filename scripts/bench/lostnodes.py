"""Goodput of an FSDP2 job on two hosts, one of which loses power every two minutes. Needs root.

A step sleeps for 0.2 s, as one that waits for a GPU does, so both launchers' jobs run at once, with
their losses 30 s apart. Goodput is the steps that count, at the pace of the run's median step, over
the time. torchrun's job is at its best: it has our heartbeats, collectives that time out after
10 s, and dcp.async_save at the interval that Young's formula gives for the measured stall.
"""

from __future__ import annotations

import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from measure import PYTHON, Row, Rows, program, started, testbed, until, wall_time

BETWEEN_LOSSES, LOSSES = 120, 2
RANK = """
    import datetime, glob, math, os, sys, time, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
    model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(20))))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step(), optimizer.zero_grad()

    if sys.argv[1] == "nodelaunch":
        from nodelaunch import snapshot
        state = snapshot.State(model=model, optimizer=optimizer)
        step, save = state.restore(), state.save
    else:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict
        def state(): return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        group, writing = dist.new_group(timeout=datetime.timedelta(seconds=10)), None
        step = max((int(p.split("/")[1]) for p in glob.glob("dcp/*/.metadata")), default=0)
        step and dcp.load(state(), checkpoint_id=f"dcp/{step}")
        due = step + 10
        def save(step):
            global due, writing
            if step >= due:
                began = time.time()
                writing and writing.result()
                writing = dcp.async_save(state(), checkpoint_id=f"dcp/{step}", process_group=group)
                dist.all_reduce(stall := torch.tensor(time.time() - began), dist.ReduceOp.MAX)
                due = step + math.ceil(math.sqrt(2 * stall * int(sys.argv[2])) / 0.2)

    while True:
        time.sleep(0.2), dist.barrier()
        save(step := step + 1)
        dist.get_rank() or print("step", step, "at", time.time(), flush=True)
"""


def train(bed: str, name: str, hosts: list[str], delay: float) -> Row:
    """The first host has the store. Each loss takes the other member, and a spare is waiting."""
    module = ["nodelaunch"] if name == "nodelaunch" else ["torch.distributed.run"]
    conf = "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=1"
    flags = ["--nnodes=2", "--nproc_per_node=1", "--max_restarts=10", "--rdzv_backend=c10d"]
    flags += [f"--rdzv_endpoint={hosts[0]}", f"--rdzv_id={name}", f"--rdzv_conf={conf}"]
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", PYTHON, "-m", *module, *flags]
    command += ["lost_job.py", name, str(BETWEEN_LOSSES)]

    def steps() -> list[tuple[int, float]]:
        found = re.findall(r"step (\d+) at (\S+)\n", Path(f"{name}.log").read_text())
        return [(int(step), float(at)) for step, at in found]

    with ExitStack() as running, open(f"{name}.log", "a") as log:

        def start(host: str) -> None:
            words = [bed, "on", host, *command]
            running.enter_context(started(words, stdout=log, stderr=subprocess.STDOUT))

        time.sleep(delay)
        for host in hosts[:2]:
            start(host)
        until(steps, interval=0.5)
        began = steps()[0][1]
        for number in range(LOSSES):
            loss = began + (number + 0.5) * BETWEEN_LOSSES
            time.sleep(loss - 45 - time.time())
            start(hosts[2 + number])
            time.sleep(loss - time.time())
            wall_time([bed, "crash", hosts[1 + number]])
        time.sleep(began + LOSSES * BETWEEN_LOSSES - time.time())
        seen = steps()
    times = sorted(later[1] - earlier[1] for earlier, later in pairwise(seen))
    assert times[-LOSSES] > 3 and seen[-1][1] > loss + 3, f"{name} has not recovered from each loss"
    return {
        "goodput (%)": 100 * seen[-1][0] * statistics.median(times) / (LOSSES * BETWEEN_LOSSES),
        "a loss to the next step (s)": statistics.mean(times[-LOSSES:]),
        "steps done again": len(seen) - seen[-1][0],
    }


def run(runs: int) -> Rows:
    program("lost_job.py", RANK)
    hosts = [f"node{number}" for number in range(1, 9)]
    with testbed(len(hosts)) as bed, ThreadPoolExecutor(2) as pool:
        ours = pool.submit(train, bed, "nodelaunch", hosts[:4], 0)
        theirs = pool.submit(train, bed, "torchrun", hosts[4:], 30)
        return {"nodelaunch with State": ours.result(), "torchrun with DCP": theirs.result()}
