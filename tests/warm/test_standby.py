"""Standbys come, wait and go without the job noticing."""

import os
import shlex
import shutil
import signal
import uuid
from pathlib import Path

import pytest

from nodelaunch.system.memory import read_headroom, read_memory

from harness import LAUNCHER, NOBODY, TRAIN, alive, need, need_root, need_torch, until
from machines import put, write_sysroot
from standbys import FAILS_ONCE, PORTRAIT, await_standbys, events, install, restart, standbys
from terminal import Terminal

FLAGS = ("--max_restarts=1", "--log_dir=logs")
SAYS = "import peft" + FAILS_ONCE + "print('early' if peft.EARLY else 'late')"
THREADED = "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"


def portraits(box, command, **options):
    """Of the second attempt's ranks: promoted, and then cold."""
    install(box, peft=THREADED + "; os.environ['SET_BY_LIB'] = '1'")
    box.script("import peft" + FAILS_ONCE + "mark('early', peft.EARLY)" + PORTRAIT)
    seen = []
    for flags in ([], ["--no_standby"]):
        with open(box.write("input", "typed")) as stdin:
            launcher = [*command[0], "--nproc=2", "--rdzv_id=x", "--max_restarts=1", *flags]
            job = box.spawn([*launcher, *command[1]], stdin=stdin, **options)
        if flags:
            box.mark("fail")
        else:
            restart(box, job)
        assert job.wait() == 0 and box.read("early") == str(not flags)
        seen.append(sorted(job.out.splitlines()))
    return seen


@pytest.mark.parametrize(
    "words",
    [
        ["train.py", "a b", "${local_rank}"],
        ["-m", "train", "-x"],
        ["--bind_cores_to_rank", "train.py"],
        ["--virtual_local_rank", "train.py"],
        ["--preload=decimal", "train.py"],
    ],
    ids=["script", "module", "bound", "virtual", "forked"],
)
def test_promoted_rank_looks_like_a_cold_one(box, words):
    promoted, cold = portraits(box, (LAUNCHER, words))
    assert promoted == cold and len(cold) == 4 and "".join(cold).count("typed") == 1


def test_ordinary_user_gets_the_priority_back_in_every_thread(public):
    launcher = ["nice", "-n3", "/usr/bin/python3", "-m", "nodelaunch"]
    promoted, cold = portraits(public, (launcher, ["train.py"]), **NOBODY)
    assert promoted == cold and '"priority": [[0, ' in promoted[-1]


def test_standby_yields_holds_its_output_and_runs_no_code_of_the_users(box):
    install(box, peft=THREADED + "; print('importing')")
    box.write("mine.py", "import peft; print('mine')")
    job = box.launch(1, "print('script'); import mine" + FAILS_ONCE, *FLAGS)
    await_standbys(job)
    (standby,) = standbys(box)
    assert [os.sched_getscheduler(t.id) for t in standby.threads()] == [os.SCHED_BATCH] * 2
    assert Path(f"/proc/{standby.pid}/oom_score_adj").read_text() == "1000\n"
    assert job.out.split() == ["script", "importing", "mine"]
    restart(box, job)
    assert job.out.split()[3:] == ["importing", "script", "mine"]
    assert events(box, "start")[-1] | {"pid": standby.pid, "warm": True} == events(box, "start")[-1]


@pytest.mark.parametrize("missing", ["no_such_module", "torchao.no_such_module"])
def test_rank_that_keeps_asking_for_a_missing_module_gets_its_standby(box, missing):
    install(box, peft="")
    asks = f"""
import contextlib, threading
def ask():
    while True:
        with contextlib.suppress(ImportError): import {missing}
        time.sleep(0.01)
threading.Thread(target=ask, daemon=True).start()
"""
    job = box.launch(1, "import peft" + asks + SAYS, *FLAGS)
    restart(box, job)
    assert job.out.split() == ["early"]


def test_each_restart_promotes_a_standby_and_starts_the_next(box):
    install(box, peft="")
    source = "import peft; print(peft.EARLY); await_mark(f'fail{ATTEMPT}'); sys.exit(ATTEMPT < 2)"
    job = box.launch(1, source, "--max_restarts=2")
    for attempt in range(3):
        await_standbys(job, attempt + 1)
        box.mark(f"fail{attempt}")
    assert job.wait() == 0 and job.out.split() == ["False", "True", "True"]
    assert not box.leftovers()


@pytest.mark.parametrize("flags", [["--max_restarts=0"], ["--no_standby"], ["--no_stack_hook"]])
def test_without_standbys_no_import_is_recorded(box, flags):
    source = "print([name for name in sys.modules if 'nodelaunch.importlog' in name])"
    assert box.run("--max_restarts=1", *flags, box.script(source)).out == "[]\n"
    assert box.run("--max_restarts=1", "train.py").out != "[]\n"


