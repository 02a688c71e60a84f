"""What is written to disk and when, and what a new job makes of it."""

import contextlib
import json
import os
import re
import signal
import zipfile

import psutil
import pytest
from snapshotjobs import finished, small_disk, steps_on_disk, told, train, writer_of

from harness import alive, assert_refused, until
from machines import write_sysroot


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_preemption_and_the_warning_write_the_newest(box, signum):
    job = train(box, 2, "sharded", 5, "idle")
    box.ready(2)
    job.await_text("step 1 is written")  # the first at once, and the next after the interval
    assert steps_on_disk(box) == [1]
    job.signal(signum)
    job.await_text("step 5 is written")
    if signum == signal.SIGUSR1:
        assert job.running
        job.supervisor.kill()  # so that it writes no more
    box.await_nothing_left()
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
    assert len(steps_on_disk(box)) <= 8 and "from 0" not in finished(box, 2, "sharded", 1).out


@pytest.mark.parametrize("damage", ["flip", "directory", "cut", "remove"])
@pytest.mark.slow
def test_one_damaged_file_takes_every_rank_to_the_older_step(box, damage):
    finished(box, 2, "sharded", 2)
    (path,) = box.path.glob("d/step-000000002-*/rank-1-of-2.pt")
    data = bytearray(path.read_bytes())
    # In the directory, this bit says that the member is encrypted.
    data[data.rindex(b"PK\x01\x02") + 8 if damage == "directory" else len(data) // 2] ^= 1
    path.write_bytes(data[:-100] if damage == "cut" else data)
    if damage == "remove":
        path.unlink()
    job = finished(box, 2, "sharded", 1)
    assert job.out.count("from 1") == 2 and steps_on_disk(box) == [1, 2]
    assert re.search("going back from step 2 to step 1: .*rank-1-of-2.pt", job.err)
    assert told(box, "rollback") == [(2, 1)]


def test_job_stops_and_deletes_nothing_if_no_step_can_be_read(box):
    finished(box, 2, "sharded", 2)
    for path in box.path.glob("d/*/rank-1-of-2.pt"):
        path.unlink()
    job = train(box, 2, "sharded", 9, flags=["--max_restarts=5"])
    assert job.wait() == 1 and not job.out and steps_on_disk(box) == [1, 2]
    assert job.report.count("lacks rank-1-of-2.pt") == 2 and "restart 1" not in job.err
    assert "no restart: the same error would come again" in job.err


def test_write_that_never_finished_is_lost_state_and_no_reason_to_stop(box):
    finished(box, 2, "sharded", 1)
    (step,) = box.path.glob("d/step-*")
    (step / "rank-1-of-2.pt").unlink()
    (step / "step.json").write_text((step / "step.json").read_text().replace("true", "false"))
    assert "from 0" in finished(box, 2, "sharded", 1).out and told(box, "state_lost") == [(1, 0)]


@pytest.mark.slow
def test_only_replicated_state_fits_another_world(box):
    finished(box, 1, "replicated", 4)
    assert finished(box, 3, "replicated", 4).out.count("from 4") == 3
    finished(box, 1, "sharded", 5)
    job = train(box, 2, "sharded", 6, flags=["--max_restarts=3"])
    assert job.wait() == 1 and "is sharded over 1 rank, and the job has 2" in job.report
    assert not job.out and steps_on_disk(box) == [1, 4, 5] and "restart 1" not in job.err


def test_reading_runs_no_code_unless_allowed(box):
    source = """
        import torch; from nodelaunch import snapshot
        import numpy
        class Trap:
            def __reduce__(self): return os.mkdir, ("sprung",)
        state = numpy.array([Trap()], dtype=object)
        snapshot.load(weights_only="trusted" not in sys.argv) or snapshot.save(1, state)
    """
    words = ["--nproc=1", "--snapshot_dir=d", box.script(source)]
    first = box.run(*words)
    assert first.status == 0 and first.err.count("a new job could not load this snapshot") == 1
    refused = box.run(*words)
    assert refused.status == 1 and "weights_only=False" in refused.report
    assert not (box.path / "sprung").exists()
    assert box.run(*words, "trusted").status == 0 and (box.path / "sprung").exists()


def test_numpy_values_and_generators_come_back_from_disk(box):
    source = """
        import numpy; from nodelaunch import snapshot
        numpy.random.seed(3)
        fresh = [numpy.random.get_state(), numpy.random.default_rng(4), numpy.random.RandomState(5),
                 numpy.float32(1.5), numpy.arange(6.0).reshape(2, 3).T]
        step, state = snapshot.load() or (0, fresh)
        snapshot.save(1, state)
        numpy.random.set_state(state[0])
        print(step, numpy.random.rand(), state[1].random(), state[2].rand(), repr(state[3:]))
    """
    first, second = (box.run("--nproc=1", "--snapshot_dir=d", box.script(source)) for _ in "12")
    assert second.out == "1" + first.out[1:] and "warning" not in first.err + second.err


def test_newer_format_is_refused_and_kept(box):
    finished(box, 1, "sharded", 1)
    (path,) = box.path.glob("d/*/*.pt")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("snapshot/nodelaunch/about.json", json.dumps({"version": 2}))
    job = train(box, 1, "sharded", 9)
    assert job.wait() == 1 and "has format 2" in job.report and steps_on_disk(box) == [1]


def test_full_disk_at_the_end_fails_the_job_and_damages_nothing(box):
    with small_disk(box.path / "d", "140k"):
        finished(box, 1, "sharded", 1)
        job = train(box, 1, "sharded", 2, "succeed", flags=["--snapshot_keep=1"])
        assert job.wait() == 125 and "(No space left on device); the older ones" in job.err
        last_line = job.err.splitlines()[-1]
        assert re.search("step 2 could not be written.*the newest on disk is step 1$", last_line)
        assert steps_on_disk(box) == [1] and not list(box.path.glob("d/*/*.partial"))
        assert "from 1" in finished(box, 1, "sharded", 1).out


@pytest.mark.parametrize("memory", ["plenty", "scarce"])
def test_last_save_during_a_write_reaches_the_disk(box, memory):
    source = """
        import torch; from nodelaunch import snapshot
        state = torch.ones(1 << 22)
        snapshot.save(1, state); await_mark("frozen")
        snapshot.save(2, state); snapshot.save(3, state); mark("saved")
    """
    write_sysroot(box.path / "root")
    box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 900000 kB\n")
    os.mkfifo(pipe := box.path / "pipe")
    job = box.launch(1, source, "--snapshot_dir=d", env={"NODELAUNCH_SYSROOT": "root"})
    until((box.path / "d/run.json").exists)
    record = (box.path / "d/run.json").read_bytes()
    os.link(pipe, box.path / "link"), os.replace(box.path / "link", box.path / "d/run.json")
    with open(pipe, "wb") as writers_input:  # the writer stands still, reading the folder's record
        if memory == "scarce":
            box.write("root/proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 130000 kB\n")
        box.mark("frozen")
        box.read("saved") if memory == "plenty" else job.await_text("saves wait while")
        (box.path / "d/run.json").unlink()
        writers_input.write(record)
    assert job.wait() == 0 and steps_on_disk(box) == [1, 3] and "skipped" not in job.err


def test_second_save_of_a_step_replaces_the_first_on_disk_too(box):
    source = """
        from nodelaunch import snapshot
        print(snapshot.load())
        snapshot.save(5, "first" + sys.argv[1]); snapshot.save(5, "second" + sys.argv[1])
    """
    jobs = [box.run("--nproc=2", "--snapshot_dir=d", box.script(source), n) for n in "12"]
    assert jobs[1].out == "(5, 'second1')\n" * 2 and len(list(box.path.glob("d/step-*"))) == 1


def test_good_step_stays_on_disk_while_bad_ones_follow(box):
    source = """
        from nodelaunch import snapshot
        step, _ = snapshot.load() or (0, None)
        for step in range(step + 1, 10**6):
            snapshot.save(step, "nan" if step >= 5 else "good"); time.sleep(0.02)
            if step % 60 == 0: print("loss nan"); idle()
    """
    flags = ["--snapshot_dir=d", "--snapshot_interval=0", "--snapshot_keep=3", "--max_restarts=1"]
    job = box.launch(1, source, *flags, "--fail_on=loss.*nan")
    assert job.wait() == 1 and job.err.count("is written") > 3
    # The restart has gone back to before step 60, and has failed there again.
    assert steps_on_disk(box)[0] == 1 and steps_on_disk(box)[-1] == 60


def test_write_that_would_miss_the_time_limit_is_announced(box):
    job = finished(box, 1, "sharded", 3, env={"NODELAUNCH_WARNING_LEAD": "0.001"})
    assert job.err.count("--warning_time leaves 0.001 s") == 1
    assert "--warning_time" not in finished(box, 1, "sharded", 4).err


def test_stuck_write_holds_up_neither_the_ranks_nor_a_restart(box):
    source = """
        import torch; from nodelaunch import snapshot
        step, _ = snapshot.load() or (0, None)
        if ATTEMPT: mark("resumed", step); idle()
        while not os.path.exists(MARKS + "/stuck"):
            snapshot.save(step := step + 1, torch.ones(1 << 22))
        for _ in range(50): snapshot.save(step := step + 1, torch.ones(1 << 22))
        sys.exit(1)
    """
    job = box.launch(1, source, "--snapshot_dir=d", "--snapshot_interval=0", "--max_restarts=1")

    def freeze_a_writer():
        if writer := writer_of(job):
            with contextlib.suppress(psutil.Error):
                writer.suspend()
                return alive(writer) and writer
        return None

    writer = until(freeze_a_writer)
    box.mark("stuck")
    assert int(box.read("resumed")) > 50 and "skipped" not in job.err
    writer.resume()
    job.signal(signal.SIGTERM)
    assert job.wait() == 143


def test_removed_folder_leaves_the_snapshot_in_memory_usable(box):
    source = """
        from nodelaunch import snapshot
        if ATTEMPT: print(snapshot.load())
        else: snapshot.save(4, "kept"); await_mark("removed"); sys.exit(1)
    """
    job = box.launch(1, source, "--snapshot_dir=d", "--max_restarts=1")
    job.await_text("step 4 is written")
    (box.path / "d").rename(box.path / "removed")
    box.mark("removed")
    assert job.wait() == 0 and "(4, 'kept')" in job.out and steps_on_disk(box) == [4]


def test_warning_writes_what_an_earlier_attempt_has_saved(box):
    source = """
        from nodelaunch import snapshot
        snapshot.load() or (snapshot.save(3, 0), snapshot.save(4, 0), sys.exit(1))
        on(10, lambda: None); ready(); idle()
    """
    job = box.launch(1, source, "--snapshot_dir=d", "--max_restarts=1")
    box.ready(1)
    job.signal(signal.SIGUSR1)
    job.await_text("step 4 is written")
    assert job.running and steps_on_disk(box) == [3, 4]


def test_folder_that_cannot_be_written_is_refused(box):
    assert_refused(box, box.launch(1, "ready()", "--snapshot_dir=/proc/d"), "--snapshot_dir")
