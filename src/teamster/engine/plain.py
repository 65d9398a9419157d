"""Chooses how the user's own Dask tasks are served, by what the installed Dask allows."""

from teamster.dask_compat import check
from teamster.engine.engine import DaskEngine
from teamster.engine.plain_base import PlainDask
from teamster.engine.plain_room import PlainRoom
from teamster.scheduler.scheduler import Scheduler


def open_plain_dask(engine: DaskEngine, scheduler: Scheduler) -> PlainDask:
    if check.plain_dask_refusal():
        return PlainDask(engine)
    from teamster.engine.plain_jobs import PooledPlainDask

    return PooledPlainDask(engine, PlainRoom(scheduler, engine.tell))
