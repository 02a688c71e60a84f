"""--on_event and --metrics_file."""

import json
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import until

NASTY = "$(touch pwned) `touch pwned` '\"; touch pwned"


def told(box):
    return [json.loads(line) for line in (box.path / "told").read_text().splitlines()]


def test_events_come_in_order_as_text_and_without_secrets(box):
    source = f"""
        print("up")
        if ATTEMPT == 0: raise ValueError({NASTY!r} + os.environ["HF_TOKEN"])
        idle()
    """
    flags = ["--max_restarts=1", "--hang_timeout=2", "--on_event=cat >>told"]
    assert box.launch(1, source, *flags, env={"HF_TOKEN": "hf_secret"}).wait() == 124
    events = told(box)
    assert [event["event"] for event in events] == ["start", "failure", "restart", "hang", "end"]
    assert (
        events[1]["cause"]["error"].endswith(NASTY + "<HF_TOKEN>") and events[-1]["status"] == 124
    )
    assert all(
        event["time"] and event["summary"] and event["name"] == "train.py" for event in events
    )
    assert not (box.path / "pwned").exists()


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("echo no route; exit 7", "exited with code 7: no route"),
        ("sleep 280 & sleep 280", "within 1 s"),
    ],
)
def test_a_bad_command_neither_fails_nor_outlives_the_job(box, command, warning):
    flags = ["--max_restarts=1", f"--on_event={command}", "--on_event_timeout=1"]
    job = box.launch(1, "sys.exit(not ATTEMPT)", *flags)
    assert job.wait() == 0 and job.err.count(warning) == 1 and not box.leftovers()


def test_a_stuck_command_holds_up_neither_a_restart_nor_later_events(box):
    command = "--on_event=cat >>told; until [ -e marks/free ]; do sleep 0.1; done"
    job = box.launch(
        1, "sys.exit(not ATTEMPT)", "--max_restarts=1", command, "--on_event_timeout=999"
    )
    until(lambda: (box.path / "told").exists() and len(told(box)) == 4)
    box.mark("free")
    assert job.wait() == 0


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("how", ["run", "elastic", "submit"])
def test_the_end_of_a_job_that_is_stopped_is_told_once(box, with_a_spare, how):
    cli, wait = with_a_spare(how, "--on_event=cat >>told")
    cli("stop", "train.py") if how == "submit" else box.jobs[0].signal(signal.SIGTERM)
    assert wait() == 143
    assert [event["event"] for event in told(box)] == ["start", "end"]


def test_prometheus_reads_the_metrics(box, steps):
    def metrics():
        families = text_string_to_metric_families(path.read_text() if path.exists() else "")
        samples = [sample for family in families for sample in family.samples]
        assert all(sample.labels["name"] == name for sample in samples)
        return {s.name[11:] + s.labels.get("state", ""): s.value for s in samples}

    path, name = box.path / "new/job.prom", 'a "b\\.py'
    (box.path / "train.py").rename(box.path / name)
    job = box.start("--nproc=2", "--max_restarts=3", f"--metrics_file={path}", name)
    box.mark("fail")
    until(lambda: (now := metrics()).get("attempt") == 1 and now["running"] and "step" in now)
    now = metrics()
    assert [now[n] for n in ("running", "restarts_total", "restarts_left", "nodesmember")] == [
        1,
        1,
        2,
        1,
    ]
    box.mark("done")
    assert job.wait() == 0 and (metrics()["running"], metrics()["exit_status"]) == (0, 0)
