"""Shards outlive their node in a partner's memory."""

import json
import os
import re
import signal

import psutil
import pytest
from snapshotjobs import ONE_IMPORT, ONE_IMPORT_OF_ALL, PARALLEL, TELL, losses, steps_on_disk, told

from cluster import Cluster, processes_in
from harness import until
from machines import write_sysroot

# With no process group. Each rank saves five steps and waits; after the mark "more" it saves on.
SAVES = """
    import torch; from nodelaunch import snapshot
    size = int(sys.argv[-1])
    step, state = snapshot.load() or (0, torch.full((size,), RANK))
    assert state.eq(step + RANK).all()
    print(f"rank {RANK} from {step}")
    if os.path.exists(MARKS + "/done"): sys.exit()
    for step in range(step + 1, step + 6): snapshot.save(step, state.add_(1))
    mark(os.uname().nodename); await_mark("more")
    for step in range(step + 1, step + 41): snapshot.save(step, state.add_(1))
    mark(f"more{RANK}"); idle()
"""
QUICKLY = "--rdzv_conf=keep_alive_interval=0.4,keep_alive_max_attempt=8"


class Run:
    def __init__(self, box, cluster, hosts, *words, command="run"):
        self.box, self.login = box, cluster.on("login")
        flags = ["--max_restarts=5", "--log_dir=logs", TELL]
        flags += [f"--host={hosts}", QUICKLY] if command == "run" else ["--wait"]
        self.name = "logs" if command == "run" else "train.py"
        self.job = box.start(command, *flags, *words, via=self.login)

    def steps(self):
        listing = self.box.run("snapshots", self.name, "--json", via=self.login)
        return json.loads(listing.out)["snapshots"] if listing.status == 0 else []

    def await_replica(self, least):
        def protected():
            assert self.job.running
            return [
                s["step"] for s in self.steps() if "replica" in s["where"] and s["step"] >= least
            ]

        return until(protected, f"a replica of step {least}", pause=0.3)[0]

    def kill_agents(self, *hosts):
        """Their memory goes with them."""
        for supervisor in [psutil.Process(self.box.pid(host)).parent() for host in hosts]:
            supervisor.kill()


def replicators(box):
    return [p for p in processes_in(box) if "snapshot.replicator" in " ".join(p.cmdline())]


def saving(box, cluster, hosts, *flags, size=9999, **options):
    return Run(box, cluster, hosts, ONE_IMPORT, *flags, box.script(SAVES), size, **options)


def test_shards_of_a_node_that_loses_power_come_from_its_partner(box, own_cluster):
    run = saving(box, own_cluster, "node1:2,node2:1,node3:2,node4:1", "--nnodes=2")
    run.await_replica(5)
    own_cluster.control("crash", "node1")
    run.job.await_text("from 5", 3)
    run.await_replica(10)  # The replacement has become a partner.
    box.mark("done")
    own_cluster.control("crash", "node2")
    assert run.job.wait() == 0 and run.job.out.count("from 10") == 3
    assert run.job.err.count("from a partner; 0 steps lost") == 2 and not told(box, "rollback")
    assert not (box.path / "nodelaunch-jobs").exists()


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.slow
def test_partners_that_are_lost_together_fall_back_to_the_disk(box, replicas):
    with Cluster(5) as cluster:
        flags = ["--nnodes=3", "--nproc=1", "--snapshot_dir=d", f"--snapshot_replicas={replicas}"]
        run = saving(box, cluster, "node[1-5]", *flags)
        run.await_replica(5)
        run.job.await_text("step 1 is written")
        box.mark("done")
        run.kill_agents("node1", "node2")
        assert run.job.wait() == 0
    if replicas == 2:
        assert run.job.out.count("from 5") == 3 and "from a partner" in run.job.err
    else:
        assert run.job.out.count("from 1") == 3 and told(box, "rollback") == [(5, 1)]
        assert "no node has the state of rank 0 in memory" in run.job.err
        assert "step 1, from disk" in run.job.err


@pytest.mark.slow
def test_slow_link_delays_replicas_and_not_the_ranks(box, own_cluster):
    flags = ["--nnodes=2", "--nproc=1", "--rdzv_conf=keep_alive_max_attempt=10"]
    run = saving(box, own_cluster, "node[1-3]", *flags, size=1 << 21)
    run.await_replica(5)
    limit = ["tbf", "rate", "500kbit", "burst", "16k", "latency", "200ms"]
    own_cluster.output("node2", "tc", "qdisc", "add", "dev", "eth0", "root", *limit)
    box.mark("more")
    box.read("more0"), box.read("more1")
    assert run.await_replica(5) == 5 and "saves" not in run.job.err
    box.mark("done")
    own_cluster.control("crash", "node2")  # In mid-transfer.
    assert run.job.wait() == 0 and run.job.out.count("from 5") == 2
    assert told(box, "rollback") == [(45, 5)]


