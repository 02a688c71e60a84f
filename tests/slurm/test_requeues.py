"""Requeues on real Slurm, and a whole week's troubles in one job."""

import json
import sys

import pytest

from cluster import Cluster
from harness import ROOT, need_program, need_root, need_torch, until


@pytest.mark.slow
def test_requeues_for_time_and_for_failures_have_budgets_of_their_own(box):
    source = """
        on(signal.SIGUSR1, lambda: sys.exit(143))
        print("run", run := os.environ.get("SLURM_RESTART_COUNT", "0")); mark(run); idle()
    """
    with Cluster(1, slurm=True) as cluster:
        login = cluster.on("login")
        flags = ["--requeue=1", "--max_restarts=1", "--on_event=cat >>told", "--name=it's"]
        assert box.run("submit", *flags, box.script(source), via=login).status == 0
        follower = box.start("logs", "1", "-f", "--rank=0", via=login)
        box.read("0")
        cluster.output("login", "scontrol", "requeue", "1")  # as preemption does
        box.read("1")
        cluster.output("login", "scancel", "--batch", "--signal=USR1", "1")
        box.read("2")
        until(lambda: json.loads(box.run("status", "--json", via=login).out)["jobs"][0]["live"])
        assert box.run("logs", "1", "--attempt=1", via=login).out == "rank 0: run 1\n"
        cluster.output("login", "scontrol", "requeue", "1")
        assert follower.wait() == 0 and follower.out == "run 0\nrun 1\nrun 2\n"
        assert "more than 1 times after a failure" in follower.err
        report = json.loads(box.run("report", "1", "--json", via=login).out)
    assert [attempt["requeues"] for attempt in report["attempts"]] == [0, 1, 2]
    assert report["seconds"]["queued"] > 20 and report["seconds"]["unknown"] == 0
    assert report["attempts"][0]["outcome"].endswith("requeued by Slurm")
    told = [json.loads(line) for line in (box.path / "told").read_text().splitlines()]
    assert [event["attempt"] for event in told if event["event"] == "start"] == [0, 1, 2]
    assert {(event["job"], event["name"]) for event in told} == {("1", "it's")}
    assert told[-1]["status"] == 125


@pytest.mark.slow
def test_a_drained_node_is_not_excluded_if_the_job_could_then_never_start(box):
    source = "on(signal.SIGUSR1, sys.exit); ready(); 'SLURM_RESTART_COUNT' in os.environ or idle()"
    flags = ["--nodes=2", "--spare_nodes=1", "--max_restarts=1", "--requeue=1"]
    with Cluster(3, slurm=True) as cluster:
        login = cluster.on("login")
        assert box.run("submit", *flags, box.script(source), via=login).status == 0
        box.ready(2)
        until(lambda: "node3" in box.run("status", "--json", via=login).out)
        for _ in range(2):
            assert box.run("drain", "1", "node3", via=login).status == 0
        until(lambda: list(box.path.glob("*/*/excluded/node3")))
        cluster.output("login", "scancel", "--batch", "--signal=USR1", "1")
        assert box.run("wait", "1", via=login).status == 0
        log = box.run("logs", via=login).out
    assert "node3 cannot be excluded" in log and log.count("node3 is dropped") == 1


@pytest.mark.parametrize("requeues", [1, 0])
@pytest.mark.slow
def test_warning_and_requeue_outlive_the_first_node(box, requeues):
    source = """
        run = os.environ.get("SLURM_RESTART_COUNT", "0")
        on(signal.SIGUSR1, lambda: (mark(f"warned{RANK}"), sys.exit()))
        mark(f"{run}-{os.uname().nodename}")
        if run == "0": idle()
    """
    flags = ["--nodes=2", "--spare_nodes=1", "--max_restarts=1", "--nproc_per_node=1", "--time=10"]
    flags += [f"--requeue={requeues}", "--warning_signal=USR1", "--warning_time=240"]
    flags += ["--rdzv_conf=keep_alive_interval=0.5,last_call_timeout=60"]
    with Cluster(4, slurm=True) as cluster:
        # Once Slurm has noticed the loss, it refuses a new time limit unless it has a database.
        cluster.configure_slurm("SlurmdTimeout", 600)
        login = cluster.on("login")
        assert box.run("submit", *flags, box.script(source), via=login).status == 0
        box.read("0-node1"), box.read("0-node2")
        cluster.control("crash", "node1")
        box.read("0-node3")
        assert not box.marked("warned0")
        cluster.output("login", "scontrol", "update", "jobid=1", "timelimit=4")
        cluster.output("login", "scontrol", "update", "nodename=node1", "state=down", "reason=test")
        box.read("warned0"), box.read("warned1")
        assert box.run("wait", "1", via=login).status == 0
        report = json.loads(box.run("report", "1", "--json", via=login).out)
        log = box.run("logs", via=login).out
    assert [attempt["requeues"] for attempt in report["attempts"]] == [0, 0, 1][: 2 + requeues]
    assert log.count("returning to the queue") == requeues


def test_the_site_decides_on_requeues_unless_the_flags_do(box):
    def asked(*flags):
        lines = box.run("submit", "--script_only", *flags, "train.py").out.splitlines()
        return [line[8:] for line in lines if line.startswith("#SBATCH") and "requeue" in line]

    assert (asked(), asked("--requeue"), asked("--requeue=0")) == (
        [],
        ["--requeue"],
        ["--no-requeue"],
    )


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_rehearsal_of_a_week(box, cluster):
    need_root(), need_torch((2, 10)), need_program("slurmd")
    job = box.spawn([sys.executable, ROOT / "scripts/rehearsal"])
    assert job.process.wait(580) == 0 and "as undisturbed" in job.out
