"""With only --max_restarts, standbys take over after a kill, and the weights come out the same."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from harness import ROOT, until
from standbys import await_standbys, events

HERE = Path(__file__).parent
SCRIPTS = {
    "trainer": [ROOT / "scripts/examples/train_hf.py", "--steps=500"],
    "lightning": [HERE / "resuming/with_lightning.py"],
    "deepspeed": [HERE / "resuming/with_deepspeed.py"],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SCRIPTS)
def test_killed_rank_recovers_warm_to_the_same_weights(box, name):
    box.env |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(HERE / "workloads")}
    box.env["PATH"] = f"{Path(sys.executable).parent}:{box.env['PATH']}"
    calm = box.start("--nproc=2", *SCRIPTS[name], env={"STEP_SECONDS": "0"})
    assert calm.process.wait(400) == 0
    shutil.rmtree(box.path / "checkpoints", ignore_errors=True)

    flags = ["--nproc=2", "--max_restarts=1", "--log_dir=logs"]
    job = box.start(*flags, *SCRIPTS[name], env={"STEP_SECONDS": "0.1"})
    until(lambda: list(box.path.glob("checkpoints/*")), "a checkpoint")
    await_standbys(job)
    steps = job.out.count(" step ")
    until(lambda: job.out.count(" step ") > steps, "a step, so that no save is under way")
    os.kill(int(re.search(r"rank 1 pid (\d+)", job.out)[1]), signal.SIGKILL)
    assert job.process.wait(400) == 0
    assert re.search("weights .*", job.out)[0] == re.search("weights .*", calm.out)[0]
    assert job.out.count(" step 1\n") <= 2  # once on each rank
    assert events(box, "recovery")[0]["warm_ranks"] == 2
    assert "standbys stop" not in job.err and "leave out" not in job.err and "cold" not in job.err


FABRIC = """
    import os, lightning, torch
    fabric = lightning.Fabric()
    fabric.barrier()
    if fabric.global_rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise KeyError("shard-0042")
    print("sum", int(fabric.all_reduce(torch.tensor(fabric.global_rank + 1.0), reduce_op="sum")))
"""


def test_fabric_run_recovers_under_exec(box):
    fabric = Path(sys.executable).parent / "fabric"
    command = [fabric, "run", "--accelerator=cpu", "--devices=2", box.write("train.py", FABRIC)]
    job = box.run("exec", "--max_restarts=1", "--", *command)
    assert job.status == 0 and job.out == "sum 3\n" * 2
    assert "KeyError: 'shard-0042'" in job.report and not box.leftovers()
