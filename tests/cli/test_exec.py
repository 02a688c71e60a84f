"""nodelaunch exec serves the launches of a command that knows nothing of nodelaunch."""

import os
import signal
import sys
from pathlib import Path

import pytest

from harness import FOREVER, ROOT, assert_refused, free_port, need, need_torch

BIN = Path(sys.executable).parent
CRASHES_ONCE = """
    dump()
    if RANK == 1 and not ATTEMPT:
        raise KeyError("shard-0042")
    ATTEMPT or idle()
"""
IN_PROCESS = """
    from torch.distributed import run
    run.run(run.parse_args(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def with_torch(box):
    need_torch()
    box.env["PATH"] = f"{BIN}:{box.env['PATH']}"


@pytest.mark.parametrize(
    "line",
    [
        "torchrun",
        f"{BIN}/torchrun",
        "python -u -m torch.distributed.run",
        "python -m torch.distributed.launch --master_port=$PORT",
        "python tool.py --tee=0:1 --log_dir=logs",
        "PYTHONPATH=/mine torchrun",
    ],
)
def test_launch_is_served_and_nothing_leaks_into_its_ranks(box, line):
    box.script(CRASHES_ONCE), box.script(IN_PROCESS, "tool.py")
    command = ["sh", "-c", f"{line} --max_restarts=0 --nproc_per_node=2 train.py -x; exit $?"]
    job = box.run("exec", "--max_restarts=1", "--", *command, env={"PORT": str(free_port())})
    assert job.status == 0 and "restart 1 of 1" in job.err and "launched nothing" not in job.err
    argv, env = (box_dump := box.dumps()[1])["argv"], box_dump["env"]
    assert argv[-1] == "-x" and ("rank=1" in argv[1]) == ("distributed.launch" in line)
    assert env["PATH"] == box.env["PATH"] and "NODELAUNCH_EXEC" not in env
    assert env.get("PYTHONPATH") == ("/mine" if "mine" in line else box.env.get("PYTHONPATH"))
    assert not box.leftovers() and not os.listdir(box.env["NODELAUNCH_STATE_DIR"])


def test_bare_torchrun_keeps_its_one_rank_and_gives_the_ranks_status(box):
    script = box.script("dump(); sys.exit(7)")
    job = box.run("exec", "torchrun", script, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert job.status == 7 and list(box.dumps()) == [0]


def test_deepspeed_of_another_environment_runs_its_ranks_there(box):
    peers = ROOT / ".venv-peers/bin"
    need((peers / "deepspeed").exists(), "DeepSpeed: scripts/setup peers")
    script = box.script("dump(); print(sys.executable)")
    job = box.run("exec", "--", peers / "deepspeed", "--num_gpus=2", script)
    assert job.status == 0 and "nodelaunch: starting ranks 0-1" in job.err
    assert box.dumps()[1]["argv"][1:] == ["--local_rank=1"] and job.out.count(".venv-peers") == 2


@pytest.mark.slow
def test_elastic_launch_returns_its_results_and_raises_torchs_error(box):
    source = """
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher import LaunchConfig, elastic_launch
        mark(f"top{RANK}")
        def share(total):
            return total // int(RANK != 1 or total < 9)
        if __name__ == "__main__":
            config = LaunchConfig(1, 1, 2, rdzv_backend="c10d", max_restarts=0)
            print(elastic_launch(config, share)(8))
            try:
                elastic_launch(config, share)(9)
            except ChildFailedError as error:
                print(error.get_first_failure()[0])
                raise
    """
    job = box.run("exec", "--", sys.executable, box.script(source))
    assert job.status == 1 and job.out == "{0: 8, 1: 8}\n1\n" and box.marked("top1")
    assert job.err.splitlines()[-1].strip().startswith("ZeroDivisionError")


def test_accelerate_launch_recovers_from_a_crash(box):
    need((BIN / "accelerate").exists(), "accelerate")
    source = """
        import accelerate, torch
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.wait_for_everyone()
        if RANK == 1 and not ATTEMPT:
            raise KeyError("shard-0042")
        print("sum", int(accelerator.reduce(torch.tensor(RANK + 1.0))))
        accelerator.end_training()
    """
    command = ["accelerate", "launch", "--multi_gpu", "--num_processes=2"]
    command += [f"--main_process_port={free_port()}", box.script(source)]
    job = box.run("exec", "--", *command, env={"NODELAUNCH_MAX_RESTARTS": "1"})
    assert job.status == 0 and job.out == "sum 3\n" * 2
    assert "KeyError: 'shard-0042'" in job.report and not box.leftovers()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("line", ["torchrun", "python tool.py"])
def test_signals_reach_ranks_behind_a_shell(box, line, signum):
    source = """
        on(signal.SIGUSR1, lambda: mark("usr1"))
        for signum in (signal.SIGTERM, signal.SIGINT):
            on(signum, lambda: (time.sleep(0.3), mark("saved"), sys.exit()))
        daemon("daemon"), ready(), idle()
    """
    box.script(source), box.script(IN_PROCESS, "tool.py")
    command = ["sh", "-c", f"{line} train.py; touch marks/went_on"]
    job = box.start("exec", "--grace", FOREVER, "--", *command)
    box.ready(1)
    job.signal(signal.SIGUSR1)
    box.read("usr1")
    job.signal(signum)
    if signum == signal.SIGKILL:
        box.read("saved")
        box.await_nothing_left()
    else:
        assert job.wait() == 128 + signum and not box.leftovers()
    assert box.marked("saved") and not box.marked("went_on")


def test_launch_in_the_background_is_waited_for_and_the_rest_is_stopped(box):
    box.script("ready(); time.sleep(1); mark('done')")
    line = "sleep 280 & torchrun train.py & until [ -e marks/ready0 ]; do sleep 0.01; done"
    assert box.run("exec", "--linger=0", "--", "sh", "-c", line).status == 0
    assert box.marked("done") and not box.leftovers()


def test_one_launch_does_not_end_another_and_execs_flags_overrule_both(box):
    box.script("ready(); await_mark('first_has_ended')"), box.script("await_mark('ready0')", "b.py")
    line = "torchrun --nnodes=2 train.py & torchrun b.py; touch marks/first_has_ended; wait $!"
    assert box.run("exec", "--standalone", "--", "sh", "-c", line).status == 0


def test_ctrl_c_ends_a_shells_loop_and_paths_start_where_they_were_typed(box):
    box.script("print('up'); idle()")
    line = "cd marks; for run in 1 2; do touch $run; torchrun ../train.py; done"
    job = box.start("exec", "--log_dir=logs", "--", "bash", "-c", line)
    job.await_text("up\n")
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait() == 130 and not box.marked("2") and (box.path / "logs").is_dir()


def test_command_that_launches_nothing_is_told_so_and_runs_as_it_would(box):
    box.write("site/sitecustomize.py", "print('theirs')")
    code = "import sys; print('hook' in str(sys.path)); sys.exit(3)"
    job = box.run("exec", "--", sys.executable, "-c", code, env={"PYTHONPATH": "site"})
    assert (job.status, job.out) == (
        3,
        "theirs\n" * 2 + "False\n",
    ) and "launched nothing" in job.err


def test_nothing_starts_in_a_dry_run_or_after_a_mistake(box):
    assert_refused(box, box.start("exec", "--dry_run", "touch", "marks/x"), "would", status=0)
    assert_refused(box, box.start("exec", "--"), "no command")
    assert_refused(box, box.start("exec", "--", "no-such"), "no program", status=127)
    assert_refused(box, box.start("exec", "--max_restart=x", "touch", "marks/x"), "max_restarts")
    assert_refused(box, box.start("exec", "--", "torchrun x.py"), "sh -c", status=127)
    assert_refused(box, box.start("exec", box.write("a.sh", "true", 0o755)), "#!", status=126)
