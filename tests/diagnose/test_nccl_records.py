"""NCCL's records, built by the rules of torch's ProcessGroupNCCL.cpp: only GPUs make real ones."""

import itertools
import re
import time

import pytest

from nodelaunch.control.collectives import find_culprit
from nodelaunch.control.evidence import Frame, Stack
from nodelaunch.diagnose.flightrecorder import summarise
from nodelaunch.worker.sampler import Counters

GROUPS = {"0": [0, 1, 2, 3], "1": [1, 3]}


class Rank:
    def __init__(self, rank):
        self.rank, self.entries, self.counts = rank, {"gloo": [], "nccl": []}, {}
        self.clock = itertools.count(time.time_ns() - 60 * 10**9)

    def _record(self, name, state, group, backend="nccl", is_p2p=False):
        collectives, transfers = self.counts.get((backend, group), (0, 0))
        entry = {"process_group": [group, ""], "profiling_name": f"{backend}:{name}"}
        entry |= {"collective_seq_id": collectives, "p2p_seq_id": transfers, "is_p2p": is_p2p}
        entry |= {"state": state, "retired": state == "completed"}
        entry |= {"input_sizes": [[8]], "input_dtypes": ["Float"]}
        self.entries[backend].append(entry | {"time_created_ns": next(self.clock)})
        return self

    def _count(self, backend, group, collectives, transfers):
        before = self.counts.get((backend, group), (0, 0))
        self.counts[backend, group] = before[0] + collectives, before[1] + transfers

    def call(self, name, state="completed", group="0", backend="nccl"):
        self._count(backend, group, 1, 0)
        return self._record(name, state, group, backend)

    def batch(self, *transfers, state="completed", group="0"):
        """Each transfer is like "->2", with the peer's rank within the group."""
        self._count("nccl", group, 0, 1)
        for transfer in transfers:
            kind = "send" if transfer.startswith("->") else "recv"
            own = GROUPS[group].index(self.rank)
            self._record(f"{kind} {own}{transfer}", "scheduled", group, is_p2p=True)
        return self._record("coalesced", state, group)

    def stack(self):
        groups = summarise([{"entries": entries} for entries in self.entries.values()], GROUPS)
        return Stack(self.rank, "S", (Frame("step", "train.py", 9),), host="h", groups=groups)


def pipeline():
    """Four stages, after a few healthy steps."""
    stages = [Rank(rank) for rank in range(4)]
    for stage, _ in itertools.product(stages, range(3)):
        neighbours = [n for n in (stage.rank - 1, stage.rank + 1) if 0 <= n < 4]
        for _ in neighbours:
            stage.batch(*(f"{way}{peer}" for peer in neighbours for way in ("->", "<-")))
        stage.call("all_reduce")
    return stages


def finding(ranks):
    return find_culprit([rank.stack() for rank in ranks])


def test_healthy_pipeline_has_no_finding():
    assert finding(pipeline()) is None


@pytest.mark.parametrize("waiting", ["scheduled", "started"])
def test_stage_that_never_sends_is_named_and_not_those_that_wait(waiting):
    stages = pipeline()
    stages[0].batch("->1", "<-1", state=waiting)
    stages[1].batch("<-2", state=waiting)
    stages[3].batch("<-2", state=waiting)
    found = finding(stages)
    assert found.rank == 2 and re.match("rank 2 on h never sent to rank 1, and is at", found.text)


def test_wait_is_followed_from_a_collective_through_transfers():
    stages = pipeline()
    stages[0].call("all_reduce", "scheduled")
    stages[1].batch("<-1", state="scheduled", group="1")
    stages[2].batch("<-1", state="scheduled")
    assert finding(stages).rank == 3


def test_stage_that_is_late_for_a_collective_is_named_after_batches():
    stages = pipeline()
    for stage in stages:
        stage.batch(f"->{(stage.rank + 1) % 4}")
    for stage in stages[:3]:
        stage.call("all_reduce", "scheduled")
    found = finding(stages)
    assert found.rank == 3 and "never entered all_reduce #4" in found.text


def test_stages_that_wait_for_each_other_blame_nobody():
    stages = pipeline()
    for stage in stages:
        stage.batch(f"<-{(stage.rank + 1) % 4}", state="scheduled")
    found = finding(stages)
    assert found.rank is None and "wait for each other" in found.text


def test_two_backends_of_a_group_are_counted_apart():
    ranks = [Rank(rank) for rank in range(4)]
    for rank in ranks:
        for _ in range(5):
            rank.call("all_reduce")
        rank.call("gather", backend="gloo")
    for rank in ranks[1:]:
        rank.call("scatter", "scheduled", backend="gloo")
    found = finding(ranks)
    assert found.rank == 0 and "never entered scatter #2" in found.text


@pytest.mark.parametrize(("others", "culprit"), [("started", 1), ("scheduled", None)])
def test_gpu_that_never_starts_a_call_is_named_if_timing_shows_it(others, culprit):
    ranks = pipeline()
    for rank in ranks:
        rank.call("all_reduce", "scheduled" if rank.rank == 1 else others)
    found = finding(ranks)
    assert found.rank == culprit and ("GPU never started it" in found.text) == bool(culprit)


@pytest.mark.parametrize(
    ("enqueued", "started", "completed", "is_waiting"),
    [
        (6, 900, 6, False),  # after a collective, whose count is far below that of the transfers
        (901, 900, 6, False),  # the GPU computes, and has not reached the next transfer
        (901, 901, 6, True),
        (7, 900, 6, True),
        (901, -1, 900, True),  # with no timing
    ],
)
def test_busy_pipeline_does_not_look_idle(enqueued, started, completed, is_waiting):
    def status(*numbers):
        names = (f"last_{stage}_collective" for stage in ("enqueued", "started", "completed"))
        return [{"0": dict(zip(names, map(str, numbers), strict=True))}]

    counters = Counters()
    counters.read(status(6, min(started, 900), 6))
    assert counters.read(status(enqueued, started, completed))[1] == is_waiting
