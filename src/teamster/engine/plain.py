"""Chooses how the user's own Dask tasks are served, by what the installed Dask allows."""

from teamster.dask_compat import check
from teamster.engine.engine import Engine
from teamster.engine.plain_base import PlainDask


def open_plain_dask(engine: Engine) -> PlainDask:
    if check.plain_dask_refusal():
        return PlainDask(engine)
    from teamster.engine.plain_jobs import PooledPlainDask

    return PooledPlainDask(engine)
