import asyncio
import sys

import pytest

from teamster import NoPoolFits, Pool
from teamster.backends.local import Local
from teamster.backends.slurm import Slurm
from teamster.fleet.fleets import Fleets
from teamster.fleet.providers import providers_of
from teamster.fleet.waiting import until
from teamster.journal.folder import RunFolder
from teamster.model.fields import Gpus
from teamster.model.resources import DRIVER_POOL, Resources
from teamster.model.site import Site

from support.virtual_time import run_in_virtual_time

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def fleets_of(backend, pools, directory, max_jobs=None):
    sites = {each: each.backend.describe() if each.is_driver_machine else Site() for each in providers_of(backend)}
    return Fleets(sites, pools, max_jobs, directory, RunFolder.create(directory), None, lambda jobs: None)


def test_a_batch_system_serves_the_declared_pools_and_this_machine_the_drivers(tmp_path):
    fleets = fleets_of(Slurm({}), {"a": Pool(max_jobs=3), "b": Pool(max_jobs=9)}, tmp_path, max_jobs=10)
    assert [fleets.of(pool).backend.name for pool in ("a", "b", DRIVER_POOL)] == ["slurm", "slurm", "local"]
    assert [fleet.provider.scales for fleet in fleets] == [True, False]
    assert (fleets.max_jobs("a"), fleets.max_jobs("b"), fleets.max_jobs()) == (3, 9, 10)
    assert fleets_of(Slurm({}), {"a": Pool(), "b": Pool()}, tmp_path).max_jobs() == sys.maxsize


@pytest.mark.parametrize("task", [Resources(cores=10**6), Resources(gpus=Gpus(1))])
def test_a_task_too_large_for_the_drivers_pool_is_not_told_of_an_allocation(tmp_path, task):
    with pytest.raises(NoPoolFits, match=r"this machine has .* Ask for less, or use another pool"):
        fleets_of(Slurm({}), {"a": Pool()}, tmp_path).driver_router.route(task)


def test_one_job_on_this_machine_stands_for_every_pool(tmp_path):
    fleets = fleets_of(Local({}), {"a": Pool(max_jobs=3)}, tmp_path)
    assert list(fleets) == [fleets.of("a")] == [fleets.of(DRIVER_POOL)]
    assert (list(fleets.pools), fleets.max_jobs()) == (["local"], 1)


def test_waiting_ends_with_the_condition_or_the_timeout():
    async def wait():
        done = asyncio.create_task(asyncio.sleep(5))
        return await until(done.done, timeout=3), await until(done.done, timeout=3)

    assert run_in_virtual_time(wait()) == (False, True)
