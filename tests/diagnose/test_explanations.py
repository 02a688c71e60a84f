"""The report names the true cause, with evidence and a next step."""

import signal
import socket
import uuid
from pathlib import Path

import pytest

from nodelaunch.control.lastwords import last_words
from nodelaunch.diagnose.blame import blame
from nodelaunch.system.memory import read_memory
from nodelaunch.system.rank import RankEnd

from harness import need, need_root, need_torch, until, world_info
from machines import put

GLOO = """
    import atexit, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
"""


def failure(box, source, *flags, ranks=1, **options):
    job = box.launch(ranks, source, *flags, **options)
    job.wait()
    return job


@pytest.mark.parametrize("lingers", ["until the victims are gone", "for ever"])
def test_culprit_is_found_when_it_exits_after_its_victims(box, lingers):
    need_torch()
    source = f"""{GLOO}
    await_all()
    def slow_shutdown():
        dist.destroy_process_group()
        for victim in (0, 2):
            while os.path.exists("/proc/" + open(f"{{MARKS}}/ready{{victim}}").read()):
                time.sleep(0.01)
        if {lingers == "for ever"}:
            idle()
    if RANK == 1:
        atexit.register(slow_shutdown)
        raise KeyError("the true cause")
    dist.all_reduce(torch.ones(1))
    """
    job = failure(box, source, ranks=3)
    assert job.status == 1
    assert "rank 1 on" in job.report and "KeyError: 'the true cause'" in job.report
    assert job.report.endswith("ranks 0,2 followed with errors about a lost peer\n")


def test_rank_that_left_too_soon_is_pointed_at(box):
    need_torch()
    job = failure(
        box, GLOO + "    os._exit(0) if RANK else dist.all_reduce(torch.ones(1))", ranks=2
    )
    assert "rank 1 had exited with code 0" in job.report


@pytest.mark.parametrize("has_ended", [True, False])
def test_abort_after_the_scripts_end_is_told_from_one_within_it(box, has_ended):
    """Gloo does this in some runs only, so the rank calls C++'s terminate itself."""
    source = f"""
        import atexit, ctypes
        terminate = ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev
        atexit.register(terminate) if {has_ended} else terminate()
    """
    job = failure(box, source)
    assert job.status == 134
    assert ("destroy_process_group()" in job.report) == has_ended
    assert ("Native code aborted" in job.report) != has_ended


def test_c_stack_of_a_newer_python_leaves_the_python_stack_whole():
    ours = [f'  File "train.py", line {n} in f' for n in range(30)]
    native = ["Current thread's C stack trace (most recent call first):"]
    native += ['  Binary file "/lib/libc.so.6", at +0x3c050 [0x7f87b11da050]'] * 32
    crash = ["Fatal Python error: Segmentation fault", "", "Current thread 0x7f:", *ours]
    assert last_words("\n".join([*crash, "", *native]).encode()).text.splitlines() == crash


def test_error_json_is_used_when_stderr_has_nothing(box):
    need_torch()
    source = """
        from torch.distributed.elastic.multiprocessing.errors import record
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        @record
        def main():
            raise IndexError("only recorded")
        main()
    """
    assert "IndexError: only recorded" in failure(box, source).report


def test_chained_error_is_shown_from_its_root(box):
    source = """
        import traceback
        try: 1 / 0
        except ZeroDivisionError: traceback.print_exc()
        try: {}["root"]
        finally: raise OSError("clean-up")
    """
    report = failure(box, source).report
    assert "KeyError: 'root'" in report and "OSError: clean-up" in report
    assert "ZeroDivisionError" not in report


def test_sigkill_from_elsewhere_is_not_put_down_to_memory(box):
    report = failure(box, "os.kill(os.getpid(), signal.SIGKILL)").report
    assert "Neither nodelaunch nor the kernel's OOM killer sent it" in report


def test_real_oom_kill_is_named_with_its_counter(box):
    need_root()
    own = Path(read_memory().counter)
    need(own.name == "memory.oom_control", "a cgroup v1 memory controller")
    group = own.parent / f"nodelaunch-{uuid.uuid4().hex}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text("200M")
        (group / "memory.swappiness").write_text("0")
        via = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group]
        job = failure(box, "held = b'x' * (400 << 20)", via=via)
    finally:
        group.rmdir()
    assert job.status == 137
    for words in ("rose from 0 to 1", "host RAM, not GPU memory", "limit is 200 MiB"):
        assert words in job.report


def test_cgroup_v2_counters_are_read(tmp_path):
    put(tmp_path, "proc/self/cgroup", "0::/job")
    put(tmp_path, "sys/fs/cgroup/job/memory.events", "max 9\noom 2\noom_kill 3\noom_group_kill 0")
    put(tmp_path, "sys/fs/cgroup/job/memory.max", 4096)
    assert read_memory(str(tmp_path))[:3] == (3, "/sys/fs/cgroup/job/memory.events", 4096)


