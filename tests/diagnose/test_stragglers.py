"""The rank that the others keep waiting for is named once, and its node may be dropped."""

import os
import re
import subprocess
import sys

import pytest

from nodelaunch.control.events import SlownessReply
from nodelaunch.control.evidence import Call, Group, Progress
from nodelaunch.control.stragglers import StragglerPolicy
from nodelaunch.diagnose.queries import find_clues
from nodelaunch.worker.sampler import WorkShare

from harness import need_torch
from standbys import events

SLOW_HOST = """
    import socket, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    is_slow = RANK == 1 and socket.gethostname() != "node3"
    done = torch.zeros(1)
    while not done:
        time.sleep(0.6 if is_slow else 0.1)
        done += socket.gethostname() == "node3" or os.path.exists(MARKS + "/done")
        dist.all_reduce(done)
    dist.destroy_process_group()
"""


def test_slow_rank_is_named_and_recorded(box):
    need_torch((2, 10))
    job = box.launch(2, SLOW_HOST, "--log_dir=logs", "--on_straggler=warn")
    job.await_text("straggler")
    box.mark("done")
    assert job.wait() == 0 and [event["rank"] for event in events(box, "straggler")] == [1]
    assert re.search(r"rank 1 on \S+ is a straggler: since about \S+ it takes .* times as", job.err)


@pytest.mark.slow
def test_its_node_is_swapped_for_a_spare(box, run):
    need_torch((2, 10))
    flags = ["--host=node[1-3]", "--nnodes=2", "--nproc_per_node=1", "--max_restarts=1"]
    job = run(*flags, "--on_straggler=drop", box.script(SLOW_HOST))
    assert job.wait() == 0 and "restart 1" not in job.err
    assert "node2 (dropped): rank 1 on node2 is a straggler" in job.err


@pytest.mark.slow
def test_rank_that_waits_for_a_message_or_holds_up_nobody_is_not_named(box):
    need_torch((2, 10))
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        trio, alone = dist.new_group([0, 1, 2]), dist.new_group([3])
        done = torch.zeros(1)
        while not done:
            if RANK == 0: time.sleep(0.3); dist.send(done, 1)
            if RANK == 1: dist.recv(done, 0)
            if RANK == 3: time.sleep(0.3)
            done += os.path.exists(MARKS + "/done")
            dist.all_reduce(done, group=alone if RANK == 3 else trio)
        dist.destroy_process_group()
    """
    job = box.launch(4, source, "--preload=torch", "--on_straggler=warn")
    job.await_text("straggler")
    box.mark("done")
    assert job.wait() == 0 and re.search(r"warning: rank 0 on \S+ is a straggler", job.err)


HEAVY_STAGE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    done = torch.zeros(1)
    while not done:
        for _ in range(4):
            if RANK: dist.irecv(torch.ones(1), RANK - 1).wait()
            time.sleep(0.1 if RANK == 2 else 0.03)
            if RANK < 2: dist.isend(torch.ones(1), RANK + 1).wait()
        done += os.path.exists(MARKS + "/done")
        dist.all_reduce(done)
    dist.destroy_process_group()
"""
CHORES = SLOW_HOST.replace(
    "time.sleep(0.6 if is_slow else 0.1)", "time.sleep(0.1)\n        if RANK == 0: time.sleep(0.4)"
)


JOINS = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with model.join():
        for step in range(10**6 if RANK == 1 else 30):
            time.sleep(0.1)
            model(torch.ones(2)).sum().backward()
            if os.path.exists(MARKS + "/done"): break
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("source", "rank"), [(HEAVY_STAGE, 2), (CHORES, 0), (JOINS, 1)], ids=["stage", "chores", "join"]
)
@pytest.mark.slow
def test_rank_with_more_work_keeps_its_node(box, source, rank):
    need_torch((2, 10))
    job = box.launch(3, source, "--preload=torch", "--on_straggler=drop")
    job.await_text("straggler")
    box.mark("done")
    assert job.wait() == 0 and re.search(rf"rank {rank} on .* stays, as the rank may", job.err)


WORLD = Group("0", ((0, 6, 1),), 1, (Call(1, "all_reduce", 10**6, "Float"),))


