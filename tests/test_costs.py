"""The table of docs/costs.md: where a job resumes after each kind of failure."""

import json
import re
import signal

import pytest

from harness import PEER_TORCH, ROOT, need_torch, until

# It writes a checkpoint every 20 steps, and with "snapshots" also uses State at its default pace.
# The fault comes after step 30, in a step that follows a snapshot and is not saved itself.
SCRIPT = """
    import torch, torch.distributed as dist; from nodelaunch import snapshot
    fault, has_snapshots = sys.argv[1], sys.argv[2] == "snapshots"
    dist.init_process_group("gloo")
    model = torch.nn.Linear(2, 2)
    done, weights = torch.load("checkpoint") if os.path.exists("checkpoint") else (0, None)
    weights and model.load_state_dict(weights)
    if has_snapshots:
        state = snapshot.State(model=model)
        # A snapshot may fall on the checkpoint's own step, and is then the one to use.
        done = state.restore(newer_than=max(done - 1, 0)) or done
    if done:
        print("resumes from", done, "finite" if model.weight.isfinite().all() else "nan")
        dist.barrier(); dist.destroy_process_group(); sys.exit()
    saved = 0
    for step in range(1, 10**4):
        time.sleep(0.01), dist.barrier()
        if step > 30 and saved == step - 1 and fault != "preemption":
            if fault != "a NaN":
                ready()
                if fault == "a rank crashes" and RANK: raise RuntimeError
                idle()
            model.weight.data[0, 0] = torch.nan
        if step % 20 == 0 and not RANK:
            torch.save((step, model.state_dict()), "partial"); os.rename("partial", "checkpoint")
            print("checkpoint", step)
        is_finite = model.weight.isfinite().all()
        if has_snapshots and state.save(step) and is_finite:
            saved = step; RANK or print("snapshot", step)
        saved = saved if has_snapshots else step
        if step % 20 == 0 and not is_finite: dist.barrier(); print("loss nan"); idle()
        step > 30 and fault == "preemption" and mark(f"ready{RANK}", step)
"""
FLAGS = {
    "a rank crashes": ["--max_restarts=1"],
    "a hang": ["--max_restarts=1", "--hang_timeout=5", "--first_progress_timeout=100"],
    "a lost node": ["--max_restarts=1", "--host=node[1-3]", "--nnodes=2", "--log_dir=logs"],
    "preemption": ["--snapshot_dir=snapshots"],
    "a NaN": ["--max_restarts=1", "--fail_on=loss.*nan"],
}
both = pytest.mark.parametrize("saving", ["snapshots", "checkpoints"])


def words(box, fault, saving):
    need_torch(PEER_TORCH)
    return ["--preload=torch", *FLAGS[fault], box.script(SCRIPT), fault, saving]


def last(kind, job):
    return int(re.findall(rf"{kind} (\d+)", job.out)[-1])


def expected(saving, job):
    return last("snapshot" if saving == "snapshots" else "checkpoint", job)


def test_each_row_is_tested():
    rows = re.findall(r"(?m)^\| ([^|]+) \|", (ROOT / "docs/costs.md").read_text())
    assert rows[1:] == list(FLAGS)


@both
@pytest.mark.parametrize("fault", ["a rank crashes", "a hang"])
def test_failure_of_a_rank(box, fault, saving):
    job = box.run("--nproc=2", *words(box, fault, saving))
    assert job.status == 0 and last("resumes from", job) == expected(saving, job)
    assert ("from memory" in job.err) == (saving == "snapshots")


@pytest.mark.slow
@both
def test_lost_node(box, own_cluster, saving):
    login = own_cluster.on("login")
    job = box.start("run", "--nproc=1", *words(box, "a lost node", saving), via=login)
    box.ready(2)

    def has_reached_a_partner():
        listing = json.loads(box.run("snapshots", "logs", "--json", via=login).out)["snapshots"]
        return last("snapshot", job) in [s["step"] for s in listing if "replica" in s["where"]]

    if saving == "snapshots":
        until(has_reached_a_partner, pause=0.5)
    own_cluster.control("crash", "node2")
    assert job.wait() == 0 and last("resumes from", job) == expected(saving, job)
    assert ("from a partner" in job.err) == (saving == "snapshots")


@both
def test_preemption(box, saving):
    stopped = box.start("--nproc=2", *words(box, "preemption", saving))
    reached = max(box.ready(2))
    stopped.signal(signal.SIGTERM)
    assert stopped.wait() == 143
    job = box.run("--nproc=2", *words(box, "preemption", saving))
    assert job.status == 0
    if saving == "snapshots":
        assert last("resumes from", job) > reached and "from disk" in job.err
    else:
        assert last("resumes from", job) % 20 == 0


@both
def test_nan(box, saving):
    job = box.run("--nproc=2", *words(box, "a NaN", saving))
    step, weights = re.search(r"resumes from (\d+) (\w+)", job.out).groups()
    if saving == "snapshots":
        assert weights == "finite" and step in re.findall(r"snapshot (\d+)", job.out)[-2:]
    else:
        assert weights == "nan" and int(step) == last("checkpoint", job)
