"""torchrun's command line, beside the real torchrun."""

import re
import signal
import sys

import pytest

from harness import LAUNCHER, PEER_TORCH, assert_refused, free_port, need_torch

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# The documented differences.
DIFFERENT = re.compile(
    r"LOCAL_SIZE|CROSS_\w+|NODELAUNCH_\w+|PYTHONFAULTHANDLER"
    r"|TORCHELASTIC_(ERROR_FILE|USE_AGENT_STORE|SIGNALS_TO_HANDLE)|KMP_\w+"
)
CHOSEN = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}


def compare(box, command_lines, env=None, chosen=CHOSEN):
    need_torch(PEER_TORCH)
    box.script("dump()")
    seen = []
    for launcher in (LAUNCHER, TORCHRUN):
        jobs = [box.spawn([*launcher, *words], env=env) for words in command_lines]
        assert [job.wait() for job in jobs] == [0] * len(jobs)
        seen.append(box.dumps())
    ours, theirs = seen
    assert list(ours) == list(theirs) != []
    for rank, expected in theirs.items():
        assert ours[rank]["argv"] == expected["argv"]
        differing = {name for name, _ in ours[rank]["env"].items() ^ expected["env"].items()}
        assert not {name for name in differing if not DIFFERENT.fullmatch(name)} - chosen
    return ours


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (
            ["--standalone", "--nproc-per-node=2", "--role=r", "train.py", "x${local_rank}", "-t"],
            {},
        ),
        (
            ["--nproc_per_node=2", "--virtual-local-rank", "-m", "train"],
            {"CUDA_VISIBLE_DEVICES": "3,5"},
        ),
        (["train.py"], {"PET_NPROC_PER_NODE": "3", "PET_ROLE": "pet", "OMP_NUM_THREADS": "2"}),
        (["--nnodes=1", "--run-path", "--no-python", "train.py", "a b"], {"PYTHONPATH": "."}),
    ],
    ids=["standalone", "virtual", "PET", "run-path"],
)
def test_ranks_get_what_torchrun_gives_them(box, words, env):
    compare(box, [words], env)


def test_static_job_on_two_nodes(box):
    port = free_port()
    common = [
        "--nnodes=2",
        "--nproc_per_node=2",
        "--master_addr=localhost",
        f"--master_port={port}",
    ]
    lines = [[*common, f"--node_rank={node}", "train.py"] for node in (0, 1)]
    assert list(compare(box, lines, chosen=set())) == [0, 1, 2, 3]


def test_python_exec_names_the_interpreter(box):
    wrapper = box.write("python", '#!/bin/sh\necho "wrapped $*"\n', 0o755)
    box.script("")
    assert box.run("train.py", env={"PYTHON_EXEC": wrapper}).out == "wrapped -u train.py\n"


def test_flag_wins_over_its_variable_and_a_bad_variable_is_named(box):
    script = box.script("dump()")
    assert_refused(box, box.start(script, env={"PET_NNODES": "many"}), "PET_NNODES", '"many"')
    box.run("--nproc_per_node=1", script, env={"PET_NPROC_PER_NODE": "5"})
    assert list(box.dumps()) == [0]


def test_static_endpoint_names_the_master(box):
    box.run("--nnodes=2", "--node_rank=1", "--rdzv_endpoint=[::1]:1234", box.script("dump()"))
    env = box.dumps()[1]["env"]
    assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("::1", "1234")


def test_flag_with_no_effect_is_said_to_have_none(box):
    job = box.run("--monitor-interval=5", "--start-method=fork", box.script(""))
    assert job.status == 0
    assert "--monitor_interval has no effect" in job.err and "--start_method has no" in job.err


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--event-log-handler=console"], "use --log_dir"),
        (["--nproc-per-node=xpu"], "expected a number"),
        (["--standalone", "--nnodes=2"], "--nnodes allows 2"),
        (["--nnodes=2", "--node-rank=2"], "expected 0 to 1"),
        (["--nnodes=3:2"], "MIN no larger than MAX"),
        (["--numa-binding=node", "--bind_cores_to_rank"], "two ways to bind"),
        (["--signals-to-handle=SIGKILL"], "can be forwarded"),
    ],
)
def test_flag_that_cannot_be_honoured_is_refused(box, flags, phrase):
    assert_refused(box, box.start(*flags, box.script("ready()")), phrase)


def test_signals_to_handle_are_forwarded_and_stop_the_job(box):
    source = "on(signal.SIGUSR1, lambda: mark('warned')); ready(); idle()"
    job = box.launch(1, source, "--signals-to-handle=SIGTERM,SIGUSR1", "--shutdown-timeout=3")
    box.ready(1)
    job.signal(signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGUSR1
    assert box.marked("warned")


def test_standalone_ignores_an_operators_variables(box):
    env = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "boxa"}
    assert box.run("--standalone", box.script("dump()"), env=env).status == 0
    assert box.dumps()[0]["env"]["MASTER_ADDR"] == "127.0.0.1"