def test_users_modules_with_the_names_of_pythons_own_are_not_hidden(box):
    names = ("json", "socket", "select", "enum", "typing")
    for name in names:
        box.write(f"code/{name}.py", "MINE = True")
    source = f"""
        import os, sys, time
        assert all(__import__(name).MINE for name in {names})
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(0.01)
            os.path.exists("marks/fail") and sys.exit(1)
    """
    script = box.write("code/train.py", source)
    restart(box, box.start("--max_restarts=1", script))


def test_failure_during_the_standbys_imports_uses_what_is_warm(box):
    slow = "if EARLY:\n open('marks/importing', 'w')\n while not os.path.exists('marks/go'): pass"
    install(box, peft=slow, trl="")
    job = box.launch(1, "import peft, trl" + FAILS_ONCE + "print(peft.EARLY, trl.EARLY)", *FLAGS)
    box.read("importing")
    box.mark("fail")
    until(lambda: len(events(box, "start")) == 2, "the restart, which must not wait")
    box.mark("go")
    assert job.wait() == 0 and job.out == "True False\n"


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGUSR1, signal.SIGINT])
def test_dead_standby_is_replaced_and_is_no_failure(box, signum):
    install(box, peft="")
    job = box.launch(1, SAYS, *FLAGS)
    await_standbys(job)
    standbys(box)[0].send_signal(signum)
    await_standbys(job, 2)
    assert "another takes its place" in job.err and "restart" not in job.err
    assert restart(box, job).out == "early\n"


def test_standby_that_dies_as_it_is_promoted_costs_no_restart(box):
    waits = "if EARLY:\n open('marks/in', 'w')\n while not os.path.exists('marks/go'): pass\n"
    install(box, peft=waits + " os.abort()")
    job = box.launch(1, SAYS, *FLAGS)
    box.read("in")
    box.mark("fail")
    until(lambda: len(events(box, "start")) == 2)
    box.mark("go")
    assert job.wait() == 0 and job.out == "late\n"


def test_stopped_standby_is_not_waited_for(box):
    install(box, peft="")
    job = box.launch(1, SAYS, *FLAGS)
    await_standbys(job)
    (standby,) = standbys(box)
    standby.suspend()
    until(lambda: standby.status() == "stopped")
    assert restart(box, job).out == "late\n" and not box.leftovers()


def test_held_output_is_no_progress(box):
    install(box, peft="EARLY and print('importing')")
    flags = ["--first_progress_timeout=8", "--hang_timeout=200"]
    job = box.launch(
        1, "import peft; ATTEMPT or print('up')" + FAILS_ONCE + "idle()", *FLAGS, *flags
    )
    await_standbys(job)
    box.mark("fail")
    assert job.wait() == 124 and "importing" in job.out and "any progress" in job.err


@pytest.mark.parametrize("victim", ["front", "supervisor", "nobody"])
def test_standbys_die_with_the_job(box, victim):
    install(box, peft="import tempfile; kept = tempfile.TemporaryDirectory(dir='scratch')")
    (box.path / "scratch").mkdir()
    job = box.launch(2, "import peft; await_mark('end')", *FLAGS)
    await_standbys(job)
    waiting = standbys(box)
    if victim == "nobody":
        box.mark("end")
        assert job.wait() == 0 and not any(map(alive, waiting))
        assert not list(box.path.glob("scratch/*"))
    else:
        (job.process if victim == "front" else job.supervisor).kill()
    box.await_nothing_left()


def test_promoted_rank_has_the_terminal(box):
    install(box, peft="TTY = sys.stdout.isatty()")
    box.script("import peft" + FAILS_ONCE + "print('got', input('say: '), peft.EARLY, peft.TTY)")
    with Terminal(box) as terminal:
        terminal.type(f"{shlex.join(LAUNCHER)} --max_restarts=1 train.py\n")
        terminal.expect(" ready, in ")
        box.mark("fail")
        terminal.expect("say: ")
        terminal.type("word\n")
        terminal.expect("got word True True")


@pytest.fixture
def memory_limit():
    need_root()
    own = Path(read_memory().counter)
    need(own.name == "memory.oom_control", "a cgroup v1 memory controller")
    group = own.parent / f"nodelaunch-{uuid.uuid4().hex}"
    (group / "task").mkdir(parents=True)  # the limit is a level up, as under Slurm
    (group / "memory.limit_in_bytes").write_text("300M")
    (group / "task/memory.swappiness").write_text("0")
    yield ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group / "task"]
    until(lambda: not (group / "task/cgroup.procs").read_text())
    (group / "task").rmdir()
    group.rmdir()


