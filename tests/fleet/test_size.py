"""The fleet's work grows with its jobs, and no faster."""

import sys
import time
from pathlib import Path

import teamster
from teamster import Pool
from teamster.backends.base import JobStatus
from teamster.fleet.jobs import Job
from teamster.fleet.planner import plan
from teamster.model.shape import Shape

from support.large_fleet import with_large_fleet
from support.simulation import simulate


def steps_in_the_life_of(jobs, array_size, monkeypatch):
    """Lines of Teamster's code that run, and comparisons of jobs, as these are submitted, start and vanish."""
    steps, source = 0, str(Path(teamster.__file__).parent)

    def count(frame, event, argument):
        nonlocal steps
        steps += 1
        return count if frame.f_code.co_filename.startswith(source) else None

    async def story(world):
        state, now, before = world.fleet.state, time.monotonic(), sys.gettrace()
        sys.settrace(count)
        try:
            for number in range(jobs // array_size):
                submission = state.open(Shape("p", job_name=str(number)), array_size, now)
                state.accepted(submission, [job.token for job in submission.jobs], now)
            state.set_targets({submission.shape: 2 * array_size for submission in state.submissions.values()}, (), now)
            running = [JobStatus(token, "running") for token in state.jobs]
            ended = [JobStatus(token, "ended") for token in reversed(state.jobs)][: jobs // 2]
            for listing in (running, ended, [], []):
                state.observe(listing, now)
                plan(state, now + 99)
                world.fleet._publish()
        finally:
            sys.settrace(before)
        assert not state.jobs and not state.submissions

    monkeypatch.setattr(Job, "__eq__", lambda one, other: one is other)
    simulate(story, {"p": Pool()})
    return steps


def test_nothing_is_quadratic_in_jobs_or_in_submissions(monkeypatch):
    for small, large in (((200, 200), (800, 800)), ((200, 1), (800, 1))):
        assert steps_in_the_life_of(*large, monkeypatch) < 4.2 * steps_in_the_life_of(*small, monkeypatch)


def test_thousands_of_jobs_cost_one_status_call_a_poll_and_one_submission_an_array():
    async def story(world):
        before = len(world.site.calls["poll"])
        await world.fleet.poll()
        assert len(world.site.calls["poll"]) == before + 1 <= world.now

    world = with_large_fleet(3000, story)
    assert world.site.arrays == [100] * 30
    assert len(world.site.calls["cancel"]) <= 3 and world.is_empty
