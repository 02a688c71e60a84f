"""What the tests of snapshots share: a script that counts, and a look at what it has left."""

import contextlib
import json
import re
import subprocess

import psutil

from harness import ROOT, need_root

TELL = "--on_event=cat >>told"
ONE_IMPORT = "--preload=torch"  # Importing torch in each rank and attempt would be most of a test.
PARALLEL = str(ROOT / "tests/parallel.py")
ONE_IMPORT_OF_ALL = (
    "--preload=torch._dynamo,torch.distributed.fsdp,torch.distributed.pipelining,"
    "torch.distributed.optim,torch.distributed.checkpoint,torchdata.stateful_dataloader"
)
COUNTS = """
    import torch; from nodelaunch import snapshot
    is_replicated, last = sys.argv[1] == "replicated", int(sys.argv[2])
    own = 0 if is_replicated else RANK
    step, state = ("unloaded" not in sys.argv and snapshot.load()) or (0, torch.full((9999,), own))
    assert state.eq(step + own).all()
    print("from", step)
    for step in range(step + 1, last + 1):
        snapshot.save(step, state.add_(1), replicated=is_replicated)
    if "idle" in sys.argv: on(10, lambda: None); ready(); idle()
    await_all(); sys.exit(0 if "succeed" in sys.argv else 3)
"""


def train(box, ranks, *arguments, flags=(), name="train.py", folder="d", **options):
    for path in box.path.glob("marks/ready*"):
        path.unlink()
    flags = [f"--nproc={ranks}", TELL, *([f"--snapshot_dir={folder}"] if folder else []), *flags]
    if ranks > 1:
        flags.append(ONE_IMPORT)
    return box.start(*flags, box.script(COUNTS, name), *arguments, **options)


def finished(box, *arguments, **options):
    job = train(box, *arguments, **options)
    assert job.wait() == 3
    return job


def writer_of(job):
    """The helper that is writing to disk just now, if any."""
    for child in job.supervisor.children():
        with contextlib.suppress(psutil.Error):
            if "snapshot.writer" in " ".join(child.cmdline()):
                return child
    return None


def steps_on_disk(box, folder="d"):
    return sorted({int(p.parent.name.split("-")[1]) for p in box.path.glob(f"{folder}/step*/*.pt")})


def losses(*jobs):
    """Of tests/parallel.py, by step. A step that was done again has its last loss."""
    found = re.findall(r"step (\d+) loss (\S+)", "".join(job.out for job in jobs))
    return {int(step): float(loss) for step, loss in found}


def told(box, name):
    """The two steps of each such event that --on_event has got."""
    events = map(json.loads, (box.path / "told").read_text().splitlines())
    return [(event["from_step"], event["to_step"]) for event in events if event["event"] == name]


@contextlib.contextmanager
def small_disk(folder, size):
    """The testbed's hosts see it only if they are started after it."""
    need_root()
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)
