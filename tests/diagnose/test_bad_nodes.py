"""A bad node is dropped for a spare, and a bad program drops nobody."""

import os
import re

import pytest

from nodelaunch.control.badnodes import BadNodes
from nodelaunch.control.causes import Cause
from nodelaunch.control.phases import NodeHistory

from cluster import Cluster
from harness import LAUNCHER, until
from machines import put, write_sysroot

TWO_OF_THREE = ["--host=node[1-3]", "--nproc_per_node=1", "--nnodes=2", "--restart_backoff=0"]
FAILS_IF = """
    import socket
    host = socket.gethostname()
    print("ran", RANK, host) if RANK else None
    if {}: raise ValueError("bad")
"""


def hosts_of_rank_1(job):
    return re.findall(r"ran 1 (\w+)", job.out)


def test_node_that_keeps_failing_is_swapped_and_listed(box, run):
    job = run(*TWO_OF_THREE, "--max_restarts=5", box.script(FAILS_IF.format("host == 'node2'")))
    assert job.wait() == 0 and hosts_of_rank_1(job) == ["node2", "node2", "node3"]
    assert "node2 (dropped): 2 failures in a row began there" in job.err.rpartition("bad nodes")[2]


def test_job_with_no_spare_shrinks_where_it_may(box, run):
    script = box.script(FAILS_IF.format("host == 'node2'"))
    job = run(*TWO_OF_THREE, "--nnodes=2:3", "--max_restarts=5", script)
    assert job.wait() == 0 and hosts_of_rank_1(job) == ["node2"] * 3 + ["node3"]


def test_bug_that_follows_its_rank_drops_nobody(box, run):
    job = run(*TWO_OF_THREE, "--max_restarts=6", box.script(FAILS_IF.format("RANK == 1")))
    assert job.wait() == 1 and hosts_of_rank_1(job) == ["node2"] * 2 + ["node3"] * 5
    assert "node2 is taken back" in job.err and "bad nodes" not in job.err
    assert "no restart: --max_restarts allows 6 restarts" in job.err


def test_rank_0s_own_errors_do_not_shrink_the_job(box, run):
    script = box.script(FAILS_IF.format("RANK == 0 and ATTEMPT < 4"))
    job = run(*TWO_OF_THREE, "--nnodes=2:3", "--max_restarts=5", script)
    assert job.wait() == 0 and "dropped" not in job.err


@pytest.mark.parametrize(("kind", "status"), [("straggler", 124), ("hang", 124), ("rank", 139)])
def test_failure_with_no_words_of_its_own_clears_a_node_only_if_it_is_the_same_ranks(kind, status):
    bad, cause = BadNodes(NodeHistory()), Cause(kind, status, "", 0, rank=1, error="a stack")
    bad.drop_for(cause, "a", "boxa", "")
    other = BadNodes(bad.history)
    other.note_failure("b", cause._replace(rank=2))
    assert other.dropped and not other.moves_with_its_rank(cause._replace(rank=2))
    bad.note_failure("b", cause)
    assert bad.moves_with_its_rank(cause) and not bad.dropped


def test_a_day_without_a_failure_ends_a_streak():
    bad = BadNodes(NodeHistory())
    assert [bad.extend_streak("a", lasted) for lasted in (60, 90_000, 60)] == [1, 1, 2]


@pytest.fixture
def gpu_nodes(box):
    """Each host has one GPU, whose ECC errors are in a file of its name."""
    write_sysroot(box.path / "root", gpu_nodes=(0,))
    smi = """
        #!/bin/bash
        [[ $1 = --query-gpu* ]] || exit 0
        cd "$NODELAUNCH_SYSROOT"
        echo "00000000:01:00.0, $(cat "$(hostname)" 2>/dev/null || echo 0)"
    """
    box.write("bin/nvidia-smi", smi, 0o755)
    del box.env["CUDA_VISIBLE_DEVICES"]
    return [
        f"--env=NODELAUNCH_SYSROOT={box.path}/root",
        f"--env=PATH={box.path}/bin:{os.environ['PATH']}",
    ]


