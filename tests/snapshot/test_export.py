"""An exported step is a checkpoint that torch's own code reads."""

import shutil
import sys

import pytest
from snapshotjobs import ONE_IMPORT_OF_ALL, PARALLEL, small_disk

from harness import LAUNCHER, ROOT

SAVES = """
    import torch, torch.distributed as dist; from parallel import Training
    from nodelaunch import snapshot
    dist.init_process_group("gloo")
    for step, layout in enumerate(sys.argv[1:], 1):
        training = Training(layout.removeprefix("plain "))
        training.step(), training.step()
        if layout.startswith("plain"):
            model, held = training.model.state_dict(), (torch.ones(2), "in a tuple")
            snapshot.save(step, {"model": model, "rank": RANK, "held": held})
        else:
            training.state.save(step, force=True)
        dist.all_gather_object(parts := [None] * 4, training.everything())
        RANK or torch.save({k: v for part in parts for k, v in part.items()}, f"expected{step}.pt")
        await_mark(f"written{step}")
    dist.barrier(); dist.destroy_process_group()
"""
READS = """
    import torch, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import format_utils, state_dict
    from nodelaunch.cli.snapshots import main
    from parallel import make_layers
    for step in (1, 2, 3, 4):
        main(["d", f"--step={step}", f"--export=out/{step}"], os.environ)
        expected = torch.load(f"expected{step}.pt")
        model = torch.nn.Sequential(make_layers(0))
        optimizer = torch.optim.AdamW(model.parameters())
        state = dict(zip(("model", "optimizer"), state_dict.get_state_dict(model, optimizer)))
        dcp.load(state if step < 4 else {"model": state["model"]}, checkpoint_id=f"out/{step}")
        format_utils.dcp_to_torch_save(f"out/{step}", "converted.pt")
        converted = torch.load("converted.pt")
        for found in (state, converted):
            for name, _ in model.named_parameters():
                assert found["model"][name].equal(expected[name]), (step, name)
                for key in ("exp_avg", "step") if step < 4 else ():
                    assert found["optimizer"]["state"][name][key].equal(expected[f"{name}.{key}"])
        if step < 4:
            assert state["optimizer"]["param_groups"][0]["lr"] == 0.01 * 0.7
            assert converted["scheduler"]["last_epoch"] == 2 and len(converted["ranks"]) == 4
    assert converted["held"][0].equal(torch.ones(2)) and converted["ranks"]["3"] == {"rank": 3}
"""


@pytest.mark.slow
def test_dcp_and_its_converter_read_the_export_of_each_layout(box):
    shutil.copy(PARALLEL, box.path)
    flags = ["--nproc=4", "--snapshot_dir=d", "--snapshot_interval=0", ONE_IMPORT_OF_ALL]
    job = box.start(*flags, box.script(SAVES), "fsdp_tp", "hsdp", "pp", "plain fsdp")
    for step in (1, 2, 3, 4):
        job.await_text(f"step {step} is written")
        box.mark(f"written{step}")
    assert job.wait() == 0
    reader = box.spawn([sys.executable, box.script(READS, "reads.py")])
    assert reader.wait() == 0 and "kept under ranks.<rank>: random.python" in reader.out


@pytest.mark.slow
def test_export_holds_a_small_part_of_the_state_in_memory(box):
    source = """
        import torch; from nodelaunch import snapshot
        snapshot.State(weights=[torch.ones(1 << 22) for _ in range(40)]).save(1)
    """
    assert box.launch(1, source, "--snapshot_dir=d").wait() == 0
    code = """
        import resource, nodelaunch.snapshot.export; from nodelaunch.cli.snapshots import main
        def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        before = peak(); main(["d", "--export=out"], os.environ); print(peak() - before)
    """
    job = box.spawn([sys.executable, box.script(code, "exports.py")])
    assert job.wait() == 0 and int(job.out.split()[-1]) < 300  # MiB, of 640
    assert sum(path.stat().st_size for path in box.path.glob("out/*.distcp")) > 640 << 20
    for folder in ("d", "out"):
        shutil.rmtree(box.path / folder)


def test_folder_of_format_1_is_exported_and_a_damaged_one_leaves_nothing(box):
    shutil.copytree(ROOT / "tests/released/snapshots-1/sharded", box.path / "d")
    job = box.run("snapshots", "d", "--export=out")
    assert job.status == 0 and job.out.startswith("step 7 is exported to out")
    assert (box.path / "out/.metadata").exists()

    (path,) = box.path.glob("d/*/rank-1-of-2.pt")
    data = bytearray(path.read_bytes())
    data[data.index(b"snapshot/data/0") + len(b"snapshot/data/0")] ^= 1
    path.write_bytes(data)
    job = box.spawn([*LAUNCHER, "snapshots", "d", "--export=second"])
    assert job.wait() == 1 and "rank-1-of-2.pt is damaged" in job.err
    assert not list(box.path.glob("second*"))


def test_export_runs_no_code_unless_allowed_and_names_a_failed_write(box):
    source = """
        import fractions, torch; from nodelaunch import snapshot
        snapshot.save(1, {"weight": torch.ones(99_999), "third": fractions.Fraction(1, 3)})
    """
    assert box.launch(1, source, "--snapshot_dir=d").wait() == 0
    refused = box.run("snapshots", "d", "--export=out")
    assert refused.status == 1 and refused.err.endswith("--no_weights_only\n")
    with small_disk(box.path / "full", "64k"):
        job = box.run("snapshots", "d", "--export=full/out", "--no_weights_only")
        assert job.status == 1 and job.err.endswith("(No space left on device)\n")
        assert not list((box.path / "full").iterdir())
