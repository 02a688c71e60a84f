"""The report accounts for a job's time, says what it does not know, and opens old records."""

import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from nodelaunch.control.news import Work
from nodelaunch.record.history import KINDS, fold
from nodelaunch.record.page import render_page
from nodelaunch.record.recoveries import PHASES
from nodelaunch.record.report import as_json, as_text

from harness import PEER_TORCH, ROOT, assert_refused, need_program, need_torch

HOSTILE = '<img src=x onerror="document.title=1"></pre><script>document.title=1</script>\x1b[2J'


def event(name, time, /, **fields):
    return {"version": 1, "event": name, "time": time, "summary": name, **fields}


def attempt(number, began, stalled, noticed, steps=(None, None), hosts=("a",), **cause):
    """Its work starts a second after it, and it ends a second after it was noticed."""
    work = Work("step", began + 1, stalled, *steps, stalled)._asdict()
    cause = cause and {"kind": "rank", "status": 1, "summary": "it failed", **cause}
    end = {"cause": cause or None, "work": work, "stalled": stalled, "noticed": noticed}
    return [
        event("attempt", began, attempt=number, hosts=hosts),
        event("attempt_end", noticed + 1, **end),
    ]


def spent(history):
    return {kind: seconds for kind, seconds in history.seconds.items() if seconds}


def test_every_second_has_one_kind():
    history = fold(
        [
            *(event("submitted", 100), event("allocated", 110, requeues=0), event("start", 112)),
            *attempt(0, 113, 214, 224, (0, 100), error="E"),
            *attempt(1, 226, 237, 237, (80, 90), error="E"),
            *(event("end", 239, status=1, cause=None), event("requeued", 240, reason="time limit")),
            *(event("allocated", 300, requeues=1), event("start", 301)),
            *attempt(0, 302, 333, 333, (70, 100)),
            event("end", 335, status=0, cause=None),
        ]
    )
    expected = {"training": 100, "redone": 40, "detecting": 10, "restarting": 7, "queued": 70}
    assert spent(history) == expected | {"starting": 4, "stopping": 4}
    assert history.goodput == 100 / 165 and "an estimate" in history.notes[0]
    assert [(a.attempt, a.number) for a in history.attempts] == [(0, 0), (1, 1), (2, 0)]
    assert [(title, len(each)) for title, each in history.causes()] == [("E", 2)]


def test_what_no_record_tells_is_unknown():
    progress = event("progress", 160, work=Work("step", 101)._asdict())
    killed = [event("start", 100), attempt(0, 100, 0, 0)[0], progress, {}]
    history = fold([*killed, event("allocated", 500, requeues=1), *attempt(0, 500, 510, 510)])
    assert spent(history)["unknown"] == 340
    assert (spent(history)["unconfirmed"], spent(history)["training"]) == (59, 9)
    assert "redone is not known" in history.notes[0] and "1 line" in history.notes[-1]


def test_a_groups_title_shows_only_what_its_causes_share():
    errors = ("error 2 on GPU 7", "error 700 on GPU 7")
    history = fold(e for n, error in enumerate(errors) for e in attempt(n, n, n, n, error=error))
    assert history.causes()[0][0] == "error * on GPU 7"


@pytest.mark.parametrize("junk", [None, 1e18, [1], "x"])
def test_any_damaged_field_is_survived(junk):
    def damaged(value):
        for name, item in value.items() if isinstance(value, dict) else ():
            yield {key: value[key] for key in value if key != name}
            yield from (value | {name: other} for other in (junk, *damaged(item)))

    whole = [event("start", 1), *attempt(0, 1, 5, 6, (0, 9), error="E", host="a", notes=["n"])]
    whole += [event("node_lost", 7, host="a"), *attempt(1, 8, 20, 20, (3, 12))]
    for place, original in enumerate(whole):
        for broken in damaged(original):
            history = fold([*whole[:place], broken, *whole[place + 1 :]])
            assert as_text(history) and render_page(history) and json.dumps(as_json(history))


def test_real_hang_and_redone_steps_are_measured(box):
    source = """
        import nodelaunch
        for step in range(5 * ATTEMPT, 11):
            nodelaunch.heartbeat(step); mark(f"{ATTEMPT}-{step}", time.time()); time.sleep(0.1)
        ATTEMPT or idle()
    """
    assert box.launch(1, source, "--max_restarts=1", "--hang_timeout=3", "--log_dir=L").wait() == 0
    report = json.loads(box.run("report", "L", "--json").out)
    first = float(box.read("0-10")) - float(box.read("0-0"))
    assert report["seconds"]["redone"] == pytest.approx(first / 2, abs=0.5)
    assert report["seconds"]["detecting"] >= 2.9 and report["seconds"]["redone"] > 0.4
    assert [(a["first_step"], a["last_step"]) for a in report["attempts"]] == [(0, 10), (5, 10)]


