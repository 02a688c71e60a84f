"""Snapshots across nodes, and after one is lost."""

import re
import shlex
import signal

import psutil
import pytest
from snapshotjobs import ONE_IMPORT, TELL, small_disk, steps_on_disk, told

from cluster import Cluster, await_nothing_left
from harness import LAUNCHER, free_port, until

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
    # A save waits until the one before it is complete, so now the last step is.
    is_replicated and snapshot.save(step, state, replicated=True)
    dist.barrier()
    is_done or (mark(host), idle())
    dist.destroy_process_group()
"""


def run(box, cluster, hosts, *words):
    flags = [ONE_IMPORT, f"--host=node[1-{hosts}]", "--nproc=2", "--max_restarts=1", TELL]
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
    flags = [
        f"--nnodes={nodes}",
        "--snapshot_dir=d",
        "--snapshot_replicas=0",
        box.script(TRAINS),
        "sharded",
    ]
    job, rank = run(box, cluster, 2 + (nodes == "2"), *flags)
    rank.parent().terminate()  # as a node that is preempted
    if nodes == "2":
        assert job.wait() == 0 and job.out.count("from 5 in a world of 4") == 4
    else:
        assert job.wait() == 143 and "in a world of 2" not in job.out
        assert "sharded over 4 ranks, so the job needs 2 nodes" in job.err
        assert "step 5 is on disk" in job.err.splitlines()[-1]


def test_lost_shards_with_no_disk_copy_are_said_to_be_lost(box, cluster):
    flags = ["--nnodes=2", "--snapshot_replicas=0"]
    job, rank = run(box, cluster, 3, *flags, box.script(TRAINS), "sharded")
    rank.parent().kill()
    job.await_text("from 0 in a world of 4", 8)
    assert "the state of step 5 is lost, and the job starts from step 0" in job.err
    until(lambda: told(box, "state_lost") == [(5, 0)])


def drain(box, cluster, host):
    return box.spawn([*cluster.on("login"), *LAUNCHER, "drain", "logs", host])


@pytest.mark.parametrize("flags", [[], ["--snapshot_dir=d"]])
def test_drained_node_hands_its_shards_over(box, cluster, flags):
    flags = ["--nnodes=2", "--log_dir=logs", "--snapshot_replicas=0", *flags]
    job, _ = run(box, cluster, 3, *flags, box.script(TRAINS), "sharded")
    assert drain(box, cluster, "node2").wait() == 0
    assert job.wait() == 0 and job.out.count("from 5 in a world of 4") == 4
    assert "from disk; 0 steps lost" in job.err and not told(box, "rollback")


@pytest.fixture
def full_cluster(box):
    """Its hosts have almost no room in the folder d."""
    with small_disk(box.path / "d", "64k"), Cluster() as cluster:
        yield cluster


@pytest.mark.parametrize("folder", ["not shared", "full"])
def test_node_stays_if_its_shards_cannot_be_handed_over(box, full_cluster, folder):
    # Each host of the testbed has a /dev/shm of its own.
    path = f"/dev/shm/{box.path.parent.name}" if folder == "not shared" else "d"
    flags = ["--nnodes=2", "--log_dir=logs", f"--snapshot_dir={path}", "--snapshot_replicas=0"]
    job, _ = run(box, full_cluster, 3, *flags, box.script(TRAINS), "sharded")
    drain(box, full_cluster, "node2").wait()
    assert job.wait() == (125 if folder == "full" else 0)
    assert job.out.count("from 5 in a world of 4") == 4 and "node2 stays in" in job.err
    assert ("the nodes do not share" in job.err) == (folder == "not shared")


FAILS_ON_NODE2 = """
    from nodelaunch import snapshot
    step, _ = snapshot.load() or (0, None)
    print(f"from {step} in a world of {os.environ['WORLD_SIZE']}")
    snapshot.save(step + 1, RANK); snapshot.save(step + 2, RANK); mark(f"saved{ATTEMPT}-{RANK}")
    if ATTEMPT < 3:
        await_mark(*(f"saved{ATTEMPT}-{rank}" for rank in range(2)))
        if os.uname().nodename == "node2": raise OSError("a bad cable")
        if RANK == 0 and ATTEMPT < int(sys.argv[1]): idle()
