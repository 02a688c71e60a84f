"""The sampler never reads torch's table of groups while another thread may be adding to it."""

import ctypes
import gc
import hashlib
import threading
import time
from collections import Counter

import pytest

from nodelaunch.worker.dumpguard import current_frames, wait_until_clear

from harness import need_torch, until


@pytest.fixture
def in_background():
    done, threads = threading.Event(), []

    def start(step):
        def repeat():
            while not done.is_set():
                step()

        threads.append(threading.Thread(target=repeat))
        threads[-1].start()

    yield start
    done.set()
    for thread in threads:
        thread.join()


def test_write_that_follows_the_gil_is_not_seen_half_done(in_background):
    """Torch's own write takes nanoseconds, and cannot be met on demand. This one is longer."""
    table = ctypes.create_string_buffer(1 << 20)
    in_background(lambda: ctypes.memset(table, ord(table[0]) ^ 1, len(table)))
    looks, torn = Counter(), Counter()

    def has_looked_enough():
        for is_guarded in (False, True) * 20:
            time.sleep(0.0001)
            if not is_guarded or wait_until_clear():
                looks[is_guarded] += 1
                torn[is_guarded] += table[4096] != table[-4096]
        return torn[False] >= 40 and looks[True] >= looks[False] / 4

    until(has_looked_enough, "torn reads without the guard")
    assert torn[True] <= 1  # a hypervisor's pause counts as the writer's CPU time


def test_thread_that_stays_in_native_code_does_not_stop_the_samples(in_background):
    """As one does that spins until the GPU is done."""
    started = threading.Event()
    in_background(lambda: (started.set(), hashlib.pbkdf2_hmac("sha256", b"", b"", 1_000_000)))
    started.wait()
    assert until(wait_until_clear)


@pytest.mark.parametrize("collector", [gc.disable, gc.enable])
def test_garbage_collector_is_left_as_it_was(collector):
    collector()
    try:
        assert threading.get_ident() in current_frames()
        assert gc.isenabled() == (collector is gc.enable)
    finally:
        gc.enable()


def test_nothing_is_read_while_the_guard_says_no(box):
    need_torch((2, 10))
    source = """
        import torch, torch.distributed as dist
        native, calls = torch._C._distributed_c10d, []
        dump = native._dump_fr_trace_json
        native._dump_fr_trace_json = lambda whole: calls.append("dump") or dump(whole)
        from _nodelaunch import collectives
        def wait_until_clear():
            calls.append("clear" if os.path.exists(MARKS + "/clear") else "busy")
            return calls[-1] == "clear"
        collectives.wait_until_clear = wait_until_clear
        dist.init_process_group("gloo")
        time.sleep(3); ready()
        while calls.count("dump") < 5: time.sleep(0.01)
        print(*calls)
    """
    job = box.launch(1, source, "--on_straggler=warn")
    box.ready(1)
    assert "stacks alone" in box.run("stacks").out
    box.mark("clear")
    assert job.wait() == 0 and job.out.count("clear dump") == job.out.count("dump") >= 5
    assert job.out.count("busy") > 10
