"""The same job has the same argv, environment and status on every transport."""

import os
import signal

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from cluster import await_nothing_left, processes_in
from harness import TRAIN, need_program

pytestmark = [
    pytest.mark.xdist_group("slurm"),
    pytest.mark.parametrize("launcher", ["ssh", "pdsh", "slurm", "openmpi", "mpich"]),
]
AWKWARD = st.sampled_from([*(bytes([c]) for c in b" '\"\\$`%,=\n-~*;"), b"%n", b"$HOME", b"@nl@"])
TEXTS = st.lists(AWKWARD | st.binary(max_size=12)).map(
    lambda pieces: os.fsdecode(b"".join(pieces).replace(b"\0", b""))
)


@pytest.fixture
def run(run_with_slurm, launcher):
    need_program("mpirun")
    return lambda *words, **options: run_with_slurm(f"--launcher={launcher}", *words, **options)


def test_training_runs_on_three_uneven_hosts(box, run):
    job = run(
        "--preload=torch,torch._dynamo",
        "--env=OMP_NUM_THREADS=1",
        "--enable_each_rank_log=d",
        "--tee",
        TRAIN,
        "--steps=20",
    )
    assert job.wait() == 0
    assert "node1: [default0]:world of 4" in job.out and "step 20 loss 2.78" in job.out
    assert len(list(box.path.glob("d/*.log"))) == 4


@settings(
    max_examples=4,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(arguments=st.lists(TEXTS, min_size=20, max_size=20))
def test_arbitrary_arguments_and_values_arrive_unchanged(box, run, arguments):
    values = {f"NCCL_V{n}": text for n, text in enumerate([*arguments, "x" * 20_000])}
    env = {**values, "STAYS_HERE": "1", "NCCL_SOCKET_IFNAME": "eth9"}
    job = run("--exclude_env=NCCL_SOCKET_IFNAME", box.script("dump()"), *arguments, env=env)
    assert job.wait() == 0
    seen = box.dumps()
    assert [rank["argv"][1:] for rank in seen.values()] == [
        [f"--local_rank={local}", *arguments] for local in (0, 1, 0, 0)
    ]
    for rank in seen.values():
        assert {name: rank["env"].get(name) for name in values} == values
        assert not {"STAYS_HERE", "NCCL_SOCKET_IFNAME"} & set(rank["env"])
        assert rank["env"]["MASTER_ADDR"] == "10.77.0.1"


def test_failure_stops_every_host_with_its_status_and_whole_lines(box, run):
    source = """
        for _ in range(200): print(str(RANK) * 3000)
        daemon(f"daemon{RANK}")
        await_all()
        if RANK == 2: print("out of tape", file=sys.stderr); sys.exit(3)
        idle()
    """
    job = run(box.script(source))
    assert job.wait() == 3
    assert not processes_in(box)
    hosts = ["node1", "node1", "node2", "node3"]
    lines = [f"{host}: {str(rank) * 3000}" for rank, host in enumerate(hosts)]
    assert sorted(job.out.splitlines()) == sorted(lines * 200)
    assert "rank 2 on node2" in job.report and "out of tape" in job.report
    assert job.report.endswith(
        "  node1: ranks 0-1 stopped when told to\n"
        "  node2: rank 2 failed first\n"
        "  node3: rank 3 stopped when told to\n"
    )


def test_no_value_is_on_a_command_line_and_sigkill_of_both_processes_leaves_nothing(box, run):
    job = run(
        "--env=HF_TOKEN",
        box.script("daemon(f'd{RANK}'); ready(); idle()"),
        env={"HF_TOKEN": "hf_xyzzy"},
    )
    box.ready(4)
    assert not [p for p in processes_in(box) if "hf_xyzzy" in " ".join(p.cmdline())]
    supervisor = job.supervisor
    supervisor.suspend()
    job.signal(signal.SIGKILL)
    supervisor.kill()
    await_nothing_left(box)
