"""What a look at the node finds. nvidia-smi, the kernel's log and InfiniBand are stand-ins."""

import os
import subprocess

import pytest

from nodelaunch.diagnose.hardware import look_at_node

from harness import need_root, until
from machines import put, write_sysroot

HEALTHY = "00000000:3B:00.0, 0\n00000000:5E:00.0, [N/A]"
LOST = (
    "00000000:5E:00.0, 0\nUnable to determine the device handle for GPU0000:3B:00.0: Unknown Error"
)
PORT = "sys/class/infiniband/mlx5_0/ports/1/state"


def xid(number, line=9, address="0000:3b:00"):
    return f"4,{line},5000,-;NVRM: Xid (PCI:{address}): {number}, pid=7, name=python, its text"


@pytest.fixture
def node(box):
    root = box.path / "root"
    write_sysroot(root, gpu_nodes=(0, 1))
    put(root, "smi", HEALTHY), put(root, PORT, "4: ACTIVE")
    put(root, "sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN")
    put(root, "log", xid(79, line=1))  # from before the job
    smi = '#!/bin/sh\ncase $1 in --query-gpu*) cat "$NODELAUNCH_SYSROOT/smi";; esac'
    box.write("bin/nvidia-smi", smi, 0o755)
    (root / "dev").mkdir()
    (root / "dev/kmsg").symlink_to("../log")
    del box.env["CUDA_VISIBLE_DEVICES"]
    box.env |= {"NODELAUNCH_SYSROOT": str(root), "PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    return root


@pytest.mark.parametrize(
    ("file", "text", "level", "said"),
    [
        ("smi", LOST, "fatal", "shows 1 of 2 GPUs (Unable to determine"),
        ("smi", HEALTHY.replace(", 0", ", 2"), "damage", "0000:3b:00 has 2 uncorrectable ECC"),
        ("smi", None, "note", "shows 0 of 2 GPUs (cat: "),
        ("log", xid(79), "fatal", "Xid 79 on GPU 0000:3b:00"),
        ("smi", HEALTHY.replace(", 0", ", [GPU requires reset]"), "fatal", "requires reset"),
        *(("log", xid(n), "fatal", f"Xid {n} ") for n in (46, 74, 110, 136, 155, 156, 158)),
        ("log", xid(149) + ", NETIR Fatal XC0", "fatal", "Xid 149"),
        ("log", xid(145) + ", RLW Nonfatal XC0", "note", "Xid 145"),
        ("log", xid(154) + " from 0x0 (None) to 0x1 (GPU Reset Required)", "fatal", "Xid 154"),
        ("log", xid(154) + " from 0x1 (GPU Reset Required) to 0x0 (None)", "note", "Xid 154"),
        ("log", xid(31), "note", "the program's own fault"),
        ("log", xid(94), "note", "a restart mends"),
        (PORT, "1: DOWN", "fault", "InfiniBand port mlx5_0:1 is down"),
        ("log", xid(79, address="0000:aa:00"), None, None),
    ],
)
def test_symptoms(box, node, file, text, level, said):
    before = look_at_node(box.env, 2, [], None, "")
    put(node, file, text) if text else (node / file).unlink()
    found = look_at_node(box.env, 2, [], before, "").symptoms
    assert not before.symptoms and [symptom.level for symptom in found] == [level] * bool(level)
    assert all(said in symptom.text for symptom in found)


def test_flood_of_later_xids_does_not_hide_the_first(box, node):
    before = look_at_node(box.env, 2, [], None, "")
    put(node, "log", "\n".join([xid(48), *(f"{xid(45, 10 + n)} {n}" for n in range(200))]))
    found = look_at_node(box.env, 2, [], before, "").symptoms
    assert [(each.level, each.text[:6]) for each in found] == [
        ("fatal", "Xid 48"),
        ("note", "Xid 45"),
    ]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("log", xid(79)),
        ("smi", LOST),
        ("smi", HEALTHY.replace(", 0", ", 2")),
        ("smi", HEALTHY.replace(", 0", ", [GPU requires reset]")),
    ],
)
@pytest.mark.parametrize("own", ["0", "1", "GPU-1abc"])
def test_only_the_jobs_own_gpus_count(box, node, file, text, own):
    source = "if not ATTEMPT: ready(); await_mark('fail'); sys.exit(1)"
    job = box.launch(
        1, source, "--max_restarts=1", "--no_standby", env={"CUDA_VISIBLE_DEVICES": own}
    )
    box.ready(1)
    until(lambda: len(job.supervisor.children()) == 1, "the first look to end")
    put(node, file, text)
    box.mark("fail")
    job.wait()
    assert ("A fault of" in job.err) == (own == "0") and (own == "0" or job.status == 0)


def test_real_full_disk_is_the_nodes_only_if_it_is_the_temporary_folder(box):
    need_root()
    (disk := box.path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], check=True)
    try:
        for temporary, level in ((disk, "fault"), (box.path, "note")):
            (found,) = look_at_node({"TMPDIR": str(temporary)}, 0, [str(disk)], None, "").symptoms
            assert found.level == level and "is full" in found.text
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize(
    ("number", "status", "said"),
    [(79, 1, "is faulty, and no spare is left"), (13, 0, "the program's own fault")],
)
def test_evidence_is_in_the_cause_and_only_the_hardwares_ends_the_job(
    box, node, number, status, said
):
    source = "if not ATTEMPT: ready(); await_mark('fail'); sys.exit(1)"
    job = box.launch(1, source, "--max_restarts=3", "--no_standby")
    box.ready(1)
    until(lambda: len(job.supervisor.children()) == 1, "the first look to end")
    put(node, "log", xid(number))
    box.mark("fail")
    assert job.wait() == status and said in job.err and f"Xid {number} on GPU" in job.report
