import pytest

from nodelaunch.errors import LaunchError

from harness import world_info
from machines import plan_for

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


def asking(*ids):
    return world_info({"here": list(ids)})


def column(plan, name):
    return [rank.env.get(name) for rank in plan.ranks]


@pytest.mark.parametrize(
    ("inherited", "asked", "given"),
    [
        (None, [4, 5], "4,5"),
        ("4,5", [4, 5], "4,5"),
        ("4,5", [0, 1], "4,5"),
        ("2,4,5,7", [0, 1, 2, 3], "2,4,5,7"),
        ("1,0", [1], "1"),
        ("GPU-1a2b3c4d,MIG-9f/1/0", [1], "MIG-9f/1/0"),
        ("", [0, 1], ""),
        ("-1", [0], ""),
    ],
)
def test_inherited_list_is_the_outer_bound(inherited, asked, given):
    plan = plan_for({} if inherited is None else {CUDA: inherited}, world_info=asking(*asked))
    assert column(plan, CUDA) == [given] * len(asked)


def test_device_outside_the_inherited_list_is_refused():
    with pytest.raises(LaunchError, match="asks for devices 0,6, but this node may use only 4,5"):
        plan_for({CUDA: "4,5"}, world_info=asking(0, 6))


@pytest.mark.parametrize("asked", [(0, 1), (4, 6)])
def test_amd_variables_index_into_an_untouched_rocr_list(asked):
    env = plan_for({ROCR: "4,6"}, world_info=asking(*asked)).ranks[0].env
    assert (env[CUDA], env[HIP]) == ("0,1", "0,1") and ROCR not in env


def test_which_variable_sets_the_count():
    assert len(plan_for({ROCR: "4,6,7"}, gpus=8, amd=True).ranks) == 3
    assert len(plan_for({ROCR: "4,6,7", HIP: "0,2"}, gpus=8, amd=True).ranks) == 2
    assert len(plan_for({ROCR: "2", HIP: "2", CUDA: "2,3"}, gpus=8).ranks) == 2
    assert len(plan_for(gpus=8).ranks) == 8


@pytest.mark.parametrize("flag", [{"nnodes": 1}, {"standalone": 1}, {"rdzv_id": "x"}])
def test_torchruns_flags_keep_its_default_of_one_rank(flag):
    assert len(plan_for(gpus=8, **flag).ranks) == 1


def test_gpus_per_rank():
    plan = plan_for({CUDA: "7,5,3,1"}, gpus_per_rank=2)
    assert column(plan, "NODELAUNCH_DEVICES") == ["0,1", "2,3"]
    assert [rank.devices for rank in plan.ranks] == [("7", "5"), ("3", "1")]
    virtual = plan_for({CUDA: "7,5,3,1"}, gpus_per_rank=2, virtual_local_rank=1)
    assert column(virtual, CUDA) == ["7,5", "3,1"]
    assert column(virtual, "NODELAUNCH_DEVICES") == ["0,1", "0,1"]
    info = world_info({"a": [0, 1, 2, 3], "b": [0, 1]})
    (rank,) = plan_for(world_info=info, node_rank=1, gpus_per_rank=2).ranks
    assert (rank.rank, rank.env["WORLD_SIZE"], rank.env[CUDA]) == (2, "3", "0,1")


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        (8, {"gpus_per_rank": 3}, "--gpus_per_rank 3 must divide .* has 8"),
        (0, {"gpus_per_rank": 2}, "has 0"),
        (4, {"gpus_per_rank": 2, "nproc_per_node": 3}, "need 6, but this node shows 4"),
        (2, {"virtual_local_rank": 1, "nproc_per_node": 3}, "need 3, but this node shows 2"),
        (0, {"nproc_per_node": "gpu"}, "no GPU is visible"),
    ],
)
def test_devices_that_cannot_be_divided(gpus, flags, message):
    with pytest.raises(LaunchError, match=message):
        plan_for(gpus=gpus, **flags)


def test_more_ranks_than_devices_is_a_warning():
    assert plan_for(gpus=2, nproc_per_node=3).warnings == ("3 ranks but only 2 visible GPUs",)
