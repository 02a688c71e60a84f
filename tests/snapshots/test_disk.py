"""--snapshot_dir: what is written, and what a new job makes of it."""

import contextlib
import json
import signal
import subprocess
import zipfile

import psutil
import pytest

from harness import alive, assert_refused, need_root, until

COUNTS = """
    import torch; from nodelaunch import snapshot
    is_replicated, last = sys.argv[1] == "replicated", int(sys.argv[2])
    own = 0 if is_replicated else RANK
    step, state = snapshot.load() or (0, torch.full((9999,), own))
    assert state.eq(step + own).all()
    print("from", step)
    for step in range(step + 1, last + 1):
        snapshot.save(step, state.add_(1), replicated=is_replicated)
    if "idle" in sys.argv: on(10, lambda: None); ready(); idle()
    await_all(); sys.exit(3)
"""


def train(box, ranks, *arguments, flags=()):
    for path in box.path.glob("marks/ready*"):
        path.unlink()
    return box.start(f"--nproc={ranks}", "--snapshot_dir=d", *flags, box.script(COUNTS), *arguments)


def finished(box, *arguments, **options):
    job = train(box, *arguments, **options)
    assert job.wait() == 3
    return job


def steps_on_disk(box):
    return sorted({int(path.parent.name.split("-")[1]) for path in box.path.glob("d/*/*.pt")})


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_preemption_and_the_warning_write_the_newest(box, signum):
    job = train(box, 2, "sharded", 5, "idle")
    box.ready(2)
    assert not steps_on_disk(box)
    job.signal(signum)
    job.await_text("step 5 is written")
    assert job.running or signum == signal.SIGTERM
    assert finished(box, 2, "sharded", 5).out.count("from 5") == 2


@pytest.mark.slow
def test_the_last_few_are_kept_and_other_files_are_left_alone(box):
    box.write("d/step-notes/todo.txt", "mine")
    for last in range(1, 5):
        finished(box, 1, "sharded", last, flags=["--snapshot_keep=2"])
    assert steps_on_disk(box) == [3, 4] and (box.path / "d/step-notes/todo.txt").exists()


def test_interval_writes_while_the_job_runs(box):
    job = train(box, 2, "sharded", 10**9, flags=["--snapshot_interval=0.1"])
    job.await_text("is written", 5)
    job.supervisor.kill()
    box.await_nothing_left()
    assert len(steps_on_disk(box)) <= 4 and "from 0" not in finished(box, 2, "sharded", 1).out


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
@pytest.mark.slow
def test_one_damaged_file_takes_every_rank_to_the_older_step(box, damage):
    for last in (1, 2):
        finished(box, 2, "sharded", last)
    (path,) = box.path.glob("d/step-000000002-*/rank-1-of-2.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data if damage == "flip" else data[:-100])
    if damage == "remove":
        path.unlink()
    job = finished(box, 2, "sharded", 1)
    assert job.out.count("from 1") == 2 and (damage == "remove" or "cannot be used" in job.err)


@pytest.mark.slow
def test_only_replicated_state_fits_another_world(box):
    finished(box, 1, "replicated", 4)
    assert finished(box, 3, "replicated", 4).out.count("from 4") == 3
    finished(box, 1, "sharded", 5)
    job = train(box, 2, "sharded", 6)
    assert job.wait() == 1 and "is sharded over 1 ranks, and the job has 2" in job.report
    assert not job.out and steps_on_disk(box) == [4, 5]


def test_reading_runs_no_code_unless_allowed(box):
    source = """
        import torch; from nodelaunch import snapshot
        class Trap:
            def __reduce__(self): return os.mkdir, ("sprung",)
        snapshot.load(weights_only="trusted" not in sys.argv) or snapshot.save(1, Trap())
    """
    words = ["--nproc=1", "--snapshot_dir=d", box.script(source)]
    assert box.run(*words).status == 0
    refused = box.run("--max_restarts=1", *words)  # nor the second time, from memory
    assert refused.status == 1 and "weights_only=False" in refused.report
    assert not (box.path / "sprung").exists()
    assert box.run(*words, "trusted").status == 0 and (box.path / "sprung").exists()


def test_newer_format_is_refused_and_kept(box):
    finished(box, 1, "sharded", 1)
    (path,) = box.path.glob("d/*/*.pt")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("snapshot/nodelaunch/about.json", json.dumps({"version": 2}))
    job = train(box, 1, "sharded", 9)
    assert job.wait() == 1 and "has format 2" in job.report and steps_on_disk(box) == [1]


@pytest.mark.slow
def test_full_disk_is_a_warning_and_damages_nothing(box):
    need_root()
    (folder := box.path / "d").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120k", "tmpfs", folder], check=True)
    try:
        finished(box, 1, "sharded", 1)
        job = finished(box, 1, "sharded", 2, flags=["--snapshot_keep=1"])
        assert "(No space left on device); the older ones there are whole" in job.err
        assert len(list(folder.glob("*/*"))) == 1 and "from 1" in finished(box, 1, "sharded", 1).out
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_stuck_write_holds_up_neither_the_ranks_nor_a_restart(box):
    source = """
        import torch; from nodelaunch import snapshot
        step, _ = snapshot.load() or (0, None)
        if ATTEMPT: print("from", step); ready(); idle()
        while not os.path.exists(MARKS + "/stuck"):
            snapshot.save(step := step + 1, torch.ones(1 << 22))
        for _ in range(50): snapshot.save(step := step + 1, torch.ones(1 << 22))
        sys.exit(1)
    """
    job = box.launch(1, source, "--snapshot_dir=d", "--snapshot_interval=0", "--max_restarts=1")

    def freeze_a_writer():
        for child in job.supervisor.children():
            with contextlib.suppress(psutil.Error):
                if "snapshot.files" in " ".join(child.cmdline()):
                    child.suspend()
                    return alive(child) and child
        return None

    writer = until(freeze_a_writer)
    box.mark("stuck")
    box.ready(1)
    assert "from 0" not in job.out
    writer.resume()
    job.signal(signal.SIGTERM)
    assert job.wait() == 143


def test_removed_folder_leaves_the_snapshot_in_memory_usable(box):
    source = """
        from nodelaunch import snapshot
        if ATTEMPT: print(snapshot.load())
        else: snapshot.save(4, "kept"); os.rmdir("d"); sys.exit(1)
    """
    job = box.launch(1, source, "--snapshot_dir=d", "--max_restarts=1")
    assert job.wait() == 0 and "(4, 'kept')" in job.out and steps_on_disk(box) == [4]


def test_warning_writes_what_an_earlier_attempt_has_saved(box):
    source = """
        from nodelaunch import snapshot
        snapshot.load() or (snapshot.save(4, 0), sys.exit(1))
        on(10, lambda: None); ready(); idle()
    """
    job = box.launch(1, source, "--snapshot_dir=d", "--max_restarts=1")
    box.ready(1)
    job.signal(signal.SIGUSR1)
    job.await_text("step 4 is written")
    assert job.running and steps_on_disk(box) == [4]


def test_folder_that_cannot_be_written_is_refused(box):
    assert_refused(box, box.launch(1, "ready()", "--snapshot_dir=/proc/d"), "--snapshot_dir")
