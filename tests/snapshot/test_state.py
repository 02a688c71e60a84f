"""snapshot.State puts every kind of object back as it was, under any parallelism and world."""

import re
import shutil
import sys

import pytest
from snapshotjobs import ONE_IMPORT, ONE_IMPORT_OF_ALL, PARALLEL, losses

from harness import ROOT

# One job tries many cases, each with new objects and later steps, as to start ranks takes long.
GROUP = """
    import itertools, torch, torch.distributed as dist
    from torch import nn
    from nodelaunch import snapshot
    from nodelaunch.errors import SnapshotError
    dist.init_process_group("gloo")
    steps = itertools.count(1)
    def keep(state):
        assert state.save(step := next(steps), force=True)
        return step
    def same(one, other):
        return one.keys() == other.keys() and all(one[k].equal(other[k]) for k in one)
    def refusal(state):
        try: state.restore()
        except SnapshotError as error: return str(error)
"""


def in_a_group(box, ranks, source, *flags):
    shutil.copy(PARALLEL, box.path)
    source = f"{GROUP}{source}\n    dist.barrier(); dist.destroy_process_group()"
    job = box.launch(ranks, source, ONE_IMPORT_OF_ALL, *flags)
    assert job.wait() == 0
    return job


@pytest.mark.slow
def test_training_goes_on_bit_for_bit_under_each_parallelism(box):
    source = """
    from parallel import Training
    for layout in ("ddp", "zero", "fsdp", "hsdp", "tp", "fsdp_tp", "pp", "pp_fsdp"):
        first = Training(layout, dropout=0.2)
        for _ in range(7 if layout == "fsdp" else 3): first.step()  # 7 is an epoch's last batch.
        step = keep(first.state)
        expected = [first.step() for _ in range(9)]
        second = Training(layout, seed=5, dropout=0.2)
        if layout in ("ddp", "zero"):  # DDP sums in another order in its first step.
            second.step(); second.batches = second.epochs()
        assert second.state.restore() == step
        assert [second.step() for _ in range(9)] == expected, layout
        assert same(first.everything(), second.everything()), layout
        RANK or print(layout)
    """
    job = in_a_group(box, 4, source)
    assert len(job.out.split()) == 8 and "is fitted to" not in job.err


@pytest.mark.slow
def test_state_fits_another_parallelism(box):
    source = """
    from parallel import Training
    layouts = ("ddp", "fsdp_tp", "pp", "hsdp", "zero", "tp", "pp_fsdp", "fsdp", "ddp")
    training, whole = Training("fsdp"), Training("ddp")
    for layout in layouts:
        assert abs(training.step() - whole.step()) < 1e-6, layout
        step, before = keep(training.state), {}
        dist.all_gather_object(parts := [None] * 4, training.everything())
        [before.update(part) for part in parts]
        training = Training(layout, seed=5)
        assert training.state.restore() == step
        now = training.everything()
        assert now and same(now, {name: before[name] for name in now}), layout
        RANK or print(layout)
    """
    job = in_a_group(box, 4, source)
    assert len(job.out.split()) == 9
    assert re.search("restored by rank number: .*random.torch", job.err)


@pytest.mark.slow
def test_run_goes_from_two_ranks_to_three_and_back(box):
    def train(ranks, steps, folder):
        flags = [f"--nproc={ranks}", f"--snapshot_dir={folder}", ONE_IMPORT_OF_ALL]
        job = box.run(*flags, PARALLEL, "fsdp", steps)
        assert job.status == 0
        return job

    calm, legs = train(2, 18, "calm"), [train(2, 5, "d"), train(3, 11, "d"), train(2, 18, "d")]
    assert "of 3 on" in legs[1].out and legs[2].out.count("from step 11") == 2
    assert losses(*legs) == pytest.approx(losses(calm), abs=1e-6) and len(losses(calm)) == 18
    assert "step 5 was saved by 2 ranks, and is fitted to 3; different on each" in legs[1].err
    assert re.search("the count of batches that every rank had.*: loader", legs[1].err)


