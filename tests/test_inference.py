"""The agent and infer(), with no flags, under real Slurm and real mpirun."""

import json
import shlex
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodelaunch.spec.hostfile import expand_nodes

from harness import LAUNCHER, need_program

pytestmark = pytest.mark.xdist_group("slurm")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
REPORTS = """
    import json, nodelaunch
    place = nodelaunch.infer()
    assert "torch" not in sys.modules
    seen = {"host": os.uname().nodename, "env": dict(os.environ), **vars(place)}
    mark(f"dump{place.rank}", json.dumps(seen))
"""
ALL_REDUCES = """
    import nodelaunch, torch, torch.distributed as dist
    place = nodelaunch.infer()
    dist.init_process_group("gloo", place.init_method, rank=place.rank, world_size=place.world_size)
    total = torch.tensor(place.rank + 1)
    dist.all_reduce(total)
    print("sum", int(total))
    dist.destroy_process_group()
"""


def places(box, starter, program):
    job = box.spawn([*starter, *program, box.script(REPORTS)])
    assert job.wait() == 0
    return job, box.dumps()


def summary(seen):
    return [(p["host"], p["local_rank"], p["devices"], p["world_size"]) for p in seen.values()]


@pytest.mark.parametrize(
    ("options", "mode", "expected"),
    [
        (
            "-N2 --ntasks-per-node=2",
            "one task for 1 GPU",
            [(1, 0, [0]), (1, 1, [1]), (2, 0, [0]), (2, 1, [1])],
        ),
        ("-N2 -n3", "one task for", [(1, 0, [0]), (1, 1, [1]), (2, 0, [0, 1])]),
        ("-N1 -n2 --gpus-per-task=1", "one task for 1 GPU", [(1, 0, [0]), (1, 0, [0])]),
    ],
)
def test_agent_and_infer_agree_under_srun(box, slurm_cluster, options, mode, expected):
    gres = [] if "gpus" in options else ["--gres=gpu:2"]
    srun = [*slurm_cluster.on("login"), "srun", "-x", "node3", *options.split(), *gres]
    wanted = [(f"node{node}", local, gpus, len(expected)) for node, local, gpus in expected]
    job, seen = places(box, srun, LAUNCHER)
    assert summary(seen) == wanted and mode in job.err
    assert summary(places(box, srun, [sys.executable])[1]) == wanted


def test_one_task_a_node_starts_a_rank_for_each_gpu(box, slurm_cluster):
    srun = [*slurm_cluster.on("login"), "srun", "-w", "node2,node3", "--gres=gpu:2"]
    job, seen = places(box, srun, LAUNCHER)
    assert [(p["host"], p["local_rank"]) for p in seen.values()] == [
        (host, local) for host in ("node2", "node3") for local in (0, 1)
    ]
    assert {p["env"]["MASTER_ADDR"] for p in seen.values()} == {"node2"}
    assert "one task a node" in job.err


def test_one_task_a_node_with_uneven_gpus(box, slurm_cluster):
    srun = [*slurm_cluster.on("login"), "srun", "-N2", "-n2", "--gpus=3"]
    _, seen = places(box, srun, LAUNCHER)
    assert list(seen) == [0, 1, 2] and {p["world_size"] for p in seen.values()} == {3}


@pytest.mark.parametrize("way", ["sbatch", "salloc", "pty"])
def test_allocation_without_a_real_step_runs_this_node_alone(box, slurm_cluster, way):
    agent = [*LAUNCHER, box.script(REPORTS)]
    command = {
        "sbatch": ["sbatch", "--wait", "-N2", "--wrap", shlex.join(agent)],
        "salloc": ["salloc", "-N2", *agent],
        "pty": ["script", "-qec", shlex.join(["srun", "-N2", "--pty", *agent]), "/dev/null"],
    }
    assert box.spawn([*slurm_cluster.on("login"), *command[way]]).wait() == 0
    assert [p["world_size"] for p in box.dumps().values()] == [1]


