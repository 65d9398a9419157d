"""When the driver takes a worker for lost, in virtual time."""

import asyncio
import itertools

import pytest

from teamster.engine.links import WorkerLinks
from teamster.protocol.link import UNNUMBERED, FrameToDriver, Goodbye, Introduction, Ping
from teamster.protocol.messages import encode
from teamster.protocol.worker_lease import LeaseTimes, revocation_file

from support.virtual_time import run_in_virtual_time

pytestmark = pytest.mark.quick
ADDRESS = "tls://node:1"
TIMES = LeaseTimes()


class Story:
    """One worker with an open batch. It stands in for both Dask and the scheduler."""

    def __init__(self, record_file):
        self.record_file, self.lost_at, self.errors = record_file, None, []
        self.links = WorkerLinks(self, self, self.errors.append)
        self._numbers = itertools.count(1)
        self._began = asyncio.get_running_loop().time()
        self.say(Introduction(str(record_file), TIMES.reconnect_timeout, "tls://driver:1", False))
        self.links.batch_opened(ADDRESS, 0)

    def say(self, message):
        number = UNNUMBERED if isinstance(message, Ping) else next(self._numbers)
        self.links.receive(ADDRESS, encode(FrameToDriver(1, number, message)), None)

    async def answer_for(self, seconds):
        for _ in range(int(seconds / TIMES.ping)):
            self.say(Ping(0.0, 0))
            await asyncio.sleep(TIMES.ping)

    def is_connected(self, address):
        return True

    def worker_lost(self, address):
        self.lost_at = asyncio.get_running_loop().time() - self._began

    def _ignore(self, *arguments):
        pass

    send = resend_batches = disconnect = worker_said = worker_reachability = _ignore


async def cut_for_five_minutes(story):
    await asyncio.sleep(30)
    story.links.disconnected(ADDRESS, on_purpose=False)
    await asyncio.sleep(280)
    await story.answer_for(1000)


async def suspended_for_hours(story):
    story.links.set_suspended(ADDRESS, True)
    await asyncio.sleep(300)
    story.links.disconnected(ADDRESS, on_purpose=False)
    await asyncio.sleep(7000)
    story.links.set_suspended(ADDRESS, False)
    await asyncio.sleep(100)
    await story.answer_for(400)


async def killed_with_its_job(story):
    story.links.disconnected(ADDRESS, on_purpose=False)
    story.links.job_ended(ADDRESS, node_has_failed=False)
    await asyncio.sleep(1)


async def says_goodbye(story):
    story.say(Goodbye())


async def cancelled_while_cut_off(story):
    await asyncio.sleep(30)
    story.links.disconnected(ADDRESS, on_purpose=False)
    story.links.job_ended(ADDRESS, node_has_failed=False)
    await asyncio.sleep(400)


async def reset_and_then_given_up_with_its_node(story):
    story.links.disconnected(ADDRESS, on_purpose=False)
    story.links.job_ended(ADDRESS, node_has_failed=True)
    await asyncio.sleep(400)


async def frozen(story):
    await asyncio.sleep(400)


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        (cut_for_five_minutes, "kept"),
        (suspended_for_hours, "kept"),
        (killed_with_its_job, "lost at once"),
        (says_goodbye, "lost at once"),
        (cancelled_while_cut_off, "waited out"),
        (reset_and_then_given_up_with_its_node, "waited out"),
        (frozen, "waited out"),
    ],
)
def test_a_worker_is_lost_only_when_its_tasks_must_have_ended(events, outcome, tmp_path, monkeypatch):
    async def call_here(function, *arguments):
        return function(*arguments)

    async def tell():
        story = Story(tmp_path / "w.worker.json")
        await events(story)
        story.links.close()
        return story

    monkeypatch.setattr("teamster.fleet.lease_watch.in_thread", call_here)
    story = run_in_virtual_time(tell())
    assert not story.errors
    assert revocation_file(story.record_file).exists() == (outcome == "waited out")
    if outcome == "kept":
        assert story.lost_at is None
    elif outcome == "lost at once":
        assert story.lost_at < 1
    else:
        assert TIMES.term < story.lost_at < 380
