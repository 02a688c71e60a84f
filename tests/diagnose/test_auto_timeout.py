"""--hang_timeout auto learns the job's rhythm, warns first, and acts later."""

import pytest

from nodelaunch.control.evidence import Progress
from nodelaunch.control.hangs import HangPolicy
from nodelaunch.control.phases import LearnedPauses
from nodelaunch.spec.flags import Spec

from harness import assert_refused, need_torch
from standbys import events

STEPS = "for _ in range(20): print('step'); time.sleep(0.1)\n"


def test_it_warns_with_the_report_and_then_stops(box):
    job = box.launch(1, STEPS + "idle()", "--hang_timeout=auto:6", "--log_dir=logs")
    assert job.wait() == 124 and events(box, "hang_warning")
    warning, _, end = job.err.rpartition("nodelaunch: hang, seen")
    assert "this may be a hang" in warning and "in idle" in warning and "in idle" in end


def test_pause_that_was_stopped_is_given_longer_at_the_same_place(box):
    flags = ["--hang_timeout=auto:1.5", "--max_restarts=1"]
    steady = "for _ in range(40): print('step'); time.sleep(0.1)\n"
    same = box.launch(1, steady + "time.sleep(4.5)", *flags)
    other = box.start(
        *flags, box.script(steady + "if ATTEMPT: time.sleep(4.5)\nelse: idle()", "o.py")
    )
    assert same.wait() == 0 and "restart 1" in same.err and other.wait() == 124


def test_silent_work_and_start_up_get_more_room(box):
    busy = "began = time.time()\nwhile time.time() < began + 5: pass"
    assert box.launch(1, "time.sleep(4)\n" + STEPS + busy, "--hang_timeout=auto:2").wait() == 0


def test_work_that_holds_the_gil_right_after_a_collective_is_work(box):
    need_torch((2, 10))
    box.write("statistics.py", "open('imported', 'w')")
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(20): dist.barrier()
        time.sleep(RANK)
        dist.barrier()
        sys.setswitchinterval(100)
        began = time.time()
        while not RANK and time.time() < began + 8: pass
        dist.barrier()
        dist.destroy_process_group()
    """
    assert box.launch(2, source, "--hang_timeout=auto:3").wait() == 0
    assert not (box.path / "imported").exists()


def test_wait_that_the_records_did_not_show_is_counted_afresh():
    def waited(seconds):
        return [Progress(0, 0, 10**6, True, stalled_for=seconds, waited_for=seconds)]

    policy = HangPolicy(Spec().replace(hang_timeout=10), LearnedPauses())
    policy.discount_wait(waited(100))
    assert not policy.overdue(waited(109)) and policy.overdue(waited(130)).left == 0


def first_verdicts(pauses, is_busy=False):
    """How long a last pause lasts before the warning and the stop, after those others."""
    policy, warned = HangPolicy(Spec().replace(hang_timeout="auto"), LearnedPauses()), None
    for length in [1] * 5 + pauses + [10**5]:
        for quiet in range(length):
            reports = [Progress(0, quiet, 10**6, True, idle_for=0 if is_busy else quiet)]
            policy.learn(reports)
            if (overdue := policy.overdue(reports)) and length == 10**5:
                warned = warned or quiet
                if overdue.left <= 0:
                    return warned, quiet
            assert not overdue or overdue.left > 0
    return None


def test_limits_follow_the_longest_pause():
    assert first_verdicts([]) == (30, 120)
    assert first_verdicts([], is_busy=True) == (450, 1800)
    assert first_verdicts([101, 1, 301]) == (600, 1200)


@pytest.mark.parametrize("value", ["automatic", "auto:", "auto:0", "-1"])
def test_bad_value_is_refused(box, value):
    assert_refused(box, box.launch(1, "ready()", f"--hang_timeout={value}"), "or auto")
