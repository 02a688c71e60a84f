"""The ranks really get what the dry run shows."""

import json
import os

import pytest

from nodelaunch.system.machine import read_topology

from harness import need, need_program
from machines import write_sysroot

REFUSING = "#!/bin/sh\necho 'set_mempolicy: Operation not permitted' >&2; exit 1\n"
SOURCE = "dump(); mark(f'policy{RANK}', open('/proc/self/numa_maps').read().split()[1])"


@pytest.mark.parametrize("numactl", ["real", "missing", "refused"])
def test_ranks_have_the_planned_affinity(box, numactl):
    need(len({cpu.core for cpu in read_topology().cpus}) > 1, "two physical cores")
    need_program("numactl")
    env = {} if numactl == "real" else {"PATH": str(box.path / "bin")}
    if numactl == "refused":
        box.write("bin/numactl", REFUSING, 0o755)
    words = ["--nproc_per_node=2", "--bind_cores_to_rank", "--rdzv_id=x", box.script(SOURCE)]
    planned = json.loads(box.run("--dry_run", "--json", *words, env=env).out)["ranks"]
    assert not box.dumps()

    job = box.run(*words, env=env)
    assert job.status == 0
    seen = box.dumps()
    assert [seen[rank]["cpus"] for rank in (0, 1)] == [rank["cpus"] for rank in planned]
    assert not set(seen[0]["cpus"]) & set(seen[1]["cpus"])
    differing = {name for name, value in planned[1]["env"].items() if seen[1]["env"][name] != value}
    assert all(name == "MASTER_PORT" or name.endswith(("_FILE", "_STATE")) for name in differing)
    assert box.read("policy0").startswith("bind:" if numactl == "real" else "default")
    assert job.err.count("but not to memory") == (numactl != "real")


def test_binding_stays_inside_an_inherited_affinity(box):
    cpu = max(os.sched_getaffinity(0))
    assert box.launch(1, "dump()", "--bind_cores_to_rank", via=["taskset", "-c", cpu]).wait() == 0
    assert box.dumps()[0]["cpus"] == [cpu]


def test_dry_run_prints_a_table(box):
    write_sysroot(box.path / "root", gpu_nodes=[1, 0])
    env = {"NODELAUNCH_SYSROOT": "root", "CUDA_VISIBLE_DEVICES": None}
    job = box.run("--dry_run", "--bind_cores_to_rank", "train.py", "two words", env=env)
    header, first, _ = (line.split(None, 5) for line in job.out.splitlines())
    assert header == ["rank", "host", "devices", "cores", "NUMA", "command"]
    assert first[2:5] == ["0", "4-7,12-15", "1"] and first[5].endswith("-u train.py 'two words'")
