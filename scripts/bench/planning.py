"""The time to plan one node's share of a large world."""

from __future__ import annotations

import base64
import json
import statistics
import time

from measure import Rows

from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import AttemptInfo, make_plan
from nodelaunch.spec.world import decode_world_info, find_world


def plan_time(spec: Spec, environ: dict[str, str]) -> float:
    machine = Machine("here", "python", {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", **environ})
    decode_world_info.cache_clear()
    began = time.perf_counter()
    make_plan(spec, machine, find_world(spec, machine), AttemptInfo("id", "/job"))
    return 1000 * (time.perf_counter() - began)


def run(runs: int) -> Rows:
    rows: Rows = {}
    for nodes in (1024, 4096, 16_384, 65_536):
        info = json.dumps({f"node{n:05}": list(range(8)) for n in range(nodes)})
        bare = Spec(words=["train.py"])
        listed = bare.replace(world_info=base64.urlsafe_b64encode(info.encode()).decode())
        step = dict.fromkeys(("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID", "SLURM_PROCID"), "1")
        step |= {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": f"1(x{nodes})"}
        step["SLURM_STEP_NODELIST"] = f"node[00001-{nodes:05}]"
        rows[f"{nodes:,} nodes of 8 GPUs (ms)"] = {
            "--world_info": statistics.median(plan_time(listed, {}) for _ in range(runs)),
            "Slurm step": statistics.median(plan_time(bare, step) for _ in range(runs)),
        }
    return rows
