"""Worlds that are worked out from the environment."""

import pytest

from nodelaunch.errors import LaunchError
from nodelaunch.spec.hostfile import expand_counts, expand_nodes
from nodelaunch.spec.machine import Allocation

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


def hosts(variable, *slots):
    return {"allocation": Allocation(variable, slots)}


def ompi(rank, size, local_rank=0, local_size=1):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


SECOND = {**STEP, "SLURM_STEP_NODELIST": "box[1-2]", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
SECOND |= {"SLURM_NODEID": "1", "SLURM_PROCID": "1"}
PYXIS = {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "box1"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
PALS = {"PALS_RANKID": "1", "PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "1", "PALS_NODEID": "1"}
JSRUN = {"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2", "JSM_NAMESPACE_LOCAL_RANK": "0"}
SAGEMAKER = {"SM_HOSTS": '["box1","algo-2"]', "SM_CURRENT_HOST": "algo-2"}
PBS = hosts("PBS_NODEFILE", "box1", "box1", "here", "here")
LSF = hosts("LSB_DJOB_RANKFILE", "launch", "box1", "box1", "here", "here")


@pytest.mark.parametrize(
    ("env", "facts"),
    [
        pytest.param(SECOND | PYXIS, None, id="pyxis"),
        pytest.param(SECOND | {"PMI_RANK": "1", "PMI_SIZE": "2"}, None, id="srun with PMI"),
        pytest.param(PMI | {"MASTER_ADDR": "box1"}, None, id="MPICH"),
        pytest.param(PMI, PBS, id="MPICH in PBS"),
        pytest.param(PMI | {"SLURM_JOB_NODELIST": "box[1-2]"}, None, id="MPICH in Slurm"),
        pytest.param({"PMI_RANK": "1", "PMI_SIZE": "2"}, PBS, id="bare PMI in PBS"),
        pytest.param(PALS, PBS, id="PALS"),
        pytest.param(PALS | {"PMI_RANK": "1", "PMI_SIZE": "2"}, PBS, id="PALS with PMI"),
        pytest.param(JSRUN, LSF, id="jsrun"),
        pytest.param(JSRUN | ompi(1, 2), LSF, id="jsrun with Spectrum MPI"),
        pytest.param(ompi(1, 2), PBS, id="Open MPI 5 in PBS"),
        pytest.param(SAGEMAKER, None, id="SageMaker"),
        pytest.param(SAGEMAKER | ompi(1, 2), None, id="Open MPI in SageMaker"),
    ],
)
@pytest.mark.parametrize("flags", [{}, {"nnodes": 2, "nproc_per_node": 2}], ids=["", "nnodes"])
def test_second_of_two_nodes_under_each_starter(env, facts, flags):
    plan = plan_for(env, gpus=2, facts=facts, **flags)
    assert [rank.rank for rank in plan.ranks] == [2, 3]
    assert (plan.world.size, plan.world.master_addr) == (4, "box1")


@pytest.mark.parametrize(("rank", "local_rank"), [(3, 1), (2, 0), (1, 0)])
def test_mpi_task_for_each_rank_by_block_or_round_robin(rank, local_rank):
    env = {"PMI_RANK": str(rank), "PMI_SIZE": "4", "MASTER_ADDR": "box1"}
    env |= {"MPI_LOCALRANKID": str(local_rank), "MPI_LOCALNRANKS": "2"}
    world = plan_for(env, gpus=2).world
    assert (world.first_rank, world.size, world.node_rank, world.nodes) == (rank, 4, 1, 2)


@pytest.mark.parametrize(
    ("env", "facts", "flags", "phrase"),
    [
        ({}, PBS, {}, "PBS_NODEFILE names 2 hosts.*nodelaunch run"),
        ({}, LSF, {"rdzv_id": "x"}, "LSB_DJOB_RANKFILE names 3 hosts"),
        (SECOND | PYXIS | {"WORLD_SIZE": "8"}, None, {}, "1 of 2 by Slurm step.*1 of 8 by RANK"),
        (SECOND | {"PMI_RANK": "0", "PMI_SIZE": "4"}, None, {}, "Slurm step.*0 of 4 by mpiexec"),
        (PMI | ompi(0, 2), None, {}, "0 of 2 by mpirun.*1 of 2 by mpiexec"),
        (STEP | SAGEMAKER, None, {}, "Slurm step.*by SageMaker"),
        ({"PMI_ID": "1", "MPI_LOCALNRANKS": "1"}, None, {}, "how many tasks there are"),
        (PMI, None, {}, "does not say where rank 0 runs"),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, None, {}, "how many share this node"),
        (SAGEMAKER | {"SM_HOSTS": "algo-1"}, None, {}, "SM_HOSTS: expected a JSON list"),
        (SAGEMAKER | {"SM_CURRENT_HOST": "x"}, None, {}, "not one of SM_HOSTS"),
        (SECOND, None, {"rdzv_backend": "c10d"}, "add --nnodes 2"),
        (SECOND, None, {"nnodes": 3}, "one task on each of 3 nodes"),
    ],
)
def test_job_is_never_split_silently(env, facts, flags, phrase):
    with pytest.raises(LaunchError, match=phrase):
        plan_for(env, facts=facts, **flags)
    assert plan_for(env, facts=facts, standalone=1).world.size == 1


@pytest.mark.parametrize("sign", ["TORCHELASTIC_RUN_ID", "NODELAUNCH_RANK_STATE", "CROSS_RANK"])
def test_launch_from_inside_a_rank_is_a_job_of_its_own(sign):
    plan = plan_for(SECOND | PYXIS | SAGEMAKER | {sign: "0"}, facts=PBS)
    assert plan.world.size == 1 and not plan.warnings


def test_rank_variables_that_nothing_explains_are_a_warning():
    assert "RANK is set" in plan_for(PYXIS).warnings[0]
    assert "RANK is set" in plan_for(SECOND | {"RANK": "1", "LOCAL_RANK": "0"}).warnings[0]


def test_steps_with_pmi_keep_their_own_ports():
    env = SECOND | {"PMI_RANK": "1", "PMI_SIZE": "2", "SLURM_JOB_NODELIST": "box[1-2]"}
    assert plan_for(env).world.master_port == plan_for(SECOND).world.master_port


FOUR_TASKS = {**SECOND, "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_GPUS_ON_NODE": "4"}
FOUR_TASKS |= {"SLURM_PROCID": "7", "SLURM_LOCALID": "3"}


@pytest.mark.parametrize(
    ("told", "visible", "local_rank"),
    [
        ({"SLURM_TRES_BIND": "gres/gpu:closest"}, "3", "0"),
        ({"SLURM_GPU_BIND": "closest"}, "0,1,2,3", "3"),
        ({"SLURM_GPU_BIND": "single:1"}, "3", "0"),
        ({"SLURM_GPUS_PER_TASK": "1"}, "3", "0"),
        ({"SLURM_GPUS_PER_TASK": "1"}, "0,1,2,3", "3"),  # before 21.08, that bound nothing
    ],
)
def test_local_rank_indexes_the_gpus_that_slurm_shows_the_task(told, visible, local_rank):
    (rank,) = plan_for(FOUR_TASKS | told | {"CUDA_VISIBLE_DEVICES": visible}).ranks
    assert (rank.rank, rank.env["LOCAL_RANK"]) == (7, local_rank)


def test_gpus_that_several_tasks_are_closest_to_are_refused():
    with pytest.raises(LaunchError, match="use --gpu-bind=none"):
        plan_for(FOUR_TASKS | {"SLURM_GPU_BIND": "closest", "CUDA_VISIBLE_DEVICES": "2,3"})
