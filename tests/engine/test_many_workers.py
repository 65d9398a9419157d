"""What the coming and going of one worker costs for the others."""

import asyncio
from contextlib import asynccontextmanager

from distributed import Client, Worker, versions

from teamster.dask_compat import submitters
from teamster.dask_compat.many_workers import ManyWorkersScheduler
from teamster.fleet.waiting import until

from support import PATIENCE

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@asynccontextmanager
async def _scheduler():
    scheduler = await ManyWorkersScheduler(**LOCAL)
    try:
        yield scheduler
    finally:
        await scheduler.close_after_jobs()


async def _departures_heard():
    heard = asyncio.Queue()
    async with (
        _scheduler() as scheduler,
        Worker(scheduler.address, name="stays", **LOCAL) as stays,
        Worker(scheduler.address, name="empty", **LOCAL) as empty,
        Worker(scheduler.address, name="holder", **LOCAL) as holder,
        Worker(scheduler.address, name="lost", **LOCAL) as lost,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        names = {each.address: each.name for each in (empty, holder, lost)}
        stays.stream_handlers["remove-worker"] = lambda worker, stimulus_id: heard.put_nowait(names[worker])
        value = await client.scatter(1, workers=[holder.address])
        for address, name in names.items():
            await scheduler.remove_worker(address, stimulus_id="test", expected=name != "lost")
        del value
        async with asyncio.timeout(PATIENCE):
            return [await heard.get(), await heard.get()]


def test_workers_hear_only_of_a_departure_that_may_leave_them_waiting():
    assert asyncio.run(_departures_heard()) == ["holder", "lost"]


def test_a_finished_batch_is_not_kept_to_run_again_when_its_worker_leaves(monkeypatch):
    async def tasks_left():
        async with _scheduler() as scheduler, Worker(scheduler.address, **LOCAL) as worker:
            submitter = await submitters.open_submitter(scheduler)
            submitter.submit("batch", worker.address, len, b"")
            assert await until(lambda: scheduler.tasks["batch"].state == "memory", PATIENCE)
            submitter.release("batch")
            await scheduler.remove_worker(worker.address, stimulus_id="test")
            return list(scheduler.tasks)

    monkeypatch.setattr(submitters, "RELEASE_DELAY", 10 * PATIENCE)
    assert asyncio.run(tasks_left()) == []


def test_a_mismatch_of_versions_is_still_told_among_many_that_match():
    async def compare():
        ManyWorkersScheduler(**LOCAL)
        usual, odd = ({"packages": {"dask": version}} for version in ("1", "2"))
        workers = {str(number): odd if number == 70 else usual for number in range(100)}
        return versions.error_message(usual, workers, usual), versions.error_message(usual, {"0": usual}, usual)

    mixed, alike = asyncio.run(compare())
    assert "'2'" in mixed["warning"] and not alike["warning"]
