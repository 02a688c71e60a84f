"""check names a slow device or link, and gives JSON."""

import json

import pytest

from nodelaunch.cli.check import Matmul, find_slow_devices, find_slow_links

from cluster import Cluster
from harness import LAUNCHER


@pytest.mark.slow
def test_json_names_the_host_behind_a_slow_link(box):
    with Cluster(3) as cluster:
        limit = ["tbf", "rate", "80mbit", "burst", "256k", "latency", "100ms"]
        cluster.output("node2", "tc", "qdisc", "add", "dev", "eth0", "root", *limit)
        words = ["check", "--host=node[1-3]", "--nproc_per_node=1", "--json"]
        job = box.spawn([*cluster.on("login"), *LAUNCHER, *words])
        assert job.wait() == 0
    found = json.loads(job.out)
    assert found["ok"] and all(host["matmuls"][0]["flops"] > 0 for host in found["hosts"])
    assert [slow["hosts"] for slow in found["slow"] if slow["kind"] == "link"] == [["node2"]]


def test_json_of_a_check_that_fails(box):
    job = box.run("check", "--json", "--nproc_per_node=2", env={"GLOO_SOCKET_IFNAME": "missing0"})
    found = json.loads(job.out)
    assert job.status == 1 and not found["ok"] and "missing0" in found["error"]


def test_device_is_held_against_its_own_kind():
    speeds = [("H100", 700), ("H100", 690), ("H100", 400), ("A100", 280), ("A100", 270)]
    timings = [Matmul("h", n, f"cuda:{n}", *speed) for n, speed in enumerate(speeds)]
    (slow,) = find_slow_devices(timings)
    assert slow.summary == "cuda:2 of h (rank 2) multiplies matrices at 58% of the usual speed"


def test_one_slow_link_blames_neither_end():
    (slow,) = find_slow_links({("a", "b"): 20, ("b", "c"): 2, ("c", "a"): 19})
    assert slow.hosts == ("b", "c")
