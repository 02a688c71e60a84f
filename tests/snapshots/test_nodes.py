"""Snapshots across nodes, and after one is lost."""

import re

import psutil
import pytest

from harness import LAUNCHER

TRAINS = """
    import torch, torch.distributed as dist; from nodelaunch import snapshot
    dist.init_process_group("gloo")
    is_replicated, host = sys.argv[1] == "replicated", os.uname().nodename
    own = 0 if is_replicated else RANK
    step, state = snapshot.load() or (0, torch.full((99_999,), own))
    assert state.eq(step + own).all()
    print(f"from {step} in a world of {dist.get_world_size()}")
    is_done = step > 0
    for step in range(step + 1, step + 6):
        dist.barrier()
        snapshot.save(step, state.add_(1), replicated=is_replicated)
    dist.barrier()
    is_done or (mark(host), idle())
    dist.destroy_process_group()
"""


def run(box, cluster, hosts, *words):
    flags = [*box.flags, f"--host=node[1-{hosts}]", "--nproc=2", "--max_restarts=1"]
    job = box.spawn([*cluster.on("login"), *LAUNCHER, "run", *flags, *words])
    box.read("node2")
    return job, psutil.Process(box.pid("node1"))


@pytest.mark.parametrize(("hosts", "nodes", "size"), [(3, "2", 4), (2, "1:2", 2)])
def test_replicated_state_outlives_its_node(box, cluster, hosts, nodes, size):
    job, rank = run(box, cluster, hosts, f"--nnodes={nodes}", box.script(TRAINS), "replicated")
    rank.parent().kill()
    assert job.wait() == 0 and job.out.count(f"from 5 in a world of {size}") == size
    assert f"step 5, from {'rank 2' if hosts == 3 else 'memory'}; 0 steps lost" in job.err


@pytest.mark.parametrize("nodes", ["2", "1:2"])
def test_shards_of_a_lost_node_come_from_disk_if_they_fit(box, cluster, nodes):
    flags = [f"--nnodes={nodes}", "--snapshot_dir=d", box.script(TRAINS), "sharded"]
    job, rank = run(box, cluster, 2 + (nodes == "2"), *flags)
    rank.parent().terminate()  # as a node that is preempted
    if nodes == "2":
        assert job.wait() == 0 and job.out.count("from 5 in a world of 4") == 4
    else:
        assert job.wait() == 1 and "sharded over 4 ranks, and the job has 2" in job.report


def test_lost_shards_with_no_disk_copy_are_said_to_be_lost(box, cluster):
    job, rank = run(box, cluster, 3, "--nnodes=2", box.script(TRAINS), "sharded")
    rank.parent().kill()
    job.await_text("from 0 in a world of 4", 8)
    assert "no snapshot is complete on every rank; 5 steps lost" in job.err


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_submitted_job_resumes_what_a_cancelled_one_has_written(box, slurm_cluster):
    def cli(*words):
        job = box.spawn([*slurm_cluster.on("login"), *LAUNCHER, *words])
        return job.wait(), job.out

    words = ["submit", "--nodes=2", "--nproc=1", "--snapshot_dir=d"]
    cli(*words, box.script(TRAINS), "sharded")
    box.read("node1"), box.read("node2")
    cli("stop", "train.py"), cli("wait", "train.py")
    status, said = cli(*words, "--wait", "train.py", "sharded")
    assert status == 0 and len(re.findall("from 5 in a world of 2", said)) == 2
