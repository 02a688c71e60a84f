"""A rank fails: the rest stop, its status comes back, and the last lines say why."""

import signal
import socket

import pytest

from harness import FOREVER, need_torch


def test_success_is_status_zero(box, both_modes):
    job = box.launch(3, "print('hello from', RANK)")
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == [f"hello from {rank}" for rank in range(3)]


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ("sys.exit(3)", 3, "exited with code 3"),
        ("raise ValueError('bad shard')", 1, "ValueError: bad shard"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "was killed by SIGTERM"),
    ],
)
def test_failed_rank_stops_the_rest_and_is_named(box, both_modes, failure, status, words):
    job = box.launch(3, f"await_all()\nif RANK == 1: {failure}\nidle()", "--grace", FOREVER)
    assert job.wait() == status
    assert not box.leftovers()
    assert f"rank 1 on {socket.gethostname()} (pid {box.pid('ready1')})" in job.report
    assert words in job.report
    assert "ranks 0,2 stopped when told to" in job.report


def test_status_is_the_first_failure_and_not_the_largest(box):
    source = """
        on(signal.SIGTERM, lambda: sys.exit(9))
        await_all()
        sys.exit(3) if RANK == 1 else idle()
    """
    assert box.launch(3, source).wait() == 3


def test_signal_during_teardown_does_not_replace_the_cause(box):
    source = """
        on(signal.SIGTERM, lambda: (mark("stopping"), await_mark("go"), sys.exit(0)))
        await_all()
        sys.exit(3) if RANK == 1 else idle()
    """
    job = box.launch(2, source)
    box.read("stopping")
    job.signal(signal.SIGTERM)
    box.mark("go")
    assert job.wait() == 3


def test_rank_that_finishes_early_does_not_end_the_job(box):
    source = """
        await_all()
        if RANK == 0:
            while os.path.exists("/proc/" + open(MARKS + "/ready1").read()):
                time.sleep(0.01)
            print("outlived rank 1")
    """
    job = box.launch(2, source)
    assert job.wait() == 0
    assert job.out == "outlived rank 1\n"


def test_report_repeats_the_culprit_and_not_its_victims(box, both_modes):
    need_torch()
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            if RANK == 2:
                raise KeyError("the true cause")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
    """
    job = box.launch(3, source)
    assert job.wait() == 1
    assert "rank 2 on" in job.report and "KeyError: 'the true cause'" in job.report
    assert "gloo" not in job.report


def test_program_that_cannot_be_executed_gives_the_shells_status(box, both_modes):
    program = box.write("broken", "#!/no/such/interpreter\n", 0o755)
    box.flags.clear()
    job = box.run("--no_python", program)
    assert job.status == 127
    assert "check its #! line" in job.report
