"""DeepSpeed's command line, beside DeepSpeed's own launcher."""

import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from harness import LAUNCHER, ROOT, need, need_program, world_info

PEER_PYTHON = ROOT / ".venv-peers/bin/python"
AWKWARD = ["two words", "--a 1 --b", "it's", '5" disk', '{"k": [1, 2]}', "", "$HOME", "-q", "a\nb"]
EVEN = world_info({"boxa": [0, 1], "boxb": [2, 5]})
UNEVEN = world_info({"boxa": [0, 1], "boxb": [0, 1, 2], "boxc": [0, 1, 2]})
# The documented additions: torchrun's variables, and our own.
ADDED = re.compile(
    r"(GROUP|ROLE|TORCHELASTIC|NODELAUNCH)_\w+|LOCAL_WORLD_SIZE|TORCH_NCCL_ASYNC_ERROR_HANDLING"
    r"|OMP_NUM_THREADS|PYTHONFAULTHANDLER"
)
# What leaks into DeepSpeed's ranks because its launcher imports torch.
LEAKED = re.compile(r"KMP_\w+|PYTORCH_NVML_BASED_CUDA_CHECK|TORCHINDUCTOR_CACHE_DIR|TRITON_\w+")


def both(box, *words):
    need((ROOT / ".venv-peers/bin/deepspeed").exists(), "DeepSpeed (scripts/setup peers)")
    box.script("dump()")
    box.write("program", f'#!/bin/sh\nexec {sys.executable} train.py "$@"\n', 0o755)
    seen = []
    for launcher in (LAUNCHER, [PEER_PYTHON, "-m", "deepspeed.launcher.launch"]):
        assert box.spawn([*launcher, *words], env={"DS_ACCELERATOR": "cpu"}).wait() == 0
        seen.append(box.dumps())
    return seen


@pytest.mark.parametrize(
    "words",
    [
        ["--node_rank=1", "--master_addr=boxa", "--master_port=12345", "train.py", *AWKWARD],
        ["--node_rank", "1", "--module", "train", "--lr", "1"],
        ["--node_rank=1", "--no_python", "--no_local_rank", "./program", "x"],
    ],
    ids=["script", "module", "program"],
)
def test_ranks_get_what_deepspeed_gives_them(box, words):
    ours, theirs = both(box, f"--world_info={EVEN}", *words)
    assert list(ours) == list(theirs) == [2, 3]
    for rank, expected in theirs.items():
        assert ours[rank]["argv"] == expected["argv"]
        differing = {name for name, _ in ours[rank]["env"].items() ^ expected["env"].items()}
        unexplained = {n for n in differing if not ADDED.fullmatch(n) and not LEAKED.fullmatch(n)}
        assert not unexplained
        assert not {n for n in differing if ADDED.fullmatch(n)} & set(expected["env"])


