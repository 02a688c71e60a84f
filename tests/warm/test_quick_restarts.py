"""What a restart no longer waits for. These tests see the order of things, and time nothing."""

import os

from harness import PEER_TORCH, need_torch, until
from machines import write_sysroot
from standbys import FAILS_ONCE, restart


def test_warm_rank_does_not_call_the_store_before_it_listens(box):
    need_torch(PEER_TORCH)
    source = f"""
import torch.distributed as dist
rendezvous = sys.modules["torch.distributed.rendezvous"]
{FAILS_ONCE}
def store(*args, real=rendezvous.TCPStore, **more):
    print(RANK, os.path.exists(MARKS + "/listens"))
    RANK or mark("listens")
    return real(*args, **more)
def nap(seconds, real=time.sleep): RANK and mark("refused"); real(seconds)
rendezvous.TCPStore, time.sleep = store, nap
RANK or await_mark("refused")
dist.init_process_group("gloo"); dist.barrier(); dist.destroy_process_group()
"""
    job = restart(box, box.launch(2, source, "--max_restarts=1"))
    assert sorted(job.out.splitlines()) == ["0 False", "1 True"]


def test_both_questions_to_nvidia_smi_are_asked_at_once(box):
    write_sysroot(box.path / "root", gpu_nodes=(0,))
    # After the failure, neither is answered until the other has been asked.
    smi = """
        #!/bin/sh
        test -e marks/fail || { touch marks/first; exit; }
        touch "marks/${1%%=*}"
        until test -e marks/--query-gpu -a -e marks/--query-compute-apps; do sleep 0.02; done
        touch "marks/answered${1%%=*}"
    """
    box.write("bin/nvidia-smi", smi, 0o755)
    env = {"NODELAUNCH_SYSROOT": "root", "PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    job = box.launch(1, FAILS_ONCE, "--max_restarts=1", env=env | {"CUDA_VISIBLE_DEVICES": "0"})
    box.read("first")
    restart(box, job)
    assert "A fault of" not in job.err and "may not be free" not in job.err
    assert box.marked("answered--query-gpu") and box.marked("answered--query-compute-apps")


def test_spare_checks_its_health_while_a_member_is_silent(box, own_cluster):
    check = "--health_check=echo >>marks/checked-$(hostname)"
    flags = ["--host=node[1-3]", "--nnodes=2", "--nproc_per_node=1", "--max_restarts=1", check]
    flags.append("--rdzv_conf=keep_alive_max_attempt=100")
    job = box.start("run", *flags, box.script("ready(); idle()"), via=own_cluster.on("login"))
    box.ready(2)
    before = len(box.read("checked-node3"))
    own_cluster.control("cut", "node2")
    until(lambda: len(box.read("checked-node3")) > before)
    assert "is lost" not in job.err


def test_warm_ranks_files_are_flushed_at_its_exit(box, both_modes):
    # Only a collection frees globals that a function refers to. probe.py would prevent that one.
    source = "atexit.unregister(gc.freeze)" + FAILS_ONCE
    source += "log = open('log', 'w'); log.write('kept')\ndef uses_globals(): pass"
    restart(box, box.launch(1, source, "--max_restarts=1"))
    assert (box.path / "log").read_text() == "kept"
