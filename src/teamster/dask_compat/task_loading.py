"""How a worker unpickles a plain Dask task."""

import pickle
import socket
import sys
import threading
from typing import Any

from teamster.model.errors import TeamsterError

has_loaded_a_task = threading.Event()


def load_task(key: Any, pickled: bytes, *buffers: Any) -> Any:
    """A plain task that cannot be unpickled here fails. Left to Dask, it would end the worker, and then the next."""
    has_loaded_a_task.set()
    try:
        return pickle.loads(pickled, buffers=buffers)
    except Exception as error:
        from dask.task_spec import Task

        text = (
            f"the Dask task {key!r} cannot be loaded on {socket.gethostname()}: {error!r}. The worker runs "
            f"{sys.executable} with the path {sys.path}; install the module there, or put it beside your script"
        )
        return Task(key, _raise, text)


def _raise(text: str) -> None:
    raise TeamsterError(text)
