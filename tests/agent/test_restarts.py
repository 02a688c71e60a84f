"""--max_restarts on one node."""

import json
import os
import re
import signal
import socket
import subprocess

import pytest

from harness import FOREVER, alive, until
from machines import write_sysroot
from standbys import await_standbys, events


def test_restart_has_a_new_count_and_logs_and_none_of_the_old_tree(box, both_modes):
    source = """
        print(ATTEMPT, os.environ["TORCHELASTIC_MAX_RESTARTS"])
        if ATTEMPT:
            assert not os.path.exists("/proc/" + open(f"{MARKS}/daemon{ATTEMPT - 1}-0").read())
        if ATTEMPT < 2:
            daemon(f"daemon{ATTEMPT}-{RANK}")
            await_mark(f"daemon{ATTEMPT}-0")
            sys.exit(f"failure {ATTEMPT}") if RANK else idle()
    """
    job = box.launch(2, source, "--max_restarts=3", "--log_dir=logs", "--enable_each_rank_log=ds")
    assert job.wait() == 0 and not box.leftovers()
    logs = [path.read_text().split() for path in sorted(box.path.glob("logs/*/*/0/stdout.log"))]
    assert [log[:2] for log in logs] == [["0", "3"], ["1", "3"], ["2", "3"]]
    assert len(list(box.path.glob("ds/*_rank0.log"))) == 3
    for words in ("failure 0", "restart 2 of 3", "3 attempts, with", "attempt 2 ran"):
        assert words in job.err
    (result,) = box.path.glob("logs/*/result.json")
    assert [attempt["status"] for attempt in json.loads(result.read_text())["attempts"]] == [
        1,
        1,
        0,
    ]


def test_restart_avoids_a_port_that_has_been_taken_meanwhile(box):
    source = (
        "mark(f'port{ATTEMPT}', os.environ['MASTER_PORT']); await_mark('go'); exit(not ATTEMPT)"
    )
    job = box.launch(1, source, "--max_restarts=1")
    with socket.create_server(("", box.pid("port0"))):
        box.mark("go")
        assert job.wait() == 0 and box.read("port1") != box.read("port0")


def test_budget_runs_out_with_the_cause_in_the_last_lines(box):
    job = box.launch(1, "raise ValueError(f'attempt {ATTEMPT}')", "--max_restarts=2")
    assert job.wait() == 1
    assert "no restart: --max_restarts allows 2 restarts" in job.err
    assert job.err.endswith("ValueError: attempt 2\n")


def test_hang_restarts(box):
    flags = ["--max_restarts=1", "--hang_timeout=1", "--first_progress_timeout=200"]
    job = box.launch(1, "print('up'); ATTEMPT or idle()", *flags)
    assert job.wait() == 0 and "hang, seen on" in job.err


def test_restart_has_its_own_short_grace(box):
    source = "ATTEMPT or (ignore_term(), await_all(), sys.exit(1) if RANK else idle())"
    flags = ["--max_restarts=1", "--restart_grace=0.1", "--grace", FOREVER]
    assert box.launch(2, source, *flags).wait() == 0


@pytest.mark.parametrize("when", ["running", "stopping for a restart"])
def test_stop_signal_never_restarts(box, when):
    source = """
        mark(f"attempt{ATTEMPT}")
        on(signal.SIGTERM, lambda: (mark("told"), await_mark("go"), sys.exit(1)))
        ready()
        (await_mark("fail"), sys.exit(1)) if RANK else idle()
    """
    job = box.launch(2, source, "--max_restarts=5", "--restart_grace", FOREVER)
    box.ready(2)
    if when != "running":
        box.mark("fail")
        box.read("told")
    job.signal(signal.SIGTERM)
    job.supervisor.terminate()  # so that it knows before the ranks can end
    box.mark("go")
    assert job.wait() == 143
    assert not box.marked("attempt1")


def test_named_exit_codes_forbid_a_restart(box):
    job = box.launch(
        1, "sys.exit(65 if ATTEMPT else 1)", "--max_restarts=9", "--no_restart_codes=64-78"
    )
    assert job.wait() == 65
    assert "restart 1 of 9" in job.err and "restart 2" not in job.err


def test_window_renews_the_budget(box):
    source = "time.sleep(0.2); sys.exit(ATTEMPT < 2)"
    assert box.launch(1, source, "--max_restarts=1", "--restart_window=0.1").wait() == 0
    assert box.launch(1, source, "--max_restarts=1", "--restart_window=500").wait() == 1


def test_job_that_keeps_failing_at_its_start_backs_off_until_a_signal(box):
    job = box.launch(1, "sys.exit(1)", "--max_restarts=1000")
    job.await_text("waiting 1 s")
    job.signal(signal.SIGINT)
    assert job.wait() == 130
    assert "waiting 0.25 s" in job.err and "waiting 0.5 s" in job.err


def test_edited_script_is_read_afresh(box, both_modes):
    job = box.launch(1, "ready(); await_mark('go'); sys.exit(1)", "--max_restarts=1")
    box.ready(1)
    box.write("added.py", "WORD = 'mended'")
    box.script("import added; print(added.WORD)")
    box.mark("go")
    assert job.wait() == 0 and job.out == "mended\n"


