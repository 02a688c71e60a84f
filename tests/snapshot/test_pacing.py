"""State saves on the same steps on all ranks, and once more when the job is warned or stopped."""

import json
import os
import re
import signal

import pytest
from snapshotjobs import ONE_IMPORT, steps_on_disk

from harness import FOREVER, LAUNCHER, assert_refused, until
from standbys import events

# The state takes long to get, so that regular saves are far apart, and gets it with a collective.
PACED = """
    import torch, torch.distributed as dist; from nodelaunch import snapshot
    dist.init_process_group("gloo")
    class Counter:
        step = 0
        def state_dict(self):
            dist.all_reduce(steps := torch.tensor(self.step))
            assert steps == self.step * dist.get_world_size(), "the ranks save different steps"
            time.sleep(float(sys.argv[1]))
            return {"step": self.step}
        def load_state_dict(self, state): self.step = state["step"]
    state = snapshot.State(counter=(counter := Counter()))
    mark(f"rank{RANK}")
    print("from", state.restore(), counter.step)
    while True:
        dist.all_reduce(done := torch.tensor(int(os.path.exists(MARKS + "/done"))))
        if done: break
        time.sleep(0.002)
        if counter.step > 20 and not os.path.exists(f"{MARKS}/ready{RANK}"): ready()
        if counter.step > 20 and "stuck" in sys.argv: RANK and idle(); dist.barrier()
        counter.step += 1
        if state.save(counter.step): print("saved", RANK, counter.step)
    dist.barrier(); dist.destroy_process_group()
"""
RARELY = ("--snapshot_overhead=0.001", "--snapshot_dir=d", f"--grace={FOREVER}", ONE_IMPORT)


def saved(job, rank):
    return list(map(int, re.findall(rf"saved {rank} (\d+)", job.out)))


def start(box, *flags):
    job = box.start("--nproc=2", *RARELY, *flags, box.script(PACED), 0.02)
    return job, box.ready(2)


def test_ranks_on_several_nodes_save_the_same_steps_and_not_all(box, cluster):
    flags = ["--host=node1,node2", "--nproc=2", "--max_restarts=1", "--snapshot_overhead=25"]
    words = ["run", *flags, ONE_IMPORT, box.script(PACED), "0.02"]
    job = box.spawn([*cluster.on("login"), *LAUNCHER, *words])
    for count in range(1, 6):
        job.await_text("saved 3", 5 * count)
        job.signal(signal.SIGUSR1)  # An extra save must not put them out of step.
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and "saves are being skipped" not in job.err
    steps = saved(job, 0)[:20]
    assert all(saved(job, rank)[:20] == steps for rank in range(4)) and steps[-1] > 30


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_is_followed_by_a_save_of_the_present_step(box, signum):
    job, _ = start(box)
    job.signal(signum)
    assert job.wait() in (128 + signum, -signum) and steps_on_disk(box)[-1] > 20
    assert f"step {steps_on_disk(box)[-1]} is on disk" in job.err


def test_so_is_one_that_a_scheduler_sends_to_every_process(box):
    job, ranks = start(box)
    for pid in (*ranks, job.supervisor.pid, job.pid):
        os.kill(pid, signal.SIGTERM)
    assert job.wait() == 143 and steps_on_disk(box)[-1] > 20 and not box.leftovers()


def test_warning_is_followed_by_a_save_and_kills_no_rank(box):
    job, _ = start(box)
    job.signal(signal.SIGUSR1)
    until(lambda: steps_on_disk(box) and steps_on_disk(box)[-1] > 20, "the save")
    box.mark("done")
    assert job.wait() == 0 and len(saved(job, 0)) == 4  # The first three measure the cost.


def test_restart_on_request_saves_first_and_a_kill_counts_the_unsaved_steps(box):
    job, _ = start(box, "--max_restarts=1", "--log_dir=logs", f"--restart_grace={FOREVER}")
    assert box.run("restart", "logs").status == 0
    job.await_text("from memory")
    step = int(re.search(r"snapshot of step (\d+), from memory", job.err)[1])
    job.await_text(f"from {step} {step}", 2)
    assert step > 20
    until(lambda: live_step(box) > step + 30, pause=0.2)
    os.kill(box.pid("rank1"), signal.SIGKILL)
    job.await_text("from memory", 2)
    assert int(re.findall(r"from memory; (\d+) steps? lost", job.err)[-1]) >= 30


def live_step(box):
    (job,) = json.loads(box.run("status", "--json").out)["foreground"]
    return job["live"]["step"] or 0


def test_rank_that_cannot_save_is_stopped_within_the_grace(box):
    job = box.start(
        "--nproc=2", *RARELY, "--grace=4", "--log_dir=logs", box.script(PACED), 0, "stuck"
    )
    box.ready(2)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and steps_on_disk(box)[-1] <= 3
    assert [event["signals_sent"] for event in events(box, "exit")] == [["SIGTERM"]] * 2


def test_sigterm_to_one_rank_still_ends_it(box):
    job, ranks = start(box)
    os.kill(ranks[1], signal.SIGTERM)
    assert job.wait() == 143 and re.search(r"rank 1 .* was killed by SIGTERM", job.report)


def test_handlers_of_the_script_and_of_its_children_are_left_alone(box):
    source = """
        import multiprocessing; from nodelaunch import snapshot
        on(signal.SIGUSR1, lambda: mark("own warning"))
        state = snapshot.State(notes={})
        step = state.restore()
        (child := multiprocessing.get_context("fork").Process(target=lambda: (mark("child"), idle()))).start()
        await_mark("child"); child.terminate(); child.join(); print(child.exitcode)
        def last_words():
            signal.signal(signal.SIGTERM, signal.SIG_DFL); time.sleep(0.3); print("saved"); sys.exit()
        on(signal.SIGTERM, last_words)
        while True: state.save(step := step + 1); ready(); time.sleep(0.01)
    """  # noqa: E501
    job = box.launch(1, source)
    box.ready(1)
    job.signal(signal.SIGUSR1)
    box.read("own warning")
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and job.out == "-15\nsaved\n"


@pytest.mark.parametrize("percent", ["0", "101", "lots", "nan"])
def test_overhead_must_be_a_percentage(box, percent):
    job = box.launch(1, "ready()", f"--snapshot_overhead={percent}")
    assert_refused(box, job, "--snapshot_overhead", "above 0 and up to 100")
