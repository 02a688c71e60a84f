"""scripts/gpu works before it meets a GPU. Where there is one, these tests use it."""

import json
import re
import sys

import pytest

from harness import PEER_TORCH, ROOT, need_torch

LONG = ("restarts", "snapshots", "hangs", "speed")


@pytest.mark.timeout(660)
@pytest.mark.parametrize(
    "part",
    [
        pytest.param("devices", marks=pytest.mark.slow),
        *(pytest.param(part, marks=pytest.mark.soak) for part in LONG),
    ],
)
def test_part_ends_with_a_table_of_checks_that_pass(box, part):
    need_torch(PEER_TORCH)
    job = box.spawn([ROOT / "scripts/gpu", "--out=out", part], env={"PYTHON": sys.executable})
    assert job.process.wait(600) == 0
    table = (box.path / "out/results.md").read_text()
    assert table in job.out and table.count("| ok |") == table.count(f"| {part} |") > 1
    assert json.loads((box.path / "out/captured.json").read_text()) or part != "hangs"
    box.await_nothing_left()


def test_every_question_to_nvidia_smi_is_captured():
    def questions(folder):
        source = "".join(path.read_text() for path in (ROOT / folder).rglob("*.py"))
        return set(re.findall(r"--query-[\w=,.-]+", source))

    assert questions("nodelaunch") and questions("nodelaunch") <= questions("scripts/gpuchecks")