def test_each_rank_saves_an_equal_share_of_what_all_have_alike(box):
    source = """
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(900, 900), nn.Linear(900, 9)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 900)).sum().backward(); optimizer.step()
    keep(snapshot.State(model=model, optimizer=optimizer))
    """  # noqa: E501
    in_a_group(box, 3, source, "--snapshot_dir=d")
    sizes = [path.stat().st_size for path in box.path.glob("d/step-*/*.pt")]
    assert sizes == pytest.approx([4 * 901 * 909] * 3, rel=0.02)


def test_what_is_a_ranks_own_comes_back_or_is_named(box):
    source = """
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model[1].running_mean.fill_(seed + RANK)
        model.register_buffer("cache", torch.ones(2) if seed else None)
        return model, {"offset": seed + RANK}, {"epoch": seed}
    model, reader, progress = make(0 if "again" in sys.argv else 7)
    state = snapshot.State(model=model, reader=reader, progress=progress)
    state.restore() or keep(state)
    print(RANK, int(model[1].running_mean[0]), reader["offset"], progress["epoch"])
    """
    words = ["--snapshot_dir=d", ONE_IMPORT, "train.py", "again"]
    in_a_group(box, 2, source, "--snapshot_dir=d")
    assert sorted(box.run("--nproc=2", *words).out.splitlines()) == ["0 7 7 7", "1 8 8 7"]
    job = box.run("--nproc=1", *words)
    assert job.out == "0 7 0 7\n" and "and so not restored: reader" in job.err
    assert "now as on the lowest: model.1.running_mean" in job.err


def test_weights_that_differ_under_one_name_fit_only_their_own_world(box):
    source = """
    torch.manual_seed(RANK + len(sys.argv))
    state = snapshot.State(model=(model := nn.Linear(3, 3)))
    state.restore() or keep(state)
    print(RANK, model.weight.sum().item())
    """
    first = in_a_group(box, 2, source, "--snapshot_dir=d")
    words = ["--snapshot_dir=d", "--max_restarts=2", ONE_IMPORT, "train.py", "other seed"]
    assert sorted(box.run("--nproc=2", *words).out.splitlines()) == sorted(first.out.splitlines())
    job = box.run("--nproc=1", *words)
    assert job.status == 1 and "different weights under the name model.weight" in job.report
    assert "restart 1" not in job.err


def test_every_kind_of_object_comes_back_in_place(box):
    source = """
    import numpy, random
    from torch.distributed.checkpoint import state_dict as sd
    from torch.distributed.fsdp import fully_shard
    class Extra(nn.Linear):
        def get_extra_state(self): return {"seen": self.seen}
        def set_extra_state(self, state): self.seen = state["seen"]
    class Derived(nn.Linear):
        def _load_from_state_dict(self, *given):
            super()._load_from_state_dict(*given); self.has_loaded = True
    class App:  # As torch's tutorial has it.
        def __init__(self, kind):
            self.model = fully_shard(nn.Linear(6, 6))
            self.optimizer = kind(self.model.parameters())
        def state_dict(self):
            return dict(zip("mo", sd.get_state_dict(self.model, self.optimizer)))
        def load_state_dict(self, state):
            own = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
            sd.set_state_dict(self.model, self.optimizer, **own)
    def make(seed):
        torch.manual_seed(seed)
        tied = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
        tied[1].weight, extra, shared = tied[0].weight, Extra(2, 2), torch.zeros(2)
        extra.seen, app = seed, App(torch.optim.Adam)
        app.model(torch.rand(6)).sum().backward(); app.optimizer.step()
        return dict(
            parts=[torch.compile(tied, backend="eager"), extra], app=app, scale=torch.rand(2),
            conv=nn.Conv2d(2, 3, 2).bfloat16().to(memory_format=torch.channels_last),
            notes={1: seed, "sparse": torch.eye(2).to_sparse() * seed, "none": None, "a": shared,
                   "b": shared if seed == 2 else shared + 1, "list": [torch.ones(1) * seed, None]},
            generators=[torch.Generator().manual_seed(seed), random.Random(seed),
                        numpy.random.default_rng(seed)],
            nested={"deep": {"layer": Derived(2, 2)}},
        )
    def portrait(o):
        draws = torch.rand(1, generator=o["generators"][0]), *(g.random() for g in o["generators"][1:])
        states = [each.state_dict() for each in (*o["parts"], o["app"], o["conv"])]
        return repr([states, o["scale"], o["notes"], draws])
    one, other = make(1), make(2)
    keep(snapshot.State(**one))
    def addresses():
        return [t.data_ptr() for t in (*other["parts"][0].parameters(), other["scale"])]
    before, objects = addresses(), [*other["generators"], other["nested"]["deep"]["layer"]]
    snapshot.State(**other).restore()
    assert portrait(other) == portrait(one) != portrait(make(2)) and addresses() == before
    assert objects[:3] == other["generators"] and objects[3].has_loaded
    """  # noqa: E501
    in_a_group(box, 2, source)