@pytest.mark.parametrize(
    ("slow_from", "line", "is_pipeline", "ranks", "is_hardware", "is_due_to_node"),
    [
        (0, 7, False, (0, 6, 1), False, True),  # the same work as the others
        (0, 8, False, (0, 6, 1), False, False),  # at a line of its own
        (0, 7, True, (0, 6, 1), False, False),  # a heavier stage
        (0, 7, True, (0, 6, 5), False, False),  # that shares its embedding with the first
        (0, 7, True, (1, 6, 2), False, True),  # whose replicas keep pace
        (0, 7, True, (0, 6, 1), True, True),
        (30, 7, True, (0, 6, 1), False, True),  # it has become slower
        (30, 8, False, (0, 6, 1), False, False),  # it has taken on a chore
    ],
)
def test_what_counts_against_a_node(
    slow_from, line, is_pipeline, ranks, is_hardware, is_due_to_node
):
    policy = StragglerPolicy()
    for now in range(slow_from + 11):
        work = (*((rank, 0.5) for rank in range(5)), (5, 0.95 if now >= slow_from else 0.5))
        lines = (*((rank, (7,)) for rank in range(5)), (5, (line if now >= slow_from else 7,)))
        report = Progress(0, 0, 0, True, work=work, lines=lines, has_transfers=is_pipeline)
        policy.observe([report], now)
    policy.on_reply(SlownessReply(5, (), (WORLD._replace(spans=(ranks,)),), is_hardware))
    assert policy.found.is_due_to_node == is_due_to_node


def test_rank_whose_peers_have_run_out_of_work_has_not_become_slower():
    policy = StragglerPolicy()
    for now in range(50):
        work, line = 0.9 if now < 35 else 0.05, 7 if now < 32 else 5
        lines = ((0, (7,)), (1, (line,)))
        policy.observe([Progress(0, 0, 0, True, work=((0, 0.9), (1, work)), lines=lines)], now)
    policy.on_reply(SlownessReply(0, (), (WORLD._replace(spans=((0, 2, 1),)),)))
    assert policy.found.ranks == (0,) and not policy.found.is_due_to_node


def named(shares_by_second):
    policy, found = StragglerPolicy(), []
    for now, shares in enumerate(shares_by_second):
        policy.observe([Progress(0, 0, 0, True, work=tuple(enumerate(shares)))], now)
        found += [(now, policy.found.ranks)] if policy.found else []
        policy.found = None
    return found


def test_only_a_lasting_lead_counts_and_only_once():
    assert named([(0.5, 0.5, 0.95)] * 100) == [(10, (2,))]
    assert named([(0.5, 0.5, 0.9, 0.95)] * 20) == [(10, (3, 2))]
    assert not named(([(0.5, 0.5, 0.95)] * 9 + [(0.5, 0.95, 0.5)] * 9) * 9)
    assert not named([(0.8, 0.8, 0.99)] * 100) and not named([(0.02, 0.02, 0.1)] * 100)


@pytest.mark.parametrize(("slow_for", "dropped_at"), [(20, []), (99, [25])])
def test_a_rank_is_dropped_only_if_it_stays_slow_after_the_warning(slow_for, dropped_at):
    policy, dropped = StragglerPolicy(), []
    for now in range(60):
        work = ((0, 0.5), (1, 0.95 if now < slow_for else 0.5))
        policy.observe([Progress(0, 0, 0, True, work=work)], now)
        if policy.found:
            policy.found = None
            policy.recheck(1, now)
        dropped += [now] * policy.has_stayed_slow(now)
    assert dropped == dropped_at


def test_long_checkpoint_does_not_move_the_share():
    share = WorkShare()
    for sample in range(1, 4000):
        is_paused = 1000 < sample < 3000
        found = share.add(sample / 20, is_paused or sample % 10 == 0, not is_paused)
        assert found < 0 if sample < 200 else found > 0.85 or sample < 210


def test_contention_for_a_cpu_and_throttling_are_seen(box):
    box.write("bin/nvidia-smi", "#!/bin/sh\necho '3, 0x0000000000000044, 810, 1980'", 0o755)
    spin = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-c", "while 1: 0"]
    spinners = [box.spawn(spin, stderr=subprocess.DEVNULL) for _ in range(2)]
    (gpu, cpu, *_), is_hardware = find_clues(spinners[0].pid, ["3"], {"PATH": f"{box.path}/bin"})
    assert gpu == "GPU 3 is throttled to 810 of 1980 MHz by its power cap and heat" and is_hardware
    assert re.fullmatch(r"it waits for a CPU \d+% of the time", cpu)
