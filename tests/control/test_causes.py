"""One ordering of causes, with a coordinator and without."""

import itertools
import shutil

import pytest

from nodelaunch.control.causes import Cause, best_claim, claim_about_job
from nodelaunch.record.runrecord import first_cause, write_result, write_verdict

from harness import ROOT

# Best first. The better ones are later by the clock, which must not count against them.
ENDS = [
    (Cause("rank", 3, "the coordinator's choice", 90), True),
    (None, True),
    (Cause("rank", 4, "an error of its own", 70), False),
    (Cause("rank", 5, "a later one", 80), False),
    (Cause("membership", 125, "no coordinator", 60, secondhand=True), False),
    (Cause("rank", 1, "lost a peer", 50, secondhand=True), False),
    (Cause("signal", 143, "stopped by srun", 40), True),
]


def test_evidence_comes_before_time():
    for better, worse in itertools.combinations(ENDS, 2):
        assert best_claim([claim_about_job(*worse), claim_about_job(*better)]).cause == better[0]


@pytest.mark.parametrize("best", range(len(ENDS)))
def test_result_files_are_read_in_the_same_order(tmp_path, best):
    for cause, is_decided in ENDS[best:]:
        write_result(str(tmp_path), {}, cause, is_decided)
    write_verdict(str(tmp_path))
    cause = ENDS[best][0]
    assert int((tmp_path / "verdict").read_text()) == (cause.status if cause else 0)
    assert first_cause(str(tmp_path)).summary == (cause or ENDS[best + 1][0]).summary


def test_result_of_the_first_release_gives_a_verdict(tmp_path):
    shutil.copytree(ROOT / "tests/released/job-1/folder", tmp_path, dirs_exist_ok=True)
    write_verdict(str(tmp_path))
    assert (tmp_path / "verdict").read_text() == "3\n"