def test_restore_takes_no_second_copy(box):
    source = """
    from torch.distributed.fsdp import fully_shard
    import threading
    def anonymous():
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if "RssAnon" in line)
    def make(): return nn.Sequential(*(nn.Linear(1024, 2048) for _ in range(12)))
    keep(snapshot.State(model=fully_shard(make())))
    for model in (fully_shard(make()), make()):  # The second must be put together from both ranks.
        state, seen = snapshot.State(model=model), [anonymous()]
        def watch():
            while seen[-1]: seen.insert(0, anonymous()); time.sleep(0.0005)
        (watcher := threading.Thread(target=watch)).start()
        assert state.restore() == 1
        before, seen[-1] = seen[-1], 0
        watcher.join()
        print((max(seen) - before) >> 20)
    """
    extra = list(map(int, in_a_group(box, 2, source).out.split()))
    assert len(extra) == 4 and max(extra) <= 8  # MiB: one weight, of the model's 96


def test_mistakes_are_named_and_change_nothing(box):
    source = """
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    keep(snapshot.State(model=model, notes={"a": 1}))
    for other in (nn.Sequential(nn.Linear(2, 3), model[1]), model[:1], model + model):
        before = {name: tensor.clone() for name, tensor in other.state_dict().items()}
        print(refusal(snapshot.State(model=other)))
        assert same(before, other.state_dict())
    print(refusal(snapshot.State(net=model)))
    assert snapshot.State(model=model, scaler={}).restore() == 1
    try: snapshot.load()
    except SnapshotError as error: print(error)
    snapshot.save(next(steps), {"model": 1})
    print(refusal(snapshot.State(model=model)))
    try: snapshot.State(epoch=3)
    except TypeError as error: print(error)
    """
    job = in_a_group(box, 1, source)
    expected = (
        "model.0.weight has the shape [3, 2], and in the snapshot [2, 2]",
        "has model.1.weight, and no rank has a place for it",
        "has no model.2.weight",
        "has no module net",
        "was saved by snapshot.State",
        "was saved by snapshot.save",
        "cannot restore epoch, of type int",
    )
    assert all(text in line for text, line in zip(expected, job.out.splitlines(), strict=True))
    assert "has no scaler, which starts afresh" in job.err and "has notes, and the" in job.err


def test_script_whose_own_checkpoint_is_newer_is_left_alone(box):
    source = """
        from nodelaunch import snapshot
        own = int(sys.argv[1])
        state = snapshot.State(notes=(notes := {"step": own}))
        print(state.restore(newer_than=own), notes["step"])
        notes["step"] += 10
        state.save(notes["step"], force=True)
    """
    words = ["--nproc=1", "--snapshot_dir=d", box.script(source)]
    jobs = [box.run(*words, own) for own in (0, 15, 15)]
    assert [job.out for job in jobs] == ["0 0\n", "0 15\n", "25 25\n"]
    assert "warning" not in jobs[1].err and list(box.path.glob("d/step-000000010-*"))


@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone"]])
def test_script_runs_under_plain_python_and_torchrun(box, launcher):
    source = """
        import torch; from nodelaunch import snapshot
        state = snapshot.State(model=torch.nn.Linear(2, 2))
        print(state.restore(), state.save(1), state.save(2, force=True), signal.getsignal(15))
    """
    job = box.spawn([sys.executable, *launcher, box.script(source)], env={"PYTHONPATH": str(ROOT)})
    assert job.wait() == 0 and job.out == "0 False False 0\n"
    assert job.err.count("no launcher holds the snapshots") == 1
