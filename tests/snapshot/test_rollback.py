"""Going back to an older step: on request, after --fail_on, and past weights with NaN."""

import json
import re

import pytest
from snapshotjobs import ONE_IMPORT, TELL, finished, small_disk, steps_on_disk, told

from harness import until

NAN = "--fail_on=loss is nan"
# In the first attempt, step 23 spoils a weight. The loss is printed at every tenth step.
DIVERGES = """
    import torch; from nodelaunch import snapshot
    width = int(sys.argv[2])
    model = torch.nn.Linear(width, width)
    model.mask = torch.nn.Parameter(torch.full((2, 2), -torch.inf), requires_grad=False)
    torch.nn.init.zeros_(model.weight)
    if sys.argv[1] == "State":
        state = snapshot.State(model=model)
        done, save = state.restore(), lambda step: state.save(step, force=True)
    else:
        done, weights = snapshot.load() or (0, model.state_dict())
        model.load_state_dict(weights)
        save = lambda step: snapshot.save(step, model.state_dict())
    for step in range(done + 1, 41):
        model.weight.data += 1
        if (step, ATTEMPT, RANK) == (23, 0, 1): model.weight.data[3, 2] = float(sys.argv[3])
        save(step)
        if step % 10 == 0 and not ATTEMPT:
            mark(f"{step}-{RANK}"); await_mark(f"{step}-0", f"{step}-1")
            if not model.weight.isfinite().all(): print("loss is nan")
            if step == 30: idle()
    print("ends with", model.weight.mean().item(), "from", done)
"""


@pytest.mark.parametrize(
    ("calls", "width", "value"),
    [("State", 8, "nan"), ("State", 1500, "inf"), ("plain", 1500, "nan")],
)
def test_nan_that_is_printed_seven_steps_late_is_rolled_back(box, calls, width, value):
    flags = ["--nproc=2", "--max_restarts=1", NAN, TELL, ONE_IMPORT]
    job = box.run(*flags, box.script(DIVERGES), calls, width, value)
    assert job.status == 0 and job.out.count("ends with 40.0 from 22") == 2
    what = "model.weight" if calls == "State" else "weight"
    assert f"at step 23, {what} on rank 1 has NaN or infinite values" in job.err
    assert told(box, "rollback") == [(30, 22)]


def test_nan_in_the_first_step_after_a_load_displaces_nothing(box):
    source = """
        import torch; from nodelaunch import snapshot
        step, state = snapshot.load() or (0, dict(weight=torch.ones(3, 3), best=torch.zeros(2, 2)))
        print("from", step)
        state["best"][0, 0] = torch.inf
        state["weight"][1, 1] = torch.nan if step else 0
        snapshot.save(step + 1, state)
    """
    words = ["--nproc=1", "--snapshot_dir=d", box.script(source)]
    assert [box.run(*words).out for _ in range(2)] == ["from 0\n", "from 1\n"]
    assert steps_on_disk(box) == [1] and "1 save did not become a snapshot" in box.jobs[-1].err


@pytest.mark.parametrize(("value", "step"), [("2", 2), ("nan", 1)])
def test_agent_checks_the_last_save_of_a_rank_that_dies_before_it_can(box, value, step):
    source = f"""
        import torch; from nodelaunch import snapshot
        from nodelaunch.snapshot import finite
        if saved := snapshot.load(): print("from", saved[0]); os._exit(0)
        snapshot.save(1, dict(weight=(weight := torch.ones(2000, 2000)))); snapshot.load()
        finite.is_finite, weight[1999, 1999] = lambda tensor: idle(), float("{value}")
        snapshot.save(2, dict(weight=weight, mask=torch.full((4, 4), -torch.inf))); os._exit(1)
    """
    job = box.launch(1, source, "--max_restarts=1", ONE_IMPORT)
    assert job.wait() == 0 and job.out == f"from {step}\n"


def test_other_tensors_may_turn_nan(box):
    source = """
        import torch; from nodelaunch import snapshot
        for step in (1, 2):
            history = torch.full((9, 2), torch.nan if step == 2 else 0)
            snapshot.save(step, {"weight": torch.ones(9, 2), "history": history})
        state = snapshot.State(notes={"history": (history := torch.zeros(9, 2))})
        state.save(3); history[4, 1] = torch.nan; state.save(4)
    """
    job = box.launch(1, source, "--snapshot_dir=d")
    assert job.wait() == 0 and "warning" not in job.err and steps_on_disk(box)[-1] == 4


def test_fault_is_left_behind_even_if_the_disk_cannot_take_it(box):
    source = """
        from nodelaunch import snapshot
        step, _ = snapshot.load() or (0, None)
        print("from", step)
        if step: os._exit(0)
        snapshot.save(1, 0); await_mark("written"); snapshot.save(2, bytes(1 << 20))
        print("loss is nan"); idle()
    """
    with small_disk(box.path / "d", "256k"):
        job = box.launch(1, source, "--max_restarts=1", "--snapshot_dir=d", NAN, ONE_IMPORT)
        job.await_text("step 1 is written")
        box.mark("written")
        assert job.wait() == 0 and "from 1" in job.out
    assert "step 2 may have the fault, and could not be written" in job.err