def test_sigbus_shows_the_room_in_dev_shm(box):
    need_root()
    source = """
        import mmap
        with open("/dev/shm/batch", "w+b") as file:
            file.truncate(4 << 20)
            mmap.mmap(file.fileno(), 0).write(bytes(4 << 20))
    """
    via = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m x /dev/shm && "$@"', "-"]
    job = failure(box, source, via=via)
    assert job.status == 135
    assert "killed by SIGBUS" in job.report and "/dev/shm has 0 B free of 1 MiB" in job.report


@pytest.mark.parametrize(("crash", "status"), [("ctypes.string_at(0)", 139), ("os.abort()", 134)])
def test_native_crash_shows_the_python_stack(box, crash, status):
    source = f"import ctypes\ndef load_shard(): {crash}\nload_shard()"
    job = failure(box, source, via=["prlimit", "--core=0"])
    assert job.status == status
    assert 'train.py", line 3 in load_shard' in job.report and "Native code" in job.report


def test_any_other_signal_is_described(box):
    assert "SIGALRM (Alarm clock)" in failure(box, "signal.raise_signal(signal.SIGALRM)").report


def test_cuda_out_of_memory(box):
    job = failure(box, "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')")
    assert "The GPU's memory ran out" in job.report


def test_port_in_use(box):
    need_torch()
    with socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True) as busy:
        source = f"os.environ['MASTER_PORT'] = '{busy.getsockname()[1]}'"
        job = failure(box, "    " + source + GLOO)
    assert "A port is in use" in job.report and "peer was lost" not in job.report


def test_script_that_rejects_local_rank(box):
    script = box.script("import argparse; argparse.ArgumentParser().parse_args()")
    job = box.run(f"--world_info={world_info({'a': [0]})}", script)
    assert job.status == 2 and "Add --no_local_rank" in job.report


def test_ordinary_error_gets_no_guess(box):
    assert "  > " not in failure(box, "raise ValueError('mine')").report


@pytest.mark.parametrize("mistake", ["master", "gloo"])
def test_loopback_address_given_to_other_nodes(box, cluster, mistake):
    source = """
        import datetime, torch.distributed as dist
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[1])))
        dist.barrier()
    """
    flags = ["--nnodes=2", "--master_port=29511", box.script(source)]
    if mistake == "master":
        jobs = [box.start("--node_rank=1", *flags, 1, via=cluster.on("node2"))]
    else:
        box.env["GLOO_SOCKET_IFNAME"] = "lo"
        flags = ["--master_addr=node1", *flags, 20]
        jobs = [
            box.start(f"--node_rank={n}", *flags, via=cluster.on(f"node{n + 1}")) for n in (0, 1)
        ]
    failed = until(lambda: [job for job in jobs if not job.running], "a failure")[0]
    for job in jobs:
        job.signal(15)
    assert "loopback address" in failed.report


def test_error_that_a_rank_got_over_is_not_the_cause(box):
    source = """
        import traceback
        if RANK == 0:
            await_mark("recovered")
            raise RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer")
        try: 1 / 0
        except ZeroDivisionError: traceback.print_exc()
        for step in range(10): print(step); time.sleep(0.1)
        mark("recovered"); idle()
    """
    report = failure(box, source, ranks=2).report
    assert "rank 0 on" in report and "ZeroDivisionError" not in report


def test_reset_connection_of_the_ranks_own_is_no_lost_peer(box):
    job = failure(box, "raise ConnectionResetError(104, 'Connection reset by peer')")
    assert "ConnectionResetError" in job.report and "peer was lost" not in job.report


def test_error_on_stdout_is_shown_beside_a_warning_on_stderr(box):
    source = "print('harmless', file=sys.stderr); print('FATAL: bad shard'); sys.exit(3)"
    assert "FATAL: bad shard" in failure(box, source).report


def test_long_message_keeps_its_traceback(box):
    report = failure(box, "raise RuntimeError('loading:' + '\\n\\tsize mismatch' * 60)").report
    assert "RuntimeError: loading:" in report and "lines left out" in report


def test_checkpoint_that_fails_during_the_stop_is_reported(box):
    source = """
        on(signal.SIGTERM, lambda: open("/no/folder", "w"))
        await_all()
        sys.exit(3) if RANK else idle()
    """
    report = failure(box, source, ranks=2).report
    assert "rank 0 exited with code 1 when told to stop (FileNotFoundError" in report


@pytest.mark.parametrize(("age", "label"), [(1, ""), (60, "earlier, on stderr:\n")])
def test_old_warning_of_a_killed_rank_is_not_shown_as_its_reason(age, label):
    end = RankEnd(0, 0, "a", 9, -signal.SIGKILL, 100, stderr=b"careful\n", stderr_time=100 - age)
    assert blame([end]).error == f"{label}careful"
