"""What a rank saves is what it gets back, whenever it is killed."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from snapshotjobs import ONE_IMPORT, writer_of

from harness import NOBODY, ROOT, TRAIN, need, until
from machines import write_sysroot
from standbys import events

START = "import torch; from nodelaunch import snapshot\n"
EVERY_KIND = """
    import collections, random, torch
    from nodelaunch import snapshot

    def make():
        torch.manual_seed(0); random.seed(0)
        names = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64"
        names += " complex64 complex128 float8_e4m3fn float8_e5m2"
        base, tied = torch.rand(6, 5) * 9, torch.rand(3)
        return {
            "dtypes": [base.to(getattr(torch, name)) for name in names.split()],
            "views": (base.t(), base[::2, 1:], base[0].expand(4, 5), base[2, 2], base[:0]),
            "last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "conj": (z := torch.rand(3, dtype=torch.complex64), z.conj()),
            "tied": collections.OrderedDict(a=tied, b=tied.detach()),
            "parameter": torch.nn.Parameter(torch.rand(2)),
            "grad": torch.rand(2, requires_grad=True),
            "sparse": torch.eye(3).to_sparse(),
            "plain": {1: None, "é": [b"\\xff", 2**70, 1.5, {3}], "random": random.getstate()},
            "generator": torch.get_rng_state(),
        }

    def check(state):
        def same(a, b):
            assert type(a) is type(b), (a, b)
            if isinstance(a, torch.Tensor):
                assert (a.dtype, a.layout, a.requires_grad) == (b.dtype, b.layout, b.requires_grad)
                assert torch.equal(*(t.to_dense().to(torch.complex128) for t in (a, b)))
            elif isinstance(a, dict):
                assert list(a) == list(b)
                same(list(a.values()), list(b.values()))
            elif isinstance(a, (list, tuple)):
                [same(x, y) for x, y in zip(a, b, strict=True)]
            else:
                assert a == b
        same(make(), state)
        assert state["tied"]["a"] is state["tied"]["b"]
        assert state["last"].is_contiguous(memory_format=torch.channels_last)
        print("the same")
"""


def test_every_kind_of_state_comes_back_from_memory_from_disk_and_through_torch_alone(box):
    box.write("kinds.py", EVERY_KIND)
    box.script("""
        from kinds import *
        if saved := snapshot.load():
            snapshot.save(8, {}); snapshot.save(9, {"other": torch.ones(999)}) if ATTEMPT else None
            check(saved[1])  # which later saves have not touched
        else:
            snapshot.save(7, make()); sys.exit(1)
    """)
    assert "the same" in box.run("--nproc=1", "--max_restarts=1", "train.py").out
    assert box.run("--nproc=1", "--snapshot_dir=d", "train.py").status == 1
    (path,) = box.path.glob("d/step-000000007-*/rank-0-of-1.pt")
    code = "import sys; from kinds import *; found = torch.load(sys.argv[1], weights_only=True)\n"
    code += "check(found.pop('state')); print(found)"
    alone = box.spawn([sys.executable, "-c", code, path])
    assert alone.wait() == 0 and "{'version': 1, 'step': 7}" in alone.out
    job = box.run("--nproc=1", "--snapshot_dir=d", "train.py")
    assert "the same" in job.out and "snapshot of step 7, from disk" in job.err


def test_objects_of_the_script_generators_and_loader_state_come_back(box):
    source = """
        import numpy, torch
        from nodelaunch import snapshot
        class Loader: pass
        if saved := snapshot.load():
            loader = saved[1]
            assert torch.equal(torch.rand(3, generator=loader.generator), loader.coming)
            assert loader.order.tolist() == [0, 1, 2]
        else:
            loader = Loader()
            loader.generator, loader.order = torch.Generator().manual_seed(5), numpy.arange(3)
            loader.coming = torch.rand(3, generator=torch.Generator().manual_seed(5))
            snapshot.save(numpy.int64(1), loader); sys.exit(1)
    """
    assert box.launch(1, source, "--max_restarts=1").wait() == 0


# No collective, so ranks run ahead of each other. The big tensor makes most kills land in a save.
RANDOM_WALK = """
    import hashlib, torch
    from nodelaunch import snapshot
    def advance(state, step):
        state["weights"].mul_(0.5).add_(torch.rand(64, generator=state["generator"]))
        state["big"][::4096] = step
    def fresh():
        generator = torch.Generator().manual_seed(RANK)
        return {"weights": torch.zeros(64), "generator": generator, "big": torch.zeros(1 << 19)}
    step, state = snapshot.load(weights_only=False) or (0, fresh())
    assert state["big"][::4096].eq(step).all()
    mark(f"resumed-{ATTEMPT}-{RANK}", f"{os.getpid()} {step}")
    last = os.path.exists(MARKS + "/finish") and step + 5
    while not last or step < last:
        advance(state, step := step + 1)
        snapshot.save(step, state)
    calm = fresh()
    for each in range(1, step + 1):
        advance(calm, each)
    assert all(torch.equal(state[name], calm[name]) for name in ("weights", "big"))
    print("bit for bit at", step)