def test_replicator_that_dies_is_reported_and_replaced(box, cluster):
    run = saving(box, cluster, "node[1-3]", "--nnodes=2", "--nproc=1")
    run.await_replica(5)
    helper, _ = replicators(box)
    helper.kill()
    box.mark("more")
    run.job.await_text("snapshots get no replicas for now")
    run.await_replica(45)


def test_too_little_memory_costs_the_replicas_and_not_the_job(box, cluster):
    write_sysroot(box.path / "root")
    box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 132000 kB\n")
    flags = ["--nnodes=2", "--nproc=1", f"--env=NODELAUNCH_SYSROOT={box.path}/root", "--no_standby"]
    run = saving(box, cluster, "node[1-3]", *flags, size=1 << 20)
    run.job.await_text("they need 4 more copies of 8 MiB")
    box.mark("more")
    box.read("more0"), box.read("more1")
    assert "restart" not in run.job.err and "--snapshot_replicas 0" in run.job.err


def test_state_that_grows_costs_the_replicas_and_not_the_job(box, cluster):
    source = """
        import torch; from nodelaunch import snapshot
        snapshot.save(1, torch.ones(9)); await_mark("grow")
        for step in (2, 3, 4): snapshot.save(step, torch.full((1 << 20,), step))
        assert snapshot.load()[1].eq(4).all()
    """
    write_sysroot(box.path / "root")
    box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 132000 kB\n")
    flags = ["--nnodes=2", "--nproc=1", f"--env=NODELAUNCH_SYSROOT={box.path}/root", "--no_standby"]
    run = Run(box, cluster, "node[1-3]", *flags, box.script(source))
    run.await_replica(1)
    box.mark("grow")
    assert run.job.wait() == 0 and "they no longer fit" in run.job.err
    assert "restart" not in run.job.err


def test_job_that_needs_all_of_its_nodes_has_no_replicator(box, cluster):
    run = saving(box, cluster, "node[1-2]", "--nproc=1")
    until(lambda: [step["step"] for step in run.steps()] == [5], pause=0.3)
    assert not replicators(box)
    assert run.steps()[0]["where"] == ["memory"]


def test_job_that_ends_after_a_loss_writes_the_lost_shards_from_their_replicas(box, own_cluster):
    run = saving(box, own_cluster, "node[1-3]", "--nnodes=2", "--nproc=1", "--snapshot_dir=d")
    run.await_replica(5)
    own_cluster.control("crash", "node3")  # The spare goes, and with it the chance to go on.
    run.job.await_text("node3 is lost")
    run.kill_agents("node2")
    run.job.await_text("node2 is lost")
    run.job.signal(signal.SIGTERM)
    assert run.job.wait() != 0 and "step 5 is on disk" in run.job.err
    assert len(list(box.path.glob("d/step-000000005-*/*.pt"))) == 2 and steps_on_disk(box)[-1] == 5


@pytest.mark.slow
def test_submitted_job_outlives_its_first_node_with_its_coordinator(box):
    with Cluster(3, slurm=True) as cluster:
        flags = ["--nodes=2", "--spare_nodes=1", "--nproc=1"]
        run = saving(box, cluster, "", *flags, command="submit")
        run.await_replica(5)
        box.mark("done")
        cluster.control("crash", "node1")
        assert run.job.wait() == 0 and run.job.out.count("from 5") == 2
        assert "step 5, from a partner" in run.job.out + run.job.err


@pytest.mark.slow
def test_fsdp_job_shrinks_after_a_power_cut_with_no_shared_disk(box, own_cluster):
    calm = box.run("--nproc=1", ONE_IMPORT_OF_ALL, PARALLEL, "fsdp", 400)
    flags = ["--nnodes=2:3", "--nproc=1", "--snapshot_dir=/dev/shm/d", "--snapshot_overhead=20"]
    words = [ONE_IMPORT_OF_ALL, PARALLEL, "fsdp", 400, "--pause=0.05", "--until=last"]
    run = Run(box, own_cluster, "node[1-3]", *flags, *words)
    protected = run.await_replica(5)
    own_cluster.control("crash", "node1")
    run.job.await_text("of 2 on", 2)
    step = int(re.search(r"of 2 on \S+ from step (\d+)", run.job.out)[1])
    os.rename(box.write("next", str(last := step + 100)), box.path / "last")
    assert run.job.wait() == 0 and step >= protected and "from disk" not in run.job.err
    got, expected = losses(run.job), losses(calm)
    assert len(got) >= last and got == pytest.approx({n: expected[n] for n in got}, abs=1e-4)
