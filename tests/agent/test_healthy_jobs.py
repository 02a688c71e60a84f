"""What would have run under torchrun is not harmed by a default."""

import json
import os
import re
import shutil
import stat
import sys
import textwrap

import pytest

from harness import ROOT, assert_refused, need_torch
from standbys import await_standbys

LOOKS_AT_ITSELF = """
    import json, threading, torch, torch.distributed as dist
    native, dumps = torch._C._distributed_c10d, []
    dump = native._dump_fr_trace_json
    native._dump_fr_trace_json = lambda *args: dumps.append(1) or dump(*args)
    on(signal.SIGPIPE, lambda: mark("piped"))
    dist.init_process_group("gloo")
    dist.barrier()
    def switches():
        ours = sys._current_frames().keys() - {threading.get_ident()}
        return [time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in ours]
    time.sleep(0.5); before = switches()
    for _ in range(20):  # A sampler sleeps for at most 1.5 s.
        if before and before == switches(): time.sleep(0.1)
    signal.raise_signal(signal.SIGPIPE)
    files = [os.readlink(fd) for fd in os.scandir("/proc/self/fd") if os.path.exists(fd)]
    sockets = sum(file.startswith("socket:") for file in files)
    threads = len(os.listdir("/proc/self/task"))
    mark("seen", json.dumps([threads, sockets, before == switches(), len(dumps)]))
    await_mark("end"); dist.destroy_process_group()
    sys.exit(print("dumps", len(dumps)))
"""


@pytest.mark.parametrize("flags", [[], ["--max_restarts=1"], ["--hang_timeout=200"]])
def test_rank_has_one_thread_of_ours_which_sleeps_unless_a_flag_asks(box, flags):
    need_torch((2, 10))
    seen = []
    for more in (["--no_stack_hook"], []):
        job = box.launch(1, LOOKS_AT_ITSELF, *flags, *more)
        seen.append(json.loads(box.read("seen")))
        assert box.marked("piped") and ("stacks alone" in box.run("stacks").out) == bool(more)
        box.mark("end")
        assert job.wait() == 0
        shutil.rmtree(box.path / "marks"), (box.path / "marks").mkdir()
    (threads, sockets, _, _), hooked = seen
    is_sampled = "--hang_timeout=200" in flags
    assert hooked[:3] == [threads + 1, sockets, not is_sampled] and bool(hooked[3]) == is_sampled
    assert is_sampled or job.out == "dumps 1\n"  # for `stacks`


def test_same_failure_is_waited_out_within_the_budget(box):
    job = box.launch(1, "if ATTEMPT < 6: raise ConnectionRefusedError", "--max_restarts=100")
    assert (
        job.wait() == 0
        and "warning: it keeps failing early in the same way: waiting 2 s" in job.err
    )


def test_closing_report_has_the_first_error_too(box):
    job = box.launch(1, "raise EOFError('half') if ATTEMPT else MemoryError", "--max_restarts=2")
    assert job.wait() == 1
    first, last = job.err.rpartition("3 attempts")[2].split("nodelaunch: first failure")
    assert "    MemoryError\n" in first and last.endswith("EOFError: half\n")


@pytest.mark.parametrize("flags", [[], ["--standalone"], ["--nproc_per_node=1", "-m"]])
@pytest.mark.parametrize(
    "words", [["--", "--depth=4"], ["--", "--", "x"], ["x", "--", "y"], ["--"]]
)
def test_bare_dashes_after_the_script_give_torchruns_argv(box, flags, words):
    need_torch()
    from torch.distributed.run import parse_args

    box.script("print(sys.argv[1:])")
    command = [*flags, "train" if "-m" in flags else "train.py", *words]
    expected = f"{parse_args(command).training_script_args}\n"
    assert box.run(*command).out == expected
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    assert box.run("exec", "--", *torchrun, *command).out == expected


def test_pattern_that_never_ends_is_given_up_and_the_others_are_kept(box):
    source = "print('step 120 of the second epoch has an ordinary loss'); print('bad'); idle()"
    job = box.launch(1, source, r"--fail_on=(\S+\s*)+nan", "--fail_on=^bad")
    assert job.wait() == 1 and "is given up" in job.err and '"^bad": "bad"' in job.report


def test_metrics_file_never_replaces_a_device_or_a_link(box):
    os.mkfifo(box.path / "pipe")
    for path in ("pipe", "/dev/stdout"):
        assert_refused(box, box.launch(1, "ready()", f"--metrics_file={path}"), "no regular file")
    (box.path / "link.prom").symlink_to("real.prom")
    assert box.launch(1, "", "--metrics_file=link.prom").wait() == 0
    assert (box.path / "link.prom").is_symlink() and (box.path / "real.prom").read_text()
    assert stat.S_ISFIFO((box.path / "pipe").stat().st_mode)


@pytest.mark.parametrize("number", ["Infinity", "NaN", "-1e999", "1e300"])
def test_record_with_a_number_that_is_no_time_is_passed_over(box, number):
    assert box.launch(1, "print(1)", "--log_dir=logs").wait() == 0
    (path,) = box.path.glob("logs/*/job.jsonl")
    whole, lines = box.run("report", "logs").out, path.read_text().splitlines(keepends=True)
    damaged = [re.sub(r'"time": ?[\d.]+', f'"time": {number}', line) for line in lines]
    assert not set(damaged) & set(lines)
    path.write_text("".join([*lines[:-1], *damaged, lines[-1]]))
    assert box.run("report", "logs").out == f"{whole}  4 lines of the record could not be read\n"


SAVES_LATER = """
    import nodelaunch
    ready(); await_mark("changed")
    from nodelaunch import snapshot
    nodelaunch.heartbeat()
    step, _ = snapshot.load() or (0, None)
    print("from", step)
    snapshot.save(step + 1, "state")
    if ATTEMPT < 2: raise KeyError("shard-0042")
    idle()
"""


@pytest.mark.parametrize("change", ["removed", "upgraded"])
@pytest.mark.parametrize("command", [[], ["run"]])
@pytest.mark.slow
def test_job_outlives_a_change_of_the_package(box, change, command):
    need_torch()
    package = shutil.copytree(ROOT / "nodelaunch", box.path / "site/nodelaunch")
    # The interpreter's own nodelaunch must not stand in for the one that has gone.
    box.write("other/nodelaunch/__init__.py", "raise ImportError('not this one')")
    box.env["PYTHONPATH"] = f"{package.parent}:{box.path}/other"
    flags = ["--nproc=1", "--max_restarts=2", "--snapshot_dir=d", "--log_dir=logs"]
    flags += ["--hang_timeout=15", "--on_event=cat >>told", "--metrics_file=m.prom"]
    job = box.start(*command, *flags, box.script(textwrap.dedent(SAVES_LATER)))
    box.ready(1)
    await_standbys(job)
    for path in package.rglob("*.py"):
        path.write_text("raise ImportError('another version')")
    if change == "removed":
        shutil.rmtree(package)
    box.mark("changed")
    assert job.wait() == 124 and re.findall(r"from (\d)", job.out) == ["0", "1", "2"]
    assert "step 3 is on disk" in job.err and "in idle" in job.err and "ImportError" not in job.err
    assert not box.leftovers()
