"""The job's events, as the coordinator makes them."""

from nodelaunch.control.jobrecord import JobRecord
from nodelaunch.control.news import Work
from nodelaunch.control.phases import Summary


def test_first_step_after_a_restart_is_recorded_at_once():
    record = JobRecord(None, 0, Summary(attempt=1))
    record.note_progress(0)
    for now, step in enumerate([None, 7, 8], start=1):
        record.note_work(Work("step", first_step=step and 7, step=step), now)
        record.note_progress(now)
    assert [(event.time, event.work.step) for event in record.outbox] == [(0, None), (2, 7)]
