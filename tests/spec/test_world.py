import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodelaunch.errors import LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import AttemptInfo, make_plan
from nodelaunch.spec.values import MAX_NODES
from nodelaunch.spec.world import decode_world_info, find_world

from harness import world_info


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_ranks_of_all_nodes_count_up_without_gaps(sizes):
    info = world_info({f"n{9 - n}": list(range(size)) for n, size in enumerate(sizes)})
    machine, ranks = Machine("here", "python", {}), []
    for node, size in enumerate(sizes):
        spec = Spec(words=["train.py"]).replace(world_info=info, node_rank=node)
        plan = make_plan(spec, machine, find_world(spec, machine), AttemptInfo("id", "/job"))
        assert [rank.env["LOCAL_RANK"] for rank in plan.ranks] == list(map(str, range(size)))
        assert {rank.env["WORLD_SIZE"] for rank in plan.ranks} == {str(sum(sizes))}
        ranks += [int(rank.env["RANK"]) for rank in plan.ranks]
    assert ranks == list(range(sum(sizes)))


def test_limit_on_nodes():
    world = {f"n{n}": [0] for n in range(MAX_NODES)}
    assert len(decode_world_info(world_info(world))) == MAX_NODES
    with pytest.raises(LaunchError, match="the limit is 65,536"):
        decode_world_info(world_info({**world, "one-more": [0]}))


@pytest.mark.parametrize("host", ["a", "ab", "abc", "~~~???"])
def test_padding_is_optional(host):
    assert decode_world_info(world_info({host: [0]}).rstrip("=")) == {host: [0]}
