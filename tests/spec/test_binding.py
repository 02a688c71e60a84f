"""Bindings, planned from /sys trees."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodelaunch.errors import LaunchError
from nodelaunch.system.machine import read_gpus, read_topology
from nodelaunch.wording import format_ranges

from harness import ROOT, need
from machines import plan_for, put, write_sysroot

CAPTURED = ROOT.parent / "shared/topologies"


def bound(root, env=None, **flags):
    if "numa_binding" not in flags:
        flags["bind_cores_to_rank"] = 1
    return plan_for(env, read_gpus(str(root)), read_topology(str(root)), **flags)


def cores(plan):
    return [format_ranges(rank.binding.cpus) for rank in plan.ranks]


def assert_sound(topology, plan):
    """Disjoint whole cores, inside the allowed set, none empty, and on one node if it can be."""
    by_id = {cpu.id: cpu for cpu in topology.cpus}
    taken = [id for rank in plan.ranks for id in rank.binding.cpus]
    assert len(taken) == len(set(taken)) and set(taken) <= set(by_id)
    for rank in plan.ranks:
        own = {by_id[id].core for id in rank.binding.cpus}
        assert own and rank.env["OMP_NUM_THREADS"] == str(len(own))
        assert set(rank.binding.cpus) == {cpu.id for cpu in topology.cpus if cpu.core in own}
        if 2 * len(plan.ranks) > len({cpu.node for cpu in topology.cpus}):
            assert len({by_id[id].node for id in rank.binding.cpus}) == 1


@settings(max_examples=60)
@given(st.data(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 2), st.integers(1, 8))
def test_generated_machines(data, nodes, size, threads, ranks):
    allowed = data.draw(st.none() | st.sets(st.integers(0, nodes * size * threads - 1), min_size=1))
    gpu_nodes = data.draw(st.lists(st.integers(0, nodes - 1), max_size=8))
    with tempfile.TemporaryDirectory() as root:
        node_cpus = write_sysroot(Path(root), nodes, size, threads, gpu_nodes, allowed)
        topology = read_topology(root)
        assert {cpu.id for cpu in topology.cpus} == (allowed or set().union(*node_cpus))
        if ranks > len({cpu.core for cpu in topology.cpus}):
            with pytest.raises(LaunchError, match=f"cannot give {ranks} ranks a core each"):
                bound(root, nproc_per_node=ranks)
            return
        plan = bound(root, nproc_per_node=ranks)
    assert_sound(topology, plan)
    homes = gpu_nodes[:ranks]
    if not allowed and len(homes) == ranks and all(homes.count(n) <= size for n in homes):
        assert [rank.binding.nodes for rank in plan.ranks] == [(node,) for node in homes]


@pytest.mark.shared_data
def test_captured_machines(tmp_path):
    need(CAPTURED.is_dir(), "the captured machines")
    for archive in CAPTURED.glob("*.tar.bz2"):
        subprocess.run(["tar", "xjf", archive, "-C", tmp_path], check=True)
    for root in tmp_path.iterdir():
        topology = read_topology(str(root))
        for ranks in range(1, len({cpu.core for cpu in topology.cpus}) + 1):
            assert_sound(topology, bound(root, nproc_per_node=ranks))

    cpuset = bound(tmp_path / "16amd64-8n2c-cpusets", nproc_per_node=10)
    assert cores(cpuset) == ["0", "1", "2", "3", "5", "6", "12", "13", "14", "15"]
    assert {rank.binding.memory for rank in cpuset.ranks} == {(), *(("-m", n) for n in "123")}
    for mode in (None, "node", "socket", "exclusive", "core-complex"):
        power = bound(tmp_path / "nvidiagpunumanodes", **({"numa_binding": mode} if mode else {}))
        assert [rank.binding.memory for rank in power.ranks] == [("-m", "0")] * 3 + [
            ("-m", "8")
        ] * 3


def test_ranks_sit_beside_their_gpus(tmp_path):
    write_sysroot(tmp_path, gpu_nodes=[1, 0])
    assert cores(bound(tmp_path)) == ["4-7,12-15", "0-3,8-11"]
    assert cores(bound(tmp_path, {"CUDA_VISIBLE_DEVICES": "GPU-1a,0"})) == ["0-3,8-11", "4-7,12-15"]
    assert cores(bound(tmp_path, no_smt=1)) == ["4-7", "0-3"]


def test_gpu_with_no_allowed_core_beside_it_is_a_warning(tmp_path):
    write_sysroot(tmp_path, threads=1, gpu_nodes=[1, 0], allowed=range(4))
    plan = bound(tmp_path)
    assert sorted(cores(plan)) == ["0-1", "2-3"]
    assert plan.warnings == ("no allowed core is left beside the GPU of local rank 0",)


def test_allowed_set_is_divided_and_not_the_first_cpus(tmp_path):
    write_sysroot(tmp_path, 1, 24, 1, allowed=[1, *range(6, 10), *range(20, 24)])
    assert cores(bound(tmp_path, nproc_per_node=2)) == ["1,6-8", "9,20-22"]
    with pytest.raises(LaunchError, match="names CPU 0, but this process may use only 1,6-9,20-23"):
        bound(tmp_path, bind_core_list="0-1")


@pytest.mark.parametrize(
    ("mode", "expected", "threads"),
    [
        ("node", ["4-7", "4-7", "8-11"], ["2", "2", "4"]),
        ("socket", ["0-7", "0-7", "8-15"], ["4", "4", "8"]),
        ("exclusive", ["4-5", "6-7", "8-11"], ["2", "2", "4"]),
        ("core-complex", ["4-5", "6-7", "8-9"], ["2", "2", "2"]),
    ],
)
def test_torchruns_modes(tmp_path, mode, expected, threads):
    write_sysroot(tmp_path, nodes=4, threads=1, gpu_nodes=[1, 1, 2])
    plan = bound(tmp_path, numa_binding=mode)
    assert cores(plan) == expected
    assert [rank.env["OMP_NUM_THREADS"] for rank in plan.ranks] == threads


def test_torchruns_modes_need_a_gpu(tmp_path):
    write_sysroot(tmp_path)
    with pytest.raises(LaunchError, match="has no GPU; use --bind_cores_to_rank"):
        bound(tmp_path, numa_binding="node")


def memory(root, **flags):
    return [rank.binding.memory for rank in bound(root, nproc_per_node=2, **flags).ranks]


def test_high_bandwidth_memory_is_preferred_but_never_a_gpus_own(tmp_path):
    write_sysroot(tmp_path, gpu_nodes=[0, 1])
    assert memory(tmp_path) == [("-m", "0"), ("-m", "1")]
    assert memory(tmp_path, no_memory_binding=1) == [(), ()]
    for node, distances in ((2, "23 13 10 23"), (3, "13 23 23 10")):
        put(tmp_path, f"sys/devices/system/node/node{node}/distance", distances)
    assert memory(tmp_path) == [("-p", "3"), ("-p", "2")]
    for gpu, node in ((1, 2), (2, 3)):
        put(tmp_path, f"proc/driver/nvidia/gpus/0000:0{gpu}:00.0/numa_status", f"Node: {node}")
    assert memory(tmp_path) == [("-m", "0"), ("-m", "1")]


def test_fake_numa_nodes_are_bound_together(tmp_path):
    write_sysroot(tmp_path, nodes=1, threads=1)
    put(tmp_path, "sys/devices/system/node/node1/cpulist", "0-3")
    assert memory(tmp_path) == [("-m", "0,1")] * 2


def test_amd_gpus_are_counted_and_located(tmp_path):
    write_sysroot(tmp_path, threads=1)
    nodes = "sys/class/kfd/kfd/topology/nodes"
    put(tmp_path, f"{nodes}/0/properties", "cpu_cores_count 8\nsimd_count 0")
    for node, bus, cpus in ((2, 0xC1, "4-7"), (10, 0x05, "0-3")):
        put(tmp_path, f"{nodes}/{node}/properties", f"simd_count 416\nlocation_id {bus << 8}")
        put(tmp_path, f"sys/bus/pci/devices/0000:{bus:02x}:00.0/local_cpulist", cpus)
    assert cores(bound(tmp_path)) == ["4-7", "0-3"]
    assert cores(bound(tmp_path, {"ROCR_VISIBLE_DEVICES": "1"})) == ["0-3"]
