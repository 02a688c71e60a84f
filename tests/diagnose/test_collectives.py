"""The Flight Recorder names the rank that holds up the rest."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from nodelaunch.control.collectives import find_culprit
from nodelaunch.control.evidence import Call, Frame, Group, Stack
from nodelaunch.control.news import Answer
from nodelaunch.jobs.targets import Target, request
from nodelaunch.record.requests import Requests
from nodelaunch.system.logs import LogWriter
from nodelaunch.system.loop import Loop
from nodelaunch.system.processes import read_process
from nodelaunch.system.statefolder import LiveJob

from cluster import Cluster
from harness import FAULTS, LAUNCHER, need_torch, until
from standbys import events

WATCHED = ["--preload=torch", "--hang_timeout=4", "--first_progress_timeout=200", "--grace=1"]
GROUP = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"


@pytest.fixture(autouse=True)
def recorder():
    need_torch((2, 10))


@pytest.mark.parametrize(
    ("fault", "layout", "said"),
    [
        ("deadlock", "one", r"never entered all_reduce #11, and is at faults.py:\d+\n"),
        (
            "gil",
            "several",
            "never entered all_reduce #6 of the group of ranks 2-3, .* holds up ranks 0-1",
        ),
        ("chatter", "one", "never entered all_reduce #11"),
        ("swap", "one", "called broadcast where the others called all_reduce #11"),
        ("swap", "several", "called broadcast where rank 3 called all_reduce #6 of the group"),
        ("skip", "several", "called all_gather #6 out of its usual order, which made a deadlock"),
        ("stop", "one", "is stopped by a signal or a tracer, and holds up ranks 0-1,3"),
        ("loader", "one", "never entered .* while its DataLoader worker is at faults.py:29"),
        ("larger", "one", "passed 2,000 x float32 to all_reduce #11 where the others passed 1,000"),
        ("larger", "several", "passed 2,000 x float32 to all_reduce #6 of the group of ranks 2-3"),
        ("smaller", "several", "passed less to all_reduce #6 of the group of ranks 2-3"),
    ],
)
def test_culprit_is_named_in_one_sentence(box, fault, layout, said):
    job = box.run("--nproc=4", "--log_dir=logs", *WATCHED, FAULTS, fault, 2, 5, layout)
    (end,) = events(box, "end")
    assert end["cause"]["rank"] == 2 and re.search(rf"rank 2 on \S+ {said}", job.err)
    assert job.status == (134 if fault in ("larger", "smaller") else 124) and not box.leftovers()


def test_timeout_of_the_victims_is_traced_without_any_flag(box):
    source = """
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        dist.barrier()
        idle() if RANK == 1 else dist.all_reduce(torch.ones(1), group=group)
    """
    job = box.launch(3, source, "--preload=torch")
    assert job.wait() == 1 and re.match(
        r".*: rank 1 on \S+ never entered all_reduce #1", job.report
    )


@pytest.mark.parametrize("mode", ["run", "elastic", "submit"])
@pytest.mark.slow
def test_one_report_for_the_whole_job_live_and_at_its_end(box, mode):
    words = ["--nproc_per_node=2", *WATCHED, "--hang_timeout=20", FAULTS, "deadlock", 3, 5, "one"]
    said = r"rank 3 on node2 never entered all_reduce #11, and is at faults.py"
    with Cluster(2, slurm=mode == "submit") as cluster:
        login = [*cluster.on("login"), *LAUNCHER]
        if mode == "elastic":
            flags = ["--nnodes=2", "--rdzv_backend=c10d", "--rdzv_endpoint=node1", *words]
            jobs = [
                box.start(f"--node_rank={n}", *flags, via=cluster.on(f"node{n + 1}"))
                for n in (0, 1)
            ]
        elif mode == "run":
            jobs = [box.spawn([*login, "run", "--host=node1,node2", *words])]
        else:
            jobs = [box.spawn([*login, "submit", "--nodes=2", "--wait", *words])]
        where = cluster.on("login" if mode == "run" else "node1")
        until(lambda: re.search(said, box.run("stacks", via=where).out) or not jobs[0].running)
        assert jobs[0].running and {job.wait() for job in jobs} == {124}
        assert re.search(said, jobs[0].out + jobs[0].err)


def test_request_for_stacks_that_is_lost_is_made_again(tmp_path):
    job = LiveJob("id", str(tmp_path), "train.py", None, (read_process(os.getpid()),))
    loop, passed_on = Loop(), []
    requests = Requests(SimpleNamespace(loop=loop, writer=LogWriter(loop, None)), passed_on.append)
    requests.listen(job.folder)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(request, Target("id", "", "", live=job), "stacks", "", {}, 25)
        assert loop.run_until(lambda: len(passed_on) == 2, 25)
        requests.answer(Answer(passed_on[1].requests[0].id, "all is well"))
    assert answer.result().text == "all is well"


def test_collectives_keep_a_silent_script_alive(box):
    source = GROUP + "for _ in range(80): time.sleep(0.1); dist.all_reduce(torch.ones(1))"
    assert box.launch(2, source, *WATCHED).wait() == 0


@pytest.mark.parametrize("beaten", ["", "nodelaunch.heartbeat()"])
@pytest.mark.parametrize(
    "wait",
    ["dist.barrier()", "(dist.isend if RANK else dist.irecv)(torch.ones(1), 1 - RANK).wait()"],
)
def test_rank_that_beats_may_keep_the_others_waiting(box, beaten, wait):
    source = GROUP + f"import nodelaunch; dist.barrier(); {beaten}\n"
    source += f"for _ in range(70 * RANK): time.sleep(0.1); nodelaunch.heartbeat()\n{wait}"
    job = box.launch(2, source, *WATCHED, "--hang_timeout=2")
    assert job.wait() == 0 and "hang" not in job.err


def test_rank_that_beats_may_keep_the_others_waiting_for_the_first_group(box):
    source = "import nodelaunch; nodelaunch.heartbeat()\n"
    source += "for _ in range(70 * RANK): time.sleep(0.1); nodelaunch.heartbeat()\n"
    assert box.launch(2, source + GROUP, *WATCHED, "--hang_timeout=2").wait() == 0


def test_without_the_recorder_it_goes_by_stacks_and_says_so(box):
    source = GROUP + "print('started'); idle() if RANK else dist.barrier()"
    job = box.launch(2, source, *WATCHED, env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert job.wait() == 124 and "goes by stacks alone" in job.err and "never" not in job.err


def test_recorder_opens_no_port_says_nothing_and_survives_a_fork(box):
    source = GROUP + "dist.barrier(); ready(); await_mark('fork'); dist.destroy_process_group()\n"
    source += "os.wait() if os.fork() else sys.exit()"
    jobs = []
    for flags in ([], ["--no_stack_hook"]):
        jobs.append(box.launch(1, source, "--quiet", *flags))
        rank = psutil.Process(box.pid("ready0"))
        ports = sum(line.status == "LISTEN" for line in rank.net_connections("inet"))
        if not flags:
            with_hook, (fifo,) = ports, box.path.glob("state/*/0.ask")
            assert fifo.parent.stat().st_mode & 0o077 == 0
            assert "stacks alone" not in box.run("stacks").out
        box.mark("fork")
        assert jobs[-1].wait() == 0
        (box.path / "marks/ready0").unlink(), (box.path / "marks/fork").unlink()
    assert ports == with_hook and not jobs[0].err


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_show_their_stacks_in_one_group(box, method):
    source = f"""
        import multiprocessing
        def simulate(number):
            mark(f"child{{number}}"); idle()
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            children = [context.Process(target=simulate, args=[n]) for n in range(3)]
            [each.start() for each in children], children[0].join()
    """
    job = box.launch(1, source)
    pids = [box.pid(f"child{number}") for number in range(3)]
    shown = until(lambda: "3 child processes of rank 0:" in (out := box.run("stacks").out) and out)
    assert "in simulate" in shown and job.running and all(map(psutil.pid_exists, pids))


def test_py_spy_alone_groups_like_stacks(box):
    box.launch(3, "ready(); idle()", "--no_stack_hook")
    box.ready(3)
    path = f"{sys.prefix}/bin:{box.env['PATH']}"
    until(lambda: "ranks 0-2 are in idle" in box.run("stacks", env={"PATH": path}).out)


def rank(number, *calls, state="S", frames=()):
    """As NCCL records it: these cannot be had from gloo on demand."""
    entered = max((call.number for call in calls), default=0)
    return Stack(
        number, state, frames, host="h", groups=(Group("0", ((0, 3, 1),), entered, calls),)
    )


WAITS = Call(7, "all_reduce", 10, "Float", waited=60)
DONE = Call(6, "all_reduce", 10, "Float")
IN_RECV = (Frame("recv", "/torch/distributed/distributed_c10d.py", 1),)


@pytest.mark.parametrize(
    ("last", "said", "culprit"),
    [
        (rank(2, WAITS), "none finished, which points at the network or a GPU", None),
        (rank(2, WAITS._replace(dtype="BFloat16")), "10 x bfloat16 .* the dtypes differ", 2),
        (rank(2, WAITS._replace(elements=9)), "9 x float32 .* the sizes differ", 2),
        (rank(2, DONE, state="X"), "never entered all_reduce #7, and has exited", 2),
        (rank(2, WAITS, state="T"), "is stopped .* inside all_reduce #7", 2),
        (rank(2, DONE, frames=IN_RECV), "never entered all_reduce #7, and waits in recv", None),
        (rank(2, DONE, Call(0, "recv 2<-1", 1, "Float", 60)), "never entered", None),
    ],
)
def test_findings(last, said, culprit):
    finding = find_culprit([rank(0, WAITS), rank(1, WAITS), last])
    assert re.search(said, finding.text) and finding.rank == culprit


def test_nobody_is_named_on_a_tie_or_after_a_short_wait():
    assert find_culprit([rank(0, WAITS), rank(1, WAITS._replace(name="broadcast"))]).rank is None
    assert find_culprit([rank(0, WAITS), rank(1, DONE), rank(2, DONE)]).rank is None
    assert find_culprit([rank(0, WAITS._replace(waited=0.1)), rank(1, DONE)]) is None