def test_local_ranks_of_uneven_nodes_are_in_order_unlike_deepspeeds(box):
    ours, theirs = both(box, f"--world_info={UNEVEN}", "--node_rank=1", "train.py")
    assert list(ours) == list(theirs) == [2, 3, 4]
    assert [seen["env"]["LOCAL_RANK"] for seen in ours.values()] == ["0", "1", "2"]
    assert [seen["env"]["LOCAL_RANK"] for seen in theirs.values()] == ["2", "0", "1"]
    for name in ("WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "CUDA_VISIBLE_DEVICES"):
        assert ours[2]["env"][name] == theirs[2]["env"][name]


def test_binding_through_numactl_matches_deepspeeds(box):
    need_program("numactl")
    cpu = str(min(os.sched_getaffinity(0)))
    world = world_info({"boxa": [0], "boxb": [0]})
    flags = ["--node_rank=1", "--bind_cores_to_rank", "--bind_core_list", cpu]
    ours, theirs = both(box, f"--world_info={world}", *flags, "train.py")
    assert ours[1]["cpus"] == theirs[1]["cpus"] == [int(cpu)]
    assert ours[1]["env"]["OMP_NUM_THREADS"] == theirs[1]["env"]["OMP_NUM_THREADS"] == "1"


def test_arguments_and_environment_arrive_byte_for_byte(box):
    binary = os.fsdecode(b"\xff\xfe caf\xc3\xa9")
    env = {"A": "48(x2)", "B": "two\nlines", "C": binary, "odd-name": "", "LANG": "C"}
    env |= {"LC_ALL": None, "LC_CTYPE": None}
    job = box.run("--no_python", "cat", "/proc/self/environ", env=env)
    received = dict(entry.split("=", 1) for entry in os.fsdecode(job.raw).split("\0")[:-1])
    assert {name: received.get(name) for name in env} == env
    assert box.run(box.script("dump()"), *AWKWARD, binary, "--help", "--").status == 0
    assert box.dumps()[0]["argv"][1:] == [*AWKWARD, binary, "--help", "--"]


def test_console_script_does_the_same(box):
    command = [Path(sys.executable).with_name("nodelaunch"), "--nproc-per-node=2"]
    assert box.spawn([*command, box.script("dump()")]).wait() == 0
    assert list(box.dumps()) == [0, 1]


@pytest.mark.parametrize(("visible", "ranks"), [("0,2", 2), ("GPU-1a2b3c4d", 1), ("", 1)])
def test_visible_gpus_set_the_count(box, visible, ranks):
    job = box.run(box.script("dump()"), env={"CUDA_VISIBLE_DEVICES": visible})
    assert [seen["env"]["CUDA_VISIBLE_DEVICES"] for seen in box.dumps().values()] == [
        visible
    ] * ranks
    assert "GPU" in job.err


def test_simultaneous_jobs_get_different_free_ports(box):
    script = box.script("mark(sys.argv[-1], os.environ['MASTER_PORT']); await_mark('go')")
    jobs = [box.start(f"--world_info={world_info({'a': [0]})}", script, n) for n in range(4)]
    ports = {int(box.read(str(n))) for n in range(4)}
    assert len(ports) == 4
    socket.create_server(("", max(ports - {29500}))).close()
    box.mark("go")
    assert [job.wait() for job in jobs] == [0] * 4


def test_inherited_agent_store_setting_is_overwritten(box):
    box.run(box.script("dump()"), env={"TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert box.dumps()[0]["env"]["TORCHELASTIC_USE_AGENT_STORE"] == "False"


def test_save_pid_holds_the_pid_that_stops_the_job(box):
    path = Path(f"/tmp/{os.getpid()}.deepspeed")
    job = box.launch(1, "ready(); idle()", "--save_pid", os.getpid())
    box.ready(1)
    assert path.read_text() == str(job.pid)
    second = box.run("--save_pid", os.getpid(), "train.py")
    assert second.status == 2 and path.exists()
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert job.out == f"launcher pid: {job.pid}\n"
    assert not path.exists()


def test_each_rank_log_takes_both_streams_off_the_console(box):
    script = box.script("print('out', RANK); print('err', RANK, file=sys.stderr)")
    job = box.run(f"--world_info={EVEN}", "--node_rank=1", "--enable_each_rank_log=a/b", script)
    assert job.status == 0 and job.out == "" and "err 2" not in job.err
    logs = sorted((box.path / "a/b").iterdir())
    assert [re.sub(r"^\d{14}", "", log.name) for log in logs] == ["_rank2.log", "_rank3.log"]
    assert sorted(logs[0].read_text().splitlines()) == ["err 2", "out 2"]
    assert "out 0" in box.run("--enable_each_rank_log=None", script).out


def test_nccl_settings_are_logged_unless_quiet(box):
    env = {"NCCL_DEBUG": "WARN", "NCCL_PLUGIN_TOKEN": "hunter2hunter2"}
    script = box.script("")
    said = box.run(script, env=env).err
    assert "NCCL_DEBUG=WARN" in said and "hunter2" not in said
    assert box.run("-q", script, env=env).err == ""