@pytest.mark.parametrize(
    ("host", "starter", "program"),
    [
        ("login", ["srun", "-n3", "-m", "arbitrary", "-w", "node2,node1,node2"], LAUNCHER),
        ("login", ["srun", "-N2", "-n3"], [sys.executable]),
        ("login", [*MPIRUN, "-H", "node3:2,node1:1"], LAUNCHER),
        ("node2", [*MPIRUN, "-H", "node3:2,node2:1"], [sys.executable]),
    ],
    ids=["srun agent", "srun infer", "mpirun agent", "mpirun infer"],
)
def test_uneven_world_all_reduces(box, slurm_cluster, host, starter, program):
    need_program("mpirun")
    job = box.spawn([*slurm_cluster.on(host), *starter, *program, box.script(ALL_REDUCES)])
    assert job.wait() == 0
    assert job.out.count("sum 6") == 3


def test_mpirun_on_one_node(box):
    need_program("mpirun")
    for program in (LAUNCHER, [sys.executable]):
        _, seen = places(box, [*MPIRUN, "-n", "3"], program)
        assert [(p["local_rank"], p["world_size"]) for p in seen.values()] == [
            (0, 3),
            (1, 3),
            (2, 3),
        ]


def test_infer_alone_and_from_rank_variables(box):
    box.env["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    (alone,) = places(box, [], [sys.executable])[1].values()
    assert (alone["rank"], alone["world_size"]) == (0, 1)
    assert alone["init_method"].startswith("tcp://127.0.0.1:")
    code = "import json, nodelaunch; print(json.dumps([*vars(nodelaunch.infer(2)).values()]))"
    env = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "SLURM_STEP_ID": "0"}
    job = box.spawn([sys.executable, "-c", code], env=env)
    assert job.wait() == 0
    assert json.loads(job.out) == [3, 4, 1, [2, 3], "env://"]


SPANS = st.builds(
    lambda first, more, width: f"{first:0{width}}" + (f"-{first + more:0{width}}" if more else ""),
    st.integers(0, 105),
    st.integers(0, 3),
    st.integers(1, 4),
)
GROUPS = st.builds(
    "{}[{}]".format,
    st.sampled_from(["n", "box-", "c4", "DC-A1-", "_r"]),
    st.lists(SPANS, min_size=1, max_size=3).map(",".join),
)
ENTRIES = st.sampled_from(["red", "gpu7"]) | st.lists(GROUPS, min_size=1, max_size=3).map("".join)


@settings(max_examples=60)
@given(text=st.lists(ENTRIES, min_size=1, max_size=3).map(",".join))
def test_node_lists_expand_as_scontrol_does(slurm_cluster, text):
    assert (
        expand_nodes(text)
        == slurm_cluster.output("login", "scontrol", "show", "hostnames", text).split()
    )


@pytest.mark.parametrize(
    "starter",
    [
        "srun -w node3 -n2 : -w node1 -n1",
        "srun -w node3 --gres=gpu:2 : -w node1 --gres=gpu:1",
        "env MASTER_ADDR=node3 mpiexec.hydra -hosts node3:2,node1:1 -n 3",
        "salloc -N3 mpiexec.hydra -n 3",
    ],
    ids=["components", "components with uneven GPUs", "MPICH", "MPICH in Slurm"],
)
def test_heterogeneous_step_and_mpich_make_one_world(box, slurm_cluster, starter):
    need_program("mpiexec.hydra")
    job = box.spawn(
        [*slurm_cluster.on("login"), *starter.split(), *LAUNCHER, box.script(ALL_REDUCES)]
    )
    assert job.wait() == 0 and job.out.count("sum 6") == 3


@pytest.mark.parametrize("command", [[], ["run"]], ids=["agent", "run"])
def test_one_job_under_srun_with_the_variables_of_pyxis(box, slurm_cluster, command):
    hook = 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"'
    srun = [*slurm_cluster.on("login"), "srun", "-N2", "--gres=gpu:2", "sh", "-c", hook, "sh"]
    job = box.spawn([*srun, *LAUNCHER, *command, box.script(ALL_REDUCES)])
    assert job.wait() == 0 and job.out.count("sum 10") == 4
