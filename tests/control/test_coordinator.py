"""Single decisions, on a fake clock."""

import itertools

import pytest

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.causes import Cause
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.evidence import Symptom
from nodelaunch.control.restarts import NO_REQUEUES, Requeues
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import under_driver

CRASH = Cause("rank", 3, "crashed", 0)


class Job:
    def __init__(self, hosts, is_open=False, requeues=NO_REQUEUES, **flags):
        spec = Spec().replace(**flags)
        terms = under_driver(spec, len(hosts), 120)
        terms = terms._replace(agents=None, required_node_timeout=10) if is_open else terms
        self.coordinator = Coordinator(spec, terms, 0, 0, requeues=requeues)
        self.now, self.serials, self.orders = 0, itertools.count(1), []
        for host in hosts:
            self.report(host, on.Joined(host, hosts.index(host), 1, terms.limits(spec)))
        self.report(hosts, on.Ready(0))

    def handle(self, event):
        self.orders += [d for d in self.coordinator.handle(event, self.now) if type(d) is do.Order]

    def report(self, hosts, event):
        for host in hosts:
            self.handle(on.Report(host, next(self.serials), event))

    def wait(self, seconds, alive):
        for _ in range(seconds):
            self.now += 1
            self.report(alive, on.Beat())
            self.handle(on.Tick())

    def members(self, attempt):
        starts = (
            o for o in self.orders if isinstance(o.command, do.Start) and o.attempt == attempt
        )
        return "".join(dict.fromkeys(order.agent for order in starts))

    def last(self, kind):
        return next((o.command for o in reversed(self.orders) if isinstance(o.command, kind)), None)


def test_silence_is_a_loss_after_5_s_only_where_the_job_can_go_on():
    with_spare, without = Job("abc", nnodes=2, max_restarts=1), Job("ab", max_restarts=1)
    for job in (with_spare, without):
        job.wait(5, alive="ac")
        assert not job.last(do.Stop)
        job.wait(1, alive="ac")
    assert with_spare.last(do.Stop).cause.summary == "b is lost: silent for 5 s"
    without.wait(114, alive="a")
    assert not without.last(do.Stop)


def test_frozen_agent_holds_up_a_failed_job_for_seconds():
    job = Job("ab")
    job.report("a", on.Stopped(0, cause=CRASH))
    job.wait(6, alive="a")
    assert job.last(do.Finish).cause == CRASH


def test_sick_node_delays_no_restart():
    job = Job("abc", nnodes="2:3", max_restarts=5)
    job.report("abc", on.Stopped(0, cause=CRASH))
    job.report("c", on.Unfit(1, "ECC errors"))
    job.report("ab", on.Ready(1))
    job.report("ab", on.Stopped(1, cause=CRASH))
    job.report("ab", on.Ready(2))  # while the check on c takes its time again
    assert (job.members(1), job.members(2), job.now) == ("ab", "ab", 0)


def test_outages_of_the_store_ban_nobody_and_use_no_restart():
    job = Job("abc", is_open=True, nnodes="2:3", max_restarts=1, max_node_drops=1)
    for attempt in range(4):
        job.wait(12, alive="a")
        job.report("abc", on.Stopped(attempt, cause=CRASH._replace(secondhand=True)))
        job.report("abc", on.Ready(attempt + 1))
        assert job.members(attempt + 1) == "abc" and job.last(do.Start).restarts == 0


def test_replacement_waits_until_the_lost_nodes_lease_has_surely_ended():
    job = Job("abc", nnodes=2, max_restarts=1)
    assert job.last(do.Start).heartbeat[1:] == (5, "", (), True, False)
    job.wait(1, alive="abc"), job.wait(5, alive="ac")
    job.report("a", on.Stopped(0)), job.report("ac", on.Ready(1))
    assert job.last(do.Prepare) and not job.members(1)
    job.wait(2, alive="ac")
    assert job.members(1) == "ac"


def test_node_that_keeps_dropping_out_is_kept_out():
    job = Job("abc", is_open=True, nnodes="2:3", max_node_drops=1)
    job.wait(6, alive="ab")
    job.report("ab", on.Stopped(0))
    job.report("c", on.Beat())
    assert "c is kept out" in job.last(do.Refuse).cause.summary


def test_outage_does_not_run_a_job_without_restarts_twice():
    job = Job("ab", is_open=True, rdzv_backend="c10d")
    job.report("ab", on.Stopped(0, cause=Cause("membership", 125, "cut off", 0, secondhand=True)))
    assert job.last(do.Finish).cause.status == 125


def test_node_unit_keeps_the_count_a_multiple():
    job = Job("abcde", nnodes="2:6", node_unit=2)
    assert job.members(0) == "abcd"
    job.handle(on.LinkLost("b", "b", "gone"))
    job.handle(on.LinkLost("c", "c", "gone"))
    job.report("ad", on.Stopped(0))
    job.report("ade", on.Ready(1))
    assert job.members(1) == "ad"


def test_node_with_other_limits_is_refused():
    job = Job("ab", is_open=True, nnodes="2:3")
    job.report("c", on.Joined("c", None, 1, (2, 4, 1, 0)))
    assert "give every node the same flags" in job.last(do.Refuse).cause.summary


def test_ranks_that_carry_on_after_a_warning_are_stopped_in_time_for_a_requeue():
    job = Job("ab", requeues=Requeues(1, 1, stop_after=20), max_restarts=5)
    job.report("b", on.Warned())
    job.wait(19, alive="ab")
    assert not job.last(do.Stop)
    job.wait(1, alive="ab")
    assert job.last(do.Stop).has_full_grace
    job.report("ab", on.Stopped(0))
    finish = job.last(do.Finish)
    assert (finish.requeue, finish.cause.status) == ("time limit", 143) and not job.members(1)


@pytest.mark.parametrize(
    ("used", "is_warned", "is_sick", "reason"),
    [
        ((0, 0), False, False, ""),
        ((0, 1), True, False, "time limit"),
        ((1, 0), True, False, ""),
        ((1, 0), False, True, "sick node"),
        ((0, 1), False, True, ""),
    ],
)
def test_each_reason_for_a_requeue_has_its_own_budget(used, is_warned, is_sick, reason):
    job = Job("a", requeues=Requeues(1, 1, 20, *used))
    job.report("a" if is_warned else "", on.Warned())
    symptoms = (Symptom("fatal", "Xid 79"),) if is_sick else ()
    job.report("a", on.Stopped(0, cause=CRASH, symptoms=symptoms))
    assert job.last(do.Finish).requeue == reason


def test_job_that_slurm_has_requeued_too_often_starts_no_rank():
    job = Job("ab", requeues=Requeues(1, 1, 20, used_for_failures=2))
    assert "more than 1 times" in job.last(do.Finish).cause.summary and not job.members(0)
