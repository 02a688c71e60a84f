"""`run` with hosts, clocks, readers and processes that misbehave."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from cluster import await_nothing_left
from harness import FOREVER, LAUNCHER, alive, need_torch, until

THREE = ("--host=node1:1,node2:1,node3:1",)
PATIENT = f"--lost_timeout={FOREVER}"
SAYS_WHERE = """
    host = os.uname().nodename
    mark(f"{host}-{RANK}-of-{os.environ['WORLD_SIZE']}", os.environ["MASTER_ADDR"])
    await_mark("finish")
"""


def test_spare_takes_the_place_of_the_first_node(box, run_destructively):
    flags = ["--nnodes=2", "--max_restarts=1", "--rdzv_conf=keep_alive_interval=0.4", PATIENT]
    job = run_destructively(*flags, box.script(SAYS_WHERE), hosts=THREE)
    assert box.read("node2-1-of-2") == "10.77.0.1"
    run_destructively.cluster.control("crash", "node1")
    assert box.read("node3-0-of-2") == "10.77.0.3"
    until(lambda: box.read("node2-1-of-2") == "10.77.0.3", "the survivor, with its old rank")
    box.mark("finish")
    assert job.wait() == 0 and "node1 is lost: silent for 2 s" in job.err
    assert "restart 1" not in job.err


def test_agent_started_by_hand_joins_a_job_with_room_for_it(box, run):
    need_torch()
    flags = ["--nnodes=2:3", "--rdzv_backend=c10d", "--rdzv_endpoint=node1:29411", "--rdzv_id=j"]
    flags += ["--nproc_per_node=1", box.script(SAYS_WHERE)]
    job = run(*flags, hosts=("--host=node1,node2",))
    box.read("node2-1-of-2")
    stacks = run(command="stacks", hosts=())
    assert stacks.wait() == 0 and "ranks 0-1 are in await_mark" in stacks.out
    third = box.spawn([*run.cluster.on("node3"), *LAUNCHER, *flags])
    box.read("node3-2-of-3")
    box.mark("finish")
    assert (job.wait(), third.wait()) == (0, 0)


def test_job_at_a_store_does_not_wait_for_an_agent_that_never_joined(box, run):
    need_torch()
    box.write("slow/torch/__init__.py", "import time; time.sleep(280)")
    box.write("act.sh", 'test $(hostname) = node1 || export PYTHONPATH="$PWD/slow"')
    flags = ["--nnodes=1:4", "--rdzv_backend=c10d", "--rdzv_endpoint=node1:29412"]
    flags += ["--venv_script=act.sh", "--exclude_env=PYTHONPATH", box.script("")]
    assert run(*flags, hosts=THREE).wait() == 0


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_clock_skew_does_not_change_the_first_cause(box, run, skew):
    shim = f"""
        #!{sys.executable}
        import os, sys, time
        real = time.time
        time.time = lambda: real() + {skew} * (os.uname().nodename == "node2")
        del sys.argv[:2]; exec(sys.argv[0])
    """
    source = """
        import atexit
        atexit.register(lambda: (mark(f"failed{RANK}"), await_mark("exit")))
        ready(); await_mark(f"fail{RANK}")
        raise KeyError(RANK)
    """
    python = f"--python={box.write('python', shim, 0o755)}"
    job = run(python, PATIENT, box.script(source), hosts=("--host=node1:1,node2:1",))
    ranks = box.ready(2)
    job.supervisor.suspend()  # so that neither is told to stop before it has failed
    box.mark("fail1")
    box.read("failed1")
    time.sleep(0.5)  # the gap between the two failures
    box.mark("fail0")
    box.read("failed0")
    box.mark("exit")
    until(lambda: not any(map(psutil.pid_exists, ranks)))
    job.supervisor.resume()
    assert job.wait() == 1 and "KeyError: 1" in job.report


def test_frozen_supervisor_does_not_hold_up_a_failed_job(box, run):
    script = box.script("ready(); await_mark(f'fail{RANK}'); sys.exit(7)")
    job = run("--rdzv_conf=keep_alive_interval=0.3", PATIENT, script, hosts=THREE)
    frozen = psutil.Process(box.ready(3)[1]).parent()
    frozen.suspend()
    try:
        box.mark("fail0")
        assert job.wait() == 7 and "node2: lost: silent" in job.report
    finally:
        frozen.resume()
    await_nothing_left(box)


def test_success_with_a_hosts_output_missing_is_no_success(box, run):
    # More than the driver takes for a stalled reader, and less than would block the rank.
    source = "ready()\nif RANK == 1: print(('x' * 999 + '\\n') * 2400)\nawait_mark('go')"
    job = run(
        "--log_prefix=", "--log_dir=logs", box.script(source), hosts=THREE, stdout=subprocess.PIPE
    )
    supervisor = psutil.Process(box.ready(3)[1]).parent()
    box.mark("go")
    until(lambda: len(list(box.path.glob("logs/*/result.json"))) == 3, "the verdict")
    supervisor.kill()
    assert len(job.process.stdout.read()) < 2_400_000
    assert job.wait() == 125 and "the last output of node2 is lost" in job.err


@pytest.mark.parametrize("hang", [False, True])
def test_cause_is_not_lost_behind_queued_output(box, run, hang):
    source = "print(('x' * 999 + '\\n') * 600)\nawait_all()\n"
    source += "idle()" if hang else "idle() if RANK else sys.exit('out of tape')"
    flags = ["--hang_timeout=1", "--first_progress_timeout=200"] * hang
    job = run(*flags, box.script(source), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert job.wait() == (124 if hang else 1)  # with nothing read
    said = job.process.stdout.read().decode().rpartition("were dropped")[2]
    assert len(said) < 20_000 and ("are in idle" if hang else "out of tape") in said


@pytest.mark.xdist_group("slurm")
def test_killing_the_driver_and_its_srun_frees_the_allocation(box, run_with_slurm):
    run = run_with_slurm
    job = run("--launcher=slurm", PATIENT, box.script("ready(); idle()"))
    ranks = box.ready(4)
    unneeded = [front := psutil.Process(job.pid), *front.children(recursive=True)]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        # Children first: the kernel wakes a stopped process group whose parent has died.
        for process in reversed(unneeded):
            process.send_signal(signum)
    until(lambda: not any(map(alive, ranks)), "the ranks to be stopped")
    run.cluster.await_empty_queue()
    await_nothing_left(box)


def test_dead_detached_job_is_known_as_such_from_another_host(box, run):
    assert run("--detach", "--name=../../up", box.script("ready(); idle()")).wait() == 0
    box.ready(4)
    (log,) = box.path.parent.rglob("output.log")
    assert log.parent.parent == box.path / "nodelaunch-jobs"

    def state():
        job = box.run("status", via=run.cluster.on("node1"))
        return job.out.splitlines()[1]

    assert "unknown" in state()
    pid = int(box.run("status", via=run.cluster.on("login")).out.split("pid ")[1].split()[0])
    unneeded = [front := psutil.Process(pid), *front.children()]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in unneeded:
            process.send_signal(signum)
    await_nothing_left(box)
    assert "failed" in state()


WRITES_WHILE_IT_LIVES = """
    on(signal.SIGTERM, lambda: None)  # as one that takes long to save
    mark(host := os.uname().nodename)
    while True:
        with open("writers", "a") as file: file.write(host + " ")
        time.sleep(0.01)
"""


@pytest.mark.parametrize("how", ["cut off", "connection closed"])
@pytest.mark.slow
def test_rank_is_dead_before_its_replacement_starts(box, run_destructively, how):
    flags = ["--nnodes=1", "--nproc=1", "--max_restarts=1", box.script(WRITES_WHILE_IT_LIVES)]
    job = run_destructively(*flags, hosts=["--host=node1,node2"])
    first = psutil.Process(box.pid("node1"))
    run_destructively("train.py", command="stacks", hosts=[]).await_text("rank 0 is in <module>")
    if how == "cut off":
        run_destructively.cluster.control("cut", "node1")
    else:
        (ssh,) = (p for p in psutil.Process(job.pid).children(True) if "node1" in p.cmdline())
        ssh.terminate()
    box.read("node2")
    assert not alive(first)
    until(lambda: "node2" in (box.path / "writers").read_text())
    assert "node2 node1" not in (box.path / "writers").read_text()