"""


@pytest.mark.parametrize(("hosts", "nodes", "failures"), [(3, "2", 2), (2, "1:2", 3)])
@pytest.mark.slow
def test_node_that_keeps_failing_costs_no_step(box, cluster, hosts, nodes, failures):
    flags = [f"--host=node[1-{hosts}]", f"--nnodes={nodes}", "--nproc=1", "--max_restarts=5"]
    words = [*flags, ONE_IMPORT, box.script(FAILS_ON_NODE2), failures]
    job = box.spawn([*cluster.on("login"), *LAUNCHER, "run", *words])
    assert job.wait() == 0 and job.out.count(f"from {2 * failures} in a world of 2") == 2
    assert ("node2 is dropped" in job.err) == (hosts == 3)


def test_stopped_run_writes_to_a_job_folder_and_its_command_resumes(box, cluster):
    job, _ = run(box, cluster, 2, "--env=A=unlogged", box.script(TRAINS), "sharded")
    job.signal(signal.SIGINT)
    assert job.wait() == 130 and "unlogged" not in job.err
    _, *words = shlex.split(job.err.splitlines()[-1].partition("to resume: ")[2])
    again = box.spawn([*cluster.on("login"), *LAUNCHER, *words])
    assert again.wait() == 0 and again.out.count("from 5 in a world of 4") == 4


def test_agents_write_by_themselves_when_the_driver_is_lost(box, cluster):
    job, _ = run(box, cluster, 2, "--snapshot_dir=d", box.script(TRAINS), "sharded")
    job.supervisor.kill()
    await_nothing_left(box)
    assert len(list(box.path.glob("d/step-000000005-*/*.pt"))) == 4


@pytest.mark.slow
def test_elastic_agents_share_one_folder_and_wait_for_as_many_as_its_shards_need(box):
    def agent(port):
        flags = ["--nnodes=1:2", "--nproc=1", "--rdzv_backend=c10d", "--snapshot_dir=d"]
        flags += [ONE_IMPORT, f"--rdzv_endpoint=127.0.0.1:{port}"]
        return box.start(*flags, "train.py", "sharded")

    box.script(
        TRAINS.replace("is_done or (", "is_done or (dist.get_world_size() == 2 and ready(), ")
    )
    port = free_port()
    first = [agent(port), agent(port)]
    box.ready(2)
    rival = agent(free_port())
    assert rival.wait() == 2 and "is in use by" in rival.err and not rival.out
    for each in first:
        each.signal(signal.SIGTERM)
    assert [each.wait() for each in first] == [143, 143] and steps_on_disk(box)[-1] == 5
    early = agent(port := free_port())
    early.await_text("sharded over 2 ranks, so the job starts again with 2 nodes")
    late = agent(port)
    assert early.wait() == late.wait() == 0 and "from 5 in a world of 2" in late.out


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


def submit(box, cluster, *words):
    return box.spawn([*cluster.on("login"), *LAUNCHER, "submit", "--wait", *words])


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_each_task_of_an_array_has_its_own_state(box, slurm_cluster):
    source = """
        from nodelaunch import snapshot
        task = os.environ["SLURM_ARRAY_TASK_ID"]
        print(f"task {task} got {snapshot.load()}"); snapshot.save(1, task)
    """
    words = ["--array=0-1%1", "--snapshot_dir=d", box.script(source)]
    first = submit(box, slurm_cluster, *words)
    assert first.wait() == 0 and "task 1 got None" in first.out
    second = submit(box, slurm_cluster, *words)
    assert second.wait() == 0 and all(f"task {n} got (1, '{n}')" in second.out for n in "01")


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_requeue_resumes_with_no_flag(box, slurm_cluster):
    job = submit(box, slurm_cluster, "--nodes=2", "--nproc=1", box.script(TRAINS), "sharded")
    job.await_text("step 1 is written")
    until(lambda: len(list(box.path.glob("marks/node*"))) == 2)
    slurm_cluster.output("login", "scontrol", "requeue", re.search(r"job (\d+)", job.out)[1])
    assert job.wait() == 0 and job.out.count("from 5 in a world of 2") == 2