BREAKS_NODE2 = """
    import socket
    print("ran", RANK, host := socket.gethostname())
    if host == "node2":
        {}
        sys.exit(1)
"""
WITH_ECC = BREAKS_NODE2.format("open('root/node2', 'w').write('3')")


def test_hardware_fault_is_the_cause_and_costs_no_restart(box, run, gpu_nodes):
    job = run(*TWO_OF_THREE, *gpu_nodes, "--max_restarts=1", box.script(WITH_ECC))
    assert job.wait() == 0 and hosts_of_rank_1(job) == ["node2", "node3"]
    assert "> A fault of node2: GPU 0000:01:00 has 3 uncorrectable ECC errors" in job.err
    assert "restart 1" not in job.err


@pytest.mark.parametrize("hosts", ["node[1-3]", "node[1-2]"])
def test_node_that_is_sick_at_the_start_runs_only_if_it_must(box, run, gpu_nodes, hosts):
    put(box.path, "root/node2", 3)
    script = box.script(FAILS_IF.format(False))
    job = run(*TWO_OF_THREE, f"--host={hosts}", *gpu_nodes, "--max_restarts=1", script)
    has_spare = hosts == "node[1-3]"
    assert job.wait() == 0 and hosts_of_rank_1(job) == ["node3" if has_spare else "node2"]
    assert ("node2 is dropped" if has_spare else "node2 stays in") in job.err


def test_look_that_hangs_holds_up_nobody(box, run, gpu_nodes):
    script = box.script(BREAKS_NODE2.format("os.mkfifo('root/node2')"))
    job = run(*TWO_OF_THREE, *gpu_nodes, "--max_restarts=1", script)
    assert job.wait() == 0 and hosts_of_rank_1(job) == ["node2", "node3"]


def test_look_that_hangs_is_a_sick_node(box, run, gpu_nodes):
    os.mkfifo(box.path / "root/node2")
    flags = ["--max_restarts=1", "--health_check_timeout=5", "--rdzv_conf=last_call_timeout=100"]
    job = run(*TWO_OF_THREE, *gpu_nodes, *flags, box.script(FAILS_IF.format(False)))
    assert (
        job.wait() == 0 and "node2 (dropped): a look at its GPUs and disks has not ended" in job.err
    )


@pytest.mark.slow
def test_submitted_job_swaps_a_node_and_its_requeue_excludes_it(box):
    source = FAILS_IF.format("host == 'node2'")
    source += "    if 'SLURM_RESTART_COUNT' not in os.environ:\n"
    source += "        on(signal.SIGUSR1, sys.exit); mark(f'up{ATTEMPT}-{RANK}'); idle()"
    flags = [
        "--nodes=2",
        "--spare_nodes=1",
        "--nproc_per_node=1",
        "--max_restarts=5",
        "--requeue=1",
    ]
    with Cluster(4, slurm=True) as cluster:
        login = [*cluster.on("login"), *LAUNCHER]
        assert box.spawn([*login, "submit", *flags, box.script(source)]).wait() == 0
        box.read("up2-0"), box.read("up2-1")
        until(lambda: list(box.path.glob("nodelaunch-jobs/*/excluded/node2")))
        cluster.output("login", "scancel", "--batch", "--signal=USR1", "1")
        assert box.spawn([*login, "wait", "1"]).wait() == 0
        shown = cluster.output("login", "scontrol", "show", "job", "1")
    assert "ExcNodeList=node2" in shown and " NodeList=node[1,3-4]" in shown


@pytest.mark.slow
def test_submitted_job_with_no_spare_is_requeued_away_from_sick_hardware(box, gpu_nodes):
    flags = ["--nodes=2", "--nproc_per_node=1", "--requeue=1", "--wait", *gpu_nodes]
    with Cluster(3, slurm=True) as cluster:
        job = box.spawn([*cluster.on("login"), *LAUNCHER, "submit", *flags, box.script(WITH_ECC)])
        assert job.wait() == 0
    (log,) = box.path.glob("nodelaunch-jobs/*/output.log")
    assert re.findall(r"(?m)^ran 1 (\w+)", log.read_text()) == ["node2", "node3"]