"""


@pytest.mark.parametrize("kills", [30, pytest.param(300, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_kills_at_random_moments_change_no_bit(box, kills):
    chance = random.Random(15)
    flags = ["--max_restarts=1000", "--snapshot_dir=d", "--snapshot_interval=0.3"]
    flags += ["--preload=torch", "--restart_backoff=0"]  # or the kills would take many minutes
    job = box.launch(3, RANDOM_WALK, *flags)
    for attempt in range(kills):
        found = (box.read(f"resumed-{attempt}-{rank}").split() for rank in range(3))
        pids, steps = zip(*found, strict=True)
        assert len(set(steps)) == 1
        time.sleep(chance.uniform(0, 0.04))  # the random moment
        if chance.random() < 0.2:
            with contextlib.suppress(psutil.NoSuchProcess):
                until(lambda: writer_of(job), "a write to disk", pause=0.002).kill()
        if attempt == kills - 1:
            box.mark("finish")
        psutil.Process(int(chance.choice(pids))).kill()
    assert job.wait() == 0 and job.out.count("bit for bit") == 3 and int(steps[0]) > kills / 4
    for path in box.path.glob("d/*/*.pt"):
        assert zipfile.ZipFile(path).testzip() is None


def test_tensors_are_freed_as_soon_as_the_script_lets_go_of_them(box):
    source = """
        import gc, torch, weakref; from nodelaunch import snapshot
        gc.disable()
        def is_freed(tensor):
            reference = weakref.ref(tensor); del tensor
            return reference() is None
        def saved(step):
            snapshot.save(step, tensor := torch.ones(9))
            return tensor
        if loaded := snapshot.load():
            loaded = list(loaded)
            print("from disk", is_freed(loaded.pop()))
        else:
            print(is_freed(saved(1)), is_freed(saved(2)), is_freed(list(snapshot.load()).pop()))
    """
    for expected in ("True True True\n", "from disk True\n"):
        job = box.launch(1, source, "--snapshot_dir=d")
        assert job.wait() == 0 and job.out == expected


def test_plain_save_keeps_dtensors_in_memory_and_on_disk(box):
    source = """
        import torch, torch.distributed as dist; from nodelaunch import snapshot
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(6.0).view(3, 2)
        if not (saved := snapshot.load()):
            snapshot.save(1, distribute_tensor(whole, mesh, [Shard(0)]))
        print(bool(saved), (saved or snapshot.load())[1].full_tensor().equal(whole))
        dist.barrier(); dist.destroy_process_group()
    """
    for is_from_disk in (False, True):
        job = box.launch(2, source, "--snapshot_dir=d", "--preload=torch.distributed.tensor")
        assert job.wait() == 0 and job.out == f"{is_from_disk} True\n" * 2


def test_first_save_imports_nothing_more_of_torch(box):
    source = """
        import torch; from nodelaunch import snapshot
        before = set(sys.modules)
        snapshot.load(); snapshot.save(1, torch.ones(2, 3).t())
        print([name for name in set(sys.modules) - before if name.startswith(("torch", "sympy"))])
    """
    job = box.launch(1, source)
    assert job.wait() == 0 and job.out == "[]\n"


def test_rank_that_runs_ahead_keeps_the_complete_step(box):
    source = """
        import torch; from nodelaunch import snapshot
        if saved := snapshot.load():
            print("resumed", *saved); sys.exit()
        snapshot.save(1, f"one of {RANK}")
        if RANK: await_mark("ahead"); sys.exit(1)
        for step in range(2, 9): snapshot.save(step, "too new")
        mark("ahead"); idle()
    """
    job = box.launch(2, source, "--max_restarts=1", "--log_dir=logs", ONE_IMPORT)
    assert job.wait() == 0 and job.err.count("saves are being skipped: ") == 1
    assert "6 saves did not become a snapshot" in job.err.splitlines()[-1]
    assert "6 saves did not become a snapshot" in box.run("report", "logs").out
    assert sorted(job.out.splitlines()) == ["resumed 1 one of 0", "resumed 1 one of 1"]
    assert re.search(r"attempt 1 ran .* from step 1 \(7 steps lost\)", job.err)
    (event,) = (event for event in events(box, "resume") if event["attempt"])
    assert (event["step"], event["source"], event["steps_lost"]) == (1, "memory", 7)


def test_state_that_keeps_failing_is_left_for_an_older_one(box):
    source = """
        import torch; from nodelaunch import snapshot
        step, state = snapshot.load() or (0, "good")
        print("from", step)
        if not ATTEMPT:
            snapshot.save(1, "good"); snapshot.save(2, state := "poisoned")
        sys.exit(state == "poisoned")
    """
    job = box.launch(1, source, "--max_restarts=5", "--log_dir=logs", ONE_IMPORT)
    assert job.wait() == 0 and job.out.split()[1::2] == ["0", "2", "2", "1"]
    assert "going back from step 2 to step 1: 2 attempts have failed without passing" in job.err
    assert list(box.path.glob("nodelaunch-jobs/*/snapshots/step-000000002-*/*.pt"))
    (warning,) = json.loads(box.run("report", "logs", "--json").out)["warnings"]
    assert [warning[key] for key in ("event", "from_step", "to_step")] == ["rollback", 2, 1]
    assert "rollback from step 2 to 1" in box.run("status", "logs").out


def test_newest_state_is_used_again_once_an_older_has_failed_alike(box):
    source = """
        from nodelaunch import snapshot
        step, _ = snapshot.load() or (0, None)
        print("from", step)
        if not ATTEMPT: snapshot.save(100, 0); snapshot.save(399, 0)
        if ATTEMPT < 9: raise ConnectionRefusedError(f"try {ATTEMPT}")
        ready(); idle()
    """
    job = box.launch(1, source, "--max_restarts=20", "--restart_backoff=0", ONE_IMPORT)
    box.ready(1)
    until(lambda: job.out.count("\n") == 10, "the last attempt's line to be relayed")
    assert job.out.split()[1::2] == ["0", "399", "399", "100", *["399"] * 6]
    (live,) = json.loads(box.run("status", "--json").out)["foreground"]
    assert live["live"]["setback"] == {"event": "rollback", "from_step": 399, "to_step": 100}


def test_replicated_step_is_complete_only_once_every_rank_has_reached_it(box):
    source = """
        from nodelaunch import snapshot
        if saved := snapshot.load(): print("from", saved[0]); sys.exit()
        for step in (1, 2, 3):
            if (RANK, step) == (1, 3): idle()
            snapshot.save(step, step, replicated=True)
        sys.exit(1)
    """
    job = box.launch(2, source, "--max_restarts=1", ONE_IMPORT)
    assert job.wait() == 0 and job.out == "from 2\n" * 2


@pytest.mark.parametrize("steps", ["range(RANK, 6, 2)", "[1] * (1 - RANK)"])
def test_ranks_that_disagree_about_the_step_are_told_so(box, steps):
    job = box.launch(2, START + f"for step in {steps}: snapshot.save(step, 0)", "--snapshot_dir=d")
    assert job.wait() == 0 and not list(box.path.glob("d/step-*"))
    assert re.search(r"\d saves? did not become a snapshot: .* same steps\n$", job.err)


def test_agents_with_no_common_coordinator_say_that_they_keep_nothing(box):
    source = START + "assert not snapshot.load(); snapshot.save(1, 0); snapshot.save(2, 0)"
    job = box.launch(1, source, "--nnodes=2", "--node_rank=1")
    assert job.wait() == 0 and job.err.count("saves are being skipped: the agents have no") == 1
    assert "2 saves did not become a snapshot" in job.err


def test_save_under_inference_mode_spoils_no_later_one(box):
    source = """
        import torch; from nodelaunch import snapshot
        with torch.inference_mode():
            for step in (1, 2): snapshot.save(step, torch.ones(3) * step)
        for step in (3, 4): snapshot.save(step, torch.ones(3) * step)
        with torch.inference_mode(): _, state = snapshot.load()
        print(state.add_(1).tolist())
    """
    job = box.launch(1, source)
    assert job.wait() == 0 and job.out == "[5.0, 5.0, 5.0]\n"


@pytest.mark.parametrize("when", ["before the failure", "before the load"])
def test_emptied_state_folder_costs_no_step(box, when):
    source = f"""
        import shutil; from nodelaunch import snapshot
        def empty(): shutil.rmtree(os.environ["NODELAUNCH_STATE_DIR"])
        if ATTEMPT == 1 and "load" in {when!r}: empty()
        if saved := snapshot.load(): snapshot.save(5001, 0); print("from", saved[0]); sys.exit()
        snapshot.save(5000, 0)
        if "failure" in {when!r}: empty()
        sys.exit(1)
    """
    job = box.launch(1, source, "--max_restarts=2", "--snapshot_dir=d")
    assert job.wait() == 0 and job.out == "from 5000\n" and "step 5001 is written" in job.err
    assert ("does not answer" in job.err) == ("load" in when)


def test_launcher_with_no_state_folder_is_an_error_and_not_a_fresh_start(box):
    env = {"NODELAUNCH_STATE_DIR": "/proc/state"}
    job = box.launch(1, START + "snapshot.load()", "--max_restarts=3", env=env)
    assert job.wait() == 1 and "NODELAUNCH_STATE_DIR" in job.report and "restart 1" not in job.err


def test_save_from_a_handler_inside_a_save_harms_nothing(box):
    source = """
        from nodelaunch import snapshot
        class Interrupted:
            def __reduce__(self): signal.raise_signal(10); return int, ()
        on(10, lambda: snapshot.save(2, "inner"))
        snapshot.save(1, Interrupted())
        print(snapshot.load())
    """
    job = box.launch(1, source)
    assert job.wait() == 0 and "(1, 0)" in job.out and "saved step 2 during another" in job.err


def test_saves_are_progress_and_their_end_is_a_hang(box):
    source = START + "for n in range(30): snapshot.save(n, n); time.sleep(0.1)\nready(); idle()"
    job = box.launch(1, source, "--hang_timeout=1.5", "--first_progress_timeout=200")
    assert job.wait() == 124 and box.marked("ready0")


def test_memory_is_two_copies_of_the_supervisors_and_goes_with_it(box):
    source = "for n in range(5): snapshot.save(n, torch.ones(1 << 24), replicated=True)\n"
    job = box.launch(2, START + source + "ready(); idle()")
    box.ready(2)
    supervisor = job.supervisor
    links = [
        path
        for path in Path(f"/proc/{supervisor.pid}/fd").iterdir()
        if "memfd" in os.readlink(path)
    ]
    assert 128 << 20 <= sum(path.stat().st_blocks * 512 for path in links) < 131 << 20
    assert not any("torch" in mapped.path for mapped in supervisor.memory_maps())
    supervisor.kill()
    box.await_nothing_left()


def test_state_that_will_not_fit_is_refused_before_it_is_copied(box):
    write_sysroot(box.path / "root")
    box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 180000 kB\n")
    source = START + "snapshot.save(1, torch.ones(1 << 23))"
    job = box.launch(1, source, env={"NODELAUNCH_SYSROOT": "root"})
    assert job.wait() == 1 and "need 97 MiB more memory, for two copies" in job.report
    assert "and the 32 MiB that load() makes of it" in job.report


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("snapshot.save(2, 0); snapshot.save(1, 0)", "got step 1 after step 2"),
        ("snapshot.save({}, 1)", "cannot be interpreted as an integer"),
        ("snapshot.save(1, lambda: 0)", "Can't pickle"),
    ],
)
def test_mistakes_are_named(box, call, said):
    job = box.launch(1, START + call)
    assert job.wait() == 1 and said in job.report


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]]
)
def test_without_a_launcher_it_says_so_once(box, launcher):
    source = "from nodelaunch import snapshot\nassert snapshot.load() is None\n"
    job = box.spawn([sys.executable, *launcher, box.script(source + "snapshot.save(1, {})\n" * 2)])
    assert job.wait() == 0 and job.err.count("no launcher holds the snapshots") == 1


@pytest.mark.shared_data  # it depends on where torch is installed
def test_ordinary_user_has_snapshots(public):
    public.env["NODELAUNCH_STATE_DIR"] = str(public.path / "state")
    source = """
        from nodelaunch import snapshot
        if ATTEMPT: print(snapshot.load())
        else: snapshot.save(3, "kept"); sys.exit(1)
    """
    words = ["-m", "nodelaunch", "--nproc=1", "--max_restarts=1", "--snapshot_dir=d"]
    env = {"PYTHONPATH": os.pathsep.join([str(public.path), sysconfig.get_path("purelib")])}
    can_import = subprocess.run(
        ["/usr/bin/python3", "-c", "import torch"], env=env, cwd="/", **NOBODY
    )
    need(can_import.returncode == 0, "a torch that any user can import")
    job = public.spawn(["/usr/bin/python3", *words, public.script(source)], env=env, **NOBODY)
    assert job.wait() == 0 and "(3, 'kept')" in job.out and list(public.path.glob("d/*/*.pt"))


@pytest.mark.parametrize(
    "script", [[TRAIN, "--snapshots"], [ROOT / "scripts/examples/train_fsdp.py"]]
)
@pytest.mark.slow
def test_examples_resume_to_the_same_weights(box, script):
    words = ["--nproc=2", "--max_restarts=1", "--snapshot_overhead=100", "--snapshot_dir"]
    quickly = "--preload=torch,torch._dynamo"
    calm = box.run(quickly, *words, "calm", *script, "--steps=20")
    killed = box.run(*words, "d", *script, "--steps=12", "--crash_at=8")
    resumed = box.run(quickly, *words, "d", *script, "--steps=20")
    assert re.search("from step [67]\n", killed.out) and "from step 12\n" in resumed.out
    assert calm.out.splitlines()[-1] == resumed.out.splitlines()[-1] and "weights" in calm.out
