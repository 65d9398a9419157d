"""What the model of the site adds to the reason why jobs are pending."""

import pytest

import teamster as tm
from teamster.model.site import Queue, Site

from support.fake_site import Habits
from support.simulation import simulate

pytestmark = pytest.mark.quick


def reason_for(queue, **pool):
    reasons = []

    async def story(world):
        world.state.site = Site({"q": queue})
        world.submit(1, 1)
        await world.until(lambda: any(job.state == "pending" for job in world.fleet.jobs.values()))
        reasons.extend(wait.pools["p"] for wait in world.scheduler._explainer.waits())

    simulate(story, {"p": tm.Pool(queue="q", **pool)}, Habits(queue_delay=(1000, 1000)))
    (reason,) = reasons
    return reason


@pytest.mark.parametrize(
    ("queue", "remark"),
    [
        (Queue(open=False), "queue 'q' was starting no jobs"),
        (Queue(access="restricted"), "queue 'q' is kept for some users"),
        (Queue(access="denied"), "access list of queue 'q' leaves you out"),
        (Queue(whole_nodes=True), "needs a whole node"),
    ],
)
def test_a_queue_that_keeps_jobs_waiting_is_named(queue, remark):
    assert remark in reason_for(queue)


def test_nothing_is_said_of_an_ordinary_queue_or_of_one_that_options_replace():
    assert ";" not in reason_for(Queue())
    assert ";" not in reason_for(Queue(open=False), options="--partition=other")
