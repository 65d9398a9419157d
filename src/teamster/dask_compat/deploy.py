"""What `teamster.jobqueue` shares with Dask's own clusters. Dask is imported on use, after the check."""

import inspect
from collections.abc import Mapping
from typing import Any


def usual_processes(cores: int) -> int:
    """Into how many workers Dask splits so many cores."""
    from distributed.deploy.utils import nprocesses_nthreads

    return int(nprocesses_nthreads(cores)[0])


def as_logs(texts: Mapping[str, str]) -> Any:
    """In the form that a notebook shows."""
    from distributed.utils import Log, Logs

    return Logs({name: Log(text) for name, text in texts.items()})


def is_read_by_a_client() -> bool:
    """Whether the property that calls this is being read by Dask's `Client`."""
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "distributed.client"