def test_recovery_counts_to_the_first_step_and_not_to_a_warning(box):
    need_torch(PEER_TORCH)
    source = """
        print("UserWarning: something", file=sys.stderr)
        import torch; from nodelaunch import heartbeat, snapshot
        heartbeat(allow=600)
        state = snapshot.State(weights=torch.ones(3))
        first = state.restore() + 1
        mark("restored", time.time()); time.sleep(2 * ATTEMPT); mark("stepped", time.time())
        for step in range(first, first + 3): state.save(step, force=True)
        sys.exit(not ATTEMPT)
    """
    job = box.launch(1, source, "--max_restarts=1", "--log_dir=L")
    assert job.wait() == 0 and "restarting, up to the first step:" in job.err
    report = json.loads(box.run("report", "L", "--json").out)
    (recovery,) = report["recoveries"]
    phases, compiling = (
        recovery["seconds"],
        float(box.read("stepped")) - float(box.read("restored")),
    )
    assert recovery["until"] == "step" and None not in phases.values()
    assert list(phases) == ["detecting", "stopping", "starting", "restoring", "first_step"]
    assert phases["first_step"] > compiling - 0.5
    lost = report["seconds"]["detecting"] + report["seconds"]["restarting"]
    assert sum(phases.values()) == pytest.approx(lost)


def test_recovery_with_no_steps_is_labelled_for_what_it_is(box):
    job = box.launch(1, "print('up'); sys.exit(not ATTEMPT)", "--max_restarts=1", "--log_dir=L")
    assert job.wait() == 0 and "restarting, up to the first output:" in job.err
    text = box.run("report", "L").out
    assert "recoveries, up to the first output" in text and "before the first step" in text


def test_page_has_round_ticks_and_a_colour_for_each_kind():
    events = [event("start", 100), *attempt(0, 100, 150, 160), *attempt(1, 170, 243.4, 243.4)]
    page = render_page(fold(events))
    timeline = page[page.index("Timeline") : page.index("Recoveries")]
    assert re.findall(r'%">([\d.]+) s<', timeline) == [str(n) for n in range(20, 141, 20)]
    rules = dict(re.findall(r"(?m)^\.(\w+) { background: (.*); }", page))
    assert len({rules[kind] for kind in {*KINDS, *PHASES}}) == len({*KINDS, *PHASES})


def test_records_of_the_first_release_open(box):
    report = json.loads(box.run("report", ROOT / "tests/released/run-1", "--json").out)
    assert report["attempts"][0]["cause"]["host"] == "boxa" and report["status"] == 3
    text = box.run("report", ROOT / "tests/released/job-1/folder").out
    assert "failed, with status 3" in text and "no attempt is on record" in text


def test_run_records_alone_give_the_same_attempts(box):
    flags = ["--max_restarts=2", "--log_dir=L"]
    assert box.launch(2, "print('up'); sys.exit(ATTEMPT < 2 and RANK)", *flags).wait() == 0
    reports = [json.loads(box.run("report", "L", "--json").out)]
    next(box.path.glob("L/*/job.jsonl")).unlink()
    reports.append(json.loads(box.run("report", "L", "--json").out))
    whole, pieced = ([attempt["cause"] for attempt in each["attempts"]] for each in reports)
    assert whole == pieced and len(whole) == 3


def test_the_latest_job_of_a_folder_is_taken_and_a_newer_format_is_refused(box):
    for status in (3, 4):
        box.launch(1, f"sys.exit({status})", "--log_dir=L").wait()
    report = json.loads(box.run("report", "L", "--json").out)
    assert report["status"] == 4 and "1 other job" in report["notes"][-1]
    box.write("new/job.jsonl", '{"version": 2, "event": "start", "time": 1}\n')
    assert_refused(box, box.run("report", "new"), "a newer nodelaunch")


def test_page_of_a_huge_job_is_readable_and_its_text_stays_text(box):
    hosts, events = [f"gpu{n:04}" for n in range(1000)], [event("start", 1, job="7", name=HOSTILE)]
    for n in range(500):
        cause = {
            "error": f"Traceback\n{HOSTILE}{'x' * 500}",
            "host": hosts[n % 97],
            "summary": HOSTILE,
        }
        events += attempt(n, 1 + 100 * n, 100 * n + 90, 100 * n + 95, hosts=hosts, **cause)
    box.write("job/job.jsonl", "".join(json.dumps(each) + "\n" for each in events))
    assert "\x1b" not in box.run("report", "job").out
    assert box.run("report", "job", "--html=page.html").status == 0
    shutil.rmtree(box.path / "job")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=need_program("chromium"))
        for scheme, is_light in (("light", True), ("dark", False)):
            page, fetched = browser.new_page(color_scheme=scheme), []
            page.on("request", lambda request, fetched=fetched: fetched.append(request.url))
            page.goto((box.path / "page.html").as_uri())
            style = "getComputedStyle(document.body)"
            paper, ink = (
                int(page.evaluate(f"{style}.{name}")[4:].split(",")[0])
                for name in ("backgroundColor", "color")
            )
            assert abs(paper - ink) > 180 and (paper > ink) == is_light
            assert "<img" in page.title() and not page.locator("img, script").count()
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert page.locator("section").nth(1).bounding_box()["height"] < 800
            mark = page.locator(".mark").last
            traceback = page.locator(mark.get_attribute("href"))
            assert not traceback.is_visible()
            mark.click()
            traceback.wait_for()
            assert HOSTILE[:40] in traceback.inner_text() and len(fetched) == 1
        browser.close()