def test_fault_that_comes_again_goes_further_back(box):
    source = """
        from nodelaunch import snapshot
        done, is_poisoned = snapshot.load() or (0, False)
        print("from", done)
        for step in range(done + 1, 41):
            is_poisoned |= step == 23 and not ATTEMPT
            snapshot.save(step, is_poisoned)
            if step == 1: await_mark("written")
            if step == 30 and is_poisoned: print("loss is nan"); idle()
    """
    job = box.launch(1, source, "--max_restarts=3", NAN, TELL, ONE_IMPORT)
    job.await_text("step 1 is written")
    box.mark("written")
    assert job.wait() == 0 and re.findall(r"from (\d+)", job.out) == ["0", "29", "1"]
    assert told(box, "rollback") == [(30, 29), (30, 1)]
    assert len(list(box.path.glob("nodelaunch-jobs/*/snapshots/step-000000030-*"))) == 2


STEPS_ON_DEMAND = """
    from nodelaunch import snapshot
    step, attempts = snapshot.load() or (0, [])
    print("from", step)
    while True:
        await_mark(f"step{step + 10}"); os.unlink(f"{MARKS}/step{step + 10}")
        snapshot.save(step := step + 10, attempts)
"""


def test_restart_goes_to_a_step_and_can_return_to_the_one_that_it_left(box):
    def listing():
        steps = json.loads(box.run("snapshots", "logs", "--json").out)["snapshots"]
        return {step["step"]: (*step["where"], *["left"] * step["left"]) for step in steps}

    flags = ["--snapshot_dir=d", "--snapshot_interval=0", "--snapshot_keep=3", "--log_dir=logs"]
    job = box.launch(1, STEPS_ON_DEMAND, *flags, TELL, ONE_IMPORT)
    for step in (10, 20, 30):
        box.mark(f"step{step}")
        job.await_text(f"step {step} is written")
    assert listing() == {10: ("disk",), 20: ("disk",), 30: ("memory", "disk")}
    refused = box.run("restart", "logs", "--step=15")
    assert refused.status == 1 and "no snapshot of step 15; there are steps 10, 20" in refused.err

    assert box.run("restart", "logs", "--step=10").out.endswith("from step 10\n")
    until(lambda: told(box, "rollback") == [(30, 10)])
    assert box.run("restart", "logs", "--step=30").out.endswith("from step 30\n")
    assert box.run("restart", "logs", "--step=20").out.endswith("from step 20\n")
    job.await_text("from 20\n")
    job.process.terminate()
    assert job.wait() == 143 and re.findall(r"from (\d+)", job.out) == ["0", "10", "30", "20"]
    assert listing() == {10: ("disk",), 20: ("disk",), 30: ("disk", "left")}
    box.launch(1, STEPS_ON_DEMAND, *flags).await_text("from 20\n")


def test_restart_to_a_step_overrules_the_scripts_own_checkpoint(box):
    source = """
        from nodelaunch import snapshot
        state = snapshot.State(notes=(notes := {"step": 50 * os.path.exists(MARKS + '/ready0')}))
        if step := state.restore(newer_than=notes["step"]): print(step, notes); sys.exit()
        for notes["step"] in (1, 2): state.save(notes["step"], force=True)
        on(signal.SIGTERM, sys.exit); ready(); idle()
    """
    job = box.launch(1, source, "--max_restarts=1", "--snapshot_dir=d", "--log_dir=L", "--grace=2")
    box.ready(1)
    until(lambda: 1 in steps_on_disk(box))
    assert box.run("restart", "L", "--step=1").status == 0
    assert job.wait() == 0 and job.out == "1 {'step': 1}\n"


def test_listing_shows_each_step_and_what_is_wrong_with_it(box):
    finished(box, 2, "sharded", 2)
    next(box.path.glob("d/step-000000002-*/rank-1-of-2.pt")).unlink()
    header, first, second, where = box.run("snapshots", "d").out.splitlines()
    assert header.split() == ["STEP", "WHERE", "SIZE", "AGE", "RANKS"]
    assert re.fullmatch(r"1 +disk +15\d KiB +[\d.]+ s +2", first) and second.endswith("incomplete")
    assert where == f"on disk: {box.path}/d"
    (step,) = json.loads(box.run("snapshots", "d", "--json", "--step=2").out)["snapshots"]
    assert step["problem"].endswith("lacks rank-1-of-2.pt") and step["ranks"] == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name one job or one snapshot folder"),
        (["nothing"], 'you have no job "nothing"'),
        (["marks"], "there is no snapshot and no job in"),
        (["array"], "has several runs; name one: task-0, task-1"),
        (["array/task-0", "--step=3"], "no snapshot of step 3; there are steps 7"),
        (["array/task-0", "--step=x"], "--step"),
        (["array/task-0", "--export=probe.py"], "exists; name a new or empty folder"),
    ],
)
def test_mistakes_are_named(box, words, said):
    for task in "01":
        box.write(f"array/task-{task}/step-000000007-1/replicated.pt", "")
    job = box.run("snapshots", *words)
    assert job.status in (1, 2) and said in job.err and job.err.count("\n") == 1
