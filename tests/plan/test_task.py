"""Worlds that are worked out from the environment."""

import pytest

from nodelaunch.errors import LaunchError
from nodelaunch.plan.nodelist import expand_counts, expand_nodes

from machines import plan_for

STEP = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "box[01-04]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x4)",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "2",
    "SLURM_LOCALID": "0",
    "SLURM_SUBMIT_HOST": "login",
}
POD = {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456"}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("red,green,blue", "red green blue"),
        ("box[002,005-006]", "box002 box005 box006"),
        ("n-c4-[1-2],n-c5[9-10]", "n-c4-1 n-c4-2 n-c59 n-c510"),
        ("row[0-1]_n[0-1]", "row0_n0 row0_n1 row1_n0 row1_n1"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("", ""),
    ],
)
def test_node_lists(text, names):
    assert expand_nodes(text) == names.split()


@pytest.mark.parametrize("text", ["n[1-,4]", "n[2-1]", "n[1", "n]", "n[]", "n[1-999999999]"])
def test_bad_node_lists(text):
    with pytest.raises(ValueError, match="expected"):
        expand_nodes(text)


def test_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


def test_one_task_a_node():
    plan = plan_for(STEP, gpus=2)
    assert [rank.rank for rank in plan.ranks] == [4, 5]
    assert (plan.world.size, plan.world.master_addr) == (8, "box01")
    assert plan_for({**STEP, "SLURM_STEP_ID": "1"}).world.master_port != plan.world.master_port


def test_flags_win():
    world = plan_for(STEP, gpus=2, nproc_per_node=3, master_addr="fast", master_port=1234).world
    assert (world.size, world.master_addr, world.master_port) == (12, "fast", 1234)
    assert plan_for(STEP, standalone=1).world.size == 1
    assert plan_for(STEP, nnodes=4).world.node_rank == 2
    assert plan_for(STEP, nnodes=4, node_rank=0).world.node_rank == 0


@pytest.mark.parametrize(
    "change",
    [{"SLURM_PTY_PORT": "1"}, {"SLURM_STEP_ID": "4294967290"}, {"RANK": "2", "LOCAL_RANK": "0"}],
    ids=["pty", "interactive", "inside a rank"],
)
def test_what_is_no_real_step_runs_alone(change):
    assert plan_for({**STEP, **change}).world.nodes == 1


def test_one_task_for_k_gpus():
    step = {**STEP, "SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_PROCID": "5"}
    (rank,) = plan_for({**step, "SLURM_LOCALID": "1"}, gpus=8).ranks
    assert (rank.rank, rank.local_rank, rank.env["WORLD_SIZE"]) == (5, 1, "7")
    assert rank.env["NODELAUNCH_DEVICES"] == "4,5,6,7"


def test_malformed_variable_is_named():
    with pytest.raises(LaunchError, match="SLURM_STEP_NODELIST: expected"):
        plan_for({**STEP, "SLURM_STEP_NODELIST": "n[1-,4]"})


def test_kubernetes_operator_and_indexed_job():
    world = plan_for(POD, gpus=2).world
    assert (world.first_rank, world.size) == (2, 6)
    assert (world.master_addr, world.master_port) == ("job-master-0", 23456)
    assert plan_for({"JOB_COMPLETION_INDEX": "1"}, nnodes=2).world.node_rank == 1
