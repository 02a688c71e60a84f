"""The demo's training, for real."""

import re
import shlex

import psutil
import pytest

from cluster import await_nothing_left, processes_in
from harness import LAUNCHER, TRAIN, need_torch, world_info


def losses(job):
    return {int(s): float(loss) for s, loss in re.findall(r"step (\d+) loss (\S+)", job.out)}


@pytest.mark.slow
def test_four_ranks_reach_the_loss_of_one_process_across_a_resume(box):
    need_torch()
    cpu = {"CUDA_VISIBLE_DEVICES": ""}
    alone = box.run("--nproc_per_node=1", TRAIN, "--steps=40", "--every=1", env=cpu)
    four = ["--nproc_per_node=4", "--preload=torch,torch._dynamo", TRAIN, "--checkpoint=lm.pt"]
    assert box.run(*four, "--steps=20", env=cpu).status == 0
    resumed = box.run(*four, "--steps=40", env=cpu)
    assert "world of 4, gloo, from step 20" in resumed.out
    assert losses(resumed)[40] == pytest.approx(losses(alone)[40], abs=1e-3)
    assert losses(alone)[40] < 0.65 * losses(alone)[1]


def start_with_pdsh(box, cluster, *words):
    world = world_info({"node1": [0, 1], "node2": [0]})
    agent = [*LAUNCHER, f"--world_info={world}", "--node_rank=%n", "--master_addr=node1", *words]
    remote = f"cd {shlex.quote(str(box.path))} && {shlex.join(agent)}"
    return box.spawn([*cluster.on("login"), "pdsh", "-S", "-R", "ssh", "-w", "node1,node2", remote])


def test_training_runs_on_two_hosts_under_pdsh(box, cluster):
    job = start_with_pdsh(box, cluster, TRAIN, "--steps=20")
    assert job.wait() == 0
    assert "node1: world of 3" in job.out and losses(job)[20] < 3.5


@pytest.mark.parametrize("victim", ["pdsh", "ssh"])
@pytest.mark.slow
def test_killing_pdsh_leaves_nothing_on_either_host(box, cluster, victim):
    job = start_with_pdsh(box, cluster, TRAIN, "--steps=1000000", "--every=1000000")
    job.await_text("world of 3")
    assert len([p for p in processes_in(box) if TRAIN in p.cmdline()]) >= 3 + 4
    pdsh = psutil.Process(job.pid)
    for process in [pdsh] if victim == "pdsh" else pdsh.children():
        process.kill()
    await_nothing_left(box)
