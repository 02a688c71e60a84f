"""nodelaunch logs, by rank and by attempt."""

import pytest

SOURCE = """
    for line in range(300): print(ATTEMPT, RANK, line)
    await_all() if ATTEMPT else (mark(f"first{RANK}"), await_mark("first0", "first1", "fail"))
    sys.exit(not ATTEMPT)
"""
FLAGS = ["--nproc=2", "--max_restarts=1", "--log_max_size=500"]


def lines(attempts, rank, first=0):
    return "".join(f"{attempt} {rank} {n}\n" for attempt in attempts for n in range(first, 300))


@pytest.mark.parametrize("how", [["run", "--detach"], ["--log_dir=L"]])
def test_follow_goes_on_across_restarts_and_rotations(box, how):
    name = "L" if how == ["--log_dir=L"] else "train.py"
    box.start(*how, *FLAGS, box.script(SOURCE))
    box.read("first0"), box.read("first1")
    follower = box.start("logs", name, "-f", "--rank=1")
    follower.await_text("0 1 299")
    box.mark("fail")
    assert follower.wait() == 0 and follower.out == lines([0, 1], 1)
    assert box.run("logs", name, "--rank=0", "--attempt=0").out == lines([0], 0)
    assert box.run("logs", name, "--rank=0", "-n", "100").out == lines([1], 0, first=200)
    assert box.run("logs", name, "--attempt=-1", "-n1").out == "rank 0: 1 0 299\nrank 1: 1 1 299\n"
    assert "no such rank" in box.run("logs", name, "--rank=2").err


def test_last_lines_of_the_whole_output(box):
    box.run("run", "--detach", "--nproc=1", "-q", box.script("print('a\\nb'); print('c', end='')"))
    assert box.run("wait", "train.py").status == 0
    assert box.run("logs", "-n", "2").out.split() == ["b", "c"]
