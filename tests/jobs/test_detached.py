"""Finding jobs again, shown on detached ones as they need no cluster."""

import json
import shutil

import pytest

import nodelaunch

from harness import assert_refused


def listed(box, *words):
    return json.loads(box.run("status", "--json", *words).out)["jobs"]


def test_a_name_stands_for_its_latest_job_and_any_that_still_run(box):
    box.script("await_mark(sys.argv[1]); sys.exit(int(sys.argv[2]))")
    box.mark("now")
    for words, status in ((["now", 3], 3), (["now", 0], 0)):
        assert box.run("run", "--detach", "--nproc=1", "train.py", *words).status == 0
        assert box.run("wait", "train.py").status == status
    assert box.run("wait", listed(box)[0]["id"]).status == 3

    for words in (["later", 4], ["now", 0]):
        assert box.run("run", "--detach", "--nproc=1", "train.py", *words).status == 0
    assert box.run("wait", "train.py", "--timeout=1").status == 124
    box.mark("later")
    assert box.run("wait", listed(box)[2]["id"]).status == 4


def test_job_whose_folder_is_removed_is_gone_and_not_failed(box):
    assert box.run("run", "--detach", box.script("")).status == 0
    assert box.run("wait", "train.py").status == 0
    shutil.rmtree(box.path / "nodelaunch-jobs")
    assert not listed(box) and listed(box, "train.py")[0]["state"] == "gone"
    assert box.run("wait", "train.py").status == 125
    assert_refused(box, box.run("status", "a{99999999999999999999}"), "no regex")


def test_what_keeps_a_detached_job_from_starting_is_said(box):
    env = {"NODELAUNCH_STATE_DIR": "/dev/null/state"}
    job = box.run("run", "--detach", "--force_multi", box.script(""), env=env)
    assert_refused(box, job, "name another folder in NODELAUNCH_STATE_DIR", status=125)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: nodelaunch.submit("train.py", "--lr 1"), "a list of words"),
        (lambda: nodelaunch.submit("missing.py", ["--lr", 0.1]), "does not exist"),
        (lambda: nodelaunch.submit_array("missing.py", range(3)), "does not exist"),
        (lambda: nodelaunch.wait("a", states=["RUNNING"]), "expected pending, running"),
        (lambda: nodelaunch.stop(25), 'no job "25"'),
    ],
)
def test_python_api_names_a_mistake(call, phrase, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(nodelaunch.LaunchError, match=phrase):
        call()