def test_no_standby_starts_while_memory_is_short(memory_limit, box):
    install(box, peft="held = b'x' * (160 << 20); import trl", trl="")
    job = box.launch(1, SAYS, *FLAGS, via=memory_limit)
    job.await_text("no standbys while memory is short")
    assert len(job.supervisor.children()) == 1
    box.mark("fail")
    assert job.wait() == 0 and job.out == "late\n"


def test_oom_killer_takes_the_standby_first_and_no_rank_is_blamed_on_it(memory_limit, box):
    install(box, peft="held = b'x' * (80 << 20)")
    source = """
        import peft
        if not ATTEMPT:
            await_mark("grow")
            more = b"x" * (150 << 20)
            ready()
            await_mark("fail")
            os.kill(os.getpid(), 9)
    """
    job = box.launch(1, source, *FLAGS, via=memory_limit)
    await_standbys(job)
    (standby,) = standbys(box)
    box.mark("grow")
    box.ready(1)
    until(lambda: not alive(standby))
    box.mark("fail")
    assert job.wait() == 0 and "nor the kernel's OOM killer" in job.report


def test_standby_gives_way_to_a_snapshot(box):
    need_torch()
    write_sysroot(box.path / "root")
    box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 900000 kB\n")
    source = """
        import torch; from nodelaunch import snapshot
        await_mark("save"); snapshot.save(1, torch.ones(1 << 22)); ready(); await_mark("end")
    """
    job = box.launch(1, source, *FLAGS, env={"NODELAUNCH_SYSROOT": "root"})
    await_standbys(job)
    (standby,) = standbys(box)
    box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 110000 kB\n")
    box.mark("save")
    job.await_text("which snapshots need")
    box.ready(1)
    until(lambda: not alive(standby))
    box.mark("end")
    assert job.wait() == 0 and "restart" not in job.err


def test_headroom_is_the_least_of_the_machine_and_every_cgroup_level(tmp_path):
    put(tmp_path, "proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 600 kB")
    assert read_headroom(str(tmp_path)) == 500 << 10
    put(tmp_path, "proc/self/cgroup", "0::/job/task")
    for group, limit in (("job", 5000), ("job/task", "max")):
        put(tmp_path, f"sys/fs/cgroup/{group}/memory.max", limit)
        put(tmp_path, f"sys/fs/cgroup/{group}/memory.current", 4900)
        put(tmp_path, f"sys/fs/cgroup/{group}/memory.stat", "anon 9\ninactive_file 700")
    assert read_headroom(str(tmp_path)) == 100 + 700 - 500


@pytest.mark.slow
def test_promoted_torch_ranks_have_their_threads_random_streams_and_loaders(box):
    need_torch()
    source = f"""
import json, random
early = "torch" in sys.modules
os.environ["OMP_NUM_THREADS"] = "2"
import numpy, torch
if __name__ == "__main__":
    unseeded = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    if not torch.__version__.startswith("1."):
        import torch._dynamo
    seeded = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    loader = torch.utils.data.DataLoader(range(9), num_workers=1)
    seen = [early, unseeded, seeded, torch.get_num_threads(), sum(map(int, loader))]
    mark(f"dump{{2 * ATTEMPT + RANK}}", json.dumps(seen))
    {FAILS_ONCE.strip()}
    """
    restart(box, box.launch(2, source, *FLAGS))
    seen = list(box.dumps().values())
    assert [rank[0] for rank in seen] == [False, False, True, True]
    assert len({number for rank in seen for number in rank[1]}) == 12
    assert all(rank[2:] == [seen[0][2], 2, 36] for rank in seen)


def test_promoted_training_ends_with_the_weights_of_an_undisturbed_run(box):
    need_torch()
    source = f"""
        import runpy, torch
        step = torch.optim.AdamW.step
        def held_up(self, count=[0]):
            count[0] += 1
            if count[0] == 30 and not ATTEMPT and os.environ.get("DISTURBED"):
                ready()
                idle()
            return step(self)
        script = runpy.run_path({TRAIN!r})
        torch.optim.AdamW.step = held_up
        sys.exit(script["main"]())
    """
    words = ["--nproc=2", *FLAGS, "--restart_grace=0.1", box.script(source), "--steps=40"]
    calm = box.run(*words)
    shutil.rmtree(box.path / "logs")
    job = box.start(*words, "--checkpoint=lm.pt", env={"DISTURBED": "1"})
    ranks = box.ready(2)
    await_standbys(job)
    os.kill(ranks[1], signal.SIGKILL)
    assert job.wait() == 0 and "from step 20" in job.out and "cold" not in job.err
    assert job.out.splitlines()[-1] == calm.out.splitlines()[-1]
    assert events(box, "recovery")[0]["warm_ranks"] == 2