@pytest.mark.parametrize("freed", [True, False])
def test_restart_waits_for_gpu_memory_until_a_deadline(box, freed):
    write_sysroot(box.path / "root", gpu_nodes=[0])
    smi = "#!/bin/sh\necho >>marks/asked\ntest -e marks/freed || cat marks/pid0\necho; echo 4242\n"
    box.write("bin/nvidia-smi", smi, 0o755)
    env = {"NODELAUNCH_SYSROOT": "root", "PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    flags = ["--max_restarts=1", f"--gpu_free_timeout={FOREVER if freed else 1}"]
    job = box.launch(1, "mark(f'pid{ATTEMPT}'); sys.exit(not ATTEMPT)", *flags, env=env)
    if freed:
        until(lambda: len(box.read("asked")) > 2)
        assert not box.marked("pid1")
        box.mark("freed")
    assert job.wait() == 0
    assert ("GPU memory may not be free" in job.err) == (not freed)


@pytest.mark.soak
def test_a_thousand_restarts_leak_nothing(box, both_modes):
    source = """
        if ATTEMPT in (100, 1000):
            mark(f"at{ATTEMPT}")
            await_mark(f"go{ATTEMPT}")
        os._exit(ATTEMPT < 1000)
    """
    job = box.launch(1, source, "--max_restarts=1000", "--restart_backoff=0")
    usage = []
    for attempt in (100, 1000):
        for step in range(100, attempt + 1, 100):
            job.await_text(f"restart {step} of")
        box.read(f"at{attempt}")
        await_standbys(job, job.err.partition(f"restart {attempt} of")[0].count(" ready, in ") + 1)
        until(lambda: job.supervisor.status() == "sleeping")
        tree = [job.supervisor, *job.supervisor.children(recursive=True)]
        assert all(map(alive, tree))
        files = len(list((box.path / "state").rglob("*")))
        counts = (len(tree), sum(process.num_fds() for process in tree), files)
        usage.append((counts, sum(process.memory_info().rss for process in tree)))
        box.mark(f"go{attempt}")
    assert job.wait() == 0
    assert usage[0][0] == usage[1][0]
    # An attempt keeps 3 to 4 KiB: its line for the summary, and its two events for `report`.
    assert (usage[1][1] - usage[0][1]) / 900 < 5 << 10


def test_lost_time_is_the_reports_and_its_phases_are_recorded(box):
    source = "time.sleep(ATTEMPT); print('step'); time.sleep(0.5); sys.exit(not ATTEMPT)"
    job = box.launch(1, source, "--max_restarts=1", "--log_dir=logs")
    assert job.wait() == 0
    lost = re.search(r"with (\S+) s spent detecting and restarting", job.err)
    (recovery,) = events(box, "recovery")
    phases = ("last_progress", "failed", "noticed", "stopped", "started", "first_output")
    times = [recovery[phase] for phase in phases]
    assert times == sorted(times) and times[-1] - times[0] > 1.4
    seconds = json.loads(box.run("report", "logs", "--json").out)["seconds"]
    assert float(lost[1]) == pytest.approx(seconds["detecting"] + seconds["restarting"], abs=0.006)
    assert float(lost[1]) == pytest.approx(recovery["first_output"] - recovery["failed"], abs=0.05)


SURVIVOR = """
    import atexit, ctypes
    class Slow:
        def __del__(self, pause=ctypes.CDLL(None).pause, note=os.mkdir):
            note("marks/tearing-down"), {teardown}
    if not ATTEMPT:
        told = []
        on(signal.SIGTERM, lambda: told.append(1))
        await_all()
        RANK and sys.exit(1)
        while not told:
            time.sleep(0.01)
        atexit.register(lambda: (time.sleep(0.3), mark("saved")))
        sys.slow = Slow()
        {ending}
"""


def test_survivor_that_has_lost_its_peer_saves_but_is_not_waited_for_after_that(box, both_modes):
    lost = "raise RuntimeError('[gloo/transport/tcp/pair.cc:547] Connection closed by peer')"
    source = SURVIVOR.format(teardown="pause()", ending=lost)
    job = box.launch(2, source, "--max_restarts=1", "--restart_grace", FOREVER)
    assert job.wait() == 0 and box.marked("saved")
    assert "rank 0 followed with errors about a lost peer" in job.err


def test_survivor_that_leaves_in_good_order_keeps_its_grace_to_the_end(box):
    teardown = "self.sleep(0.3), note('marks/torn-down')\n        sleep = staticmethod(time.sleep)"
    source = SURVIVOR.format(teardown=teardown, ending="")
    job = box.launch(2, source, "--max_restarts=1", "--restart_grace", FOREVER)
    assert job.wait() == 0 and box.marked("saved") and box.marked("torn-down")


def test_backlog_of_a_stalled_reader_does_not_grow_with_the_restarts(box):
    source = """
        if ATTEMPT == 4: ready(); idle()
        if RANK: await_mark(f"flooding{ATTEMPT}"); sys.exit(1)
        on(15, lambda: (os.write(1, b"x" * 20_000_000), os._exit(0)))
        mark(f"flooding{ATTEMPT}"); idle()
    """
    flags = ["--max_restarts=4", "--restart_backoff=0", "--no_standby"]
    job = box.launch(2, source, *flags, stdout=subprocess.PIPE)
    box.ready(2)
    assert job.supervisor.memory_info().rss < 36 << 20 and "were dropped" in job.err
