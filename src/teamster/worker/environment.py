"""The variables that a supervisor sets for plain Dask tasks, kept apart from the job's own, which slots inherit.

This module is imported before all others, so it uses only the standard library.
"""

import json
import os
import sys
from collections.abc import Mapping
from typing import NoReturn

HASH_SEED = "6640"
"""The seed of Dask's nanny. Workers must agree on `hash`, or a shuffle splits equal keys."""
TRIM_VARIABLE, TRIM_THRESHOLD = "MALLOC_TRIM_THRESHOLD_", "65536"
_REPLACED = "TEAMSTER_JOB_REPLACED"
"""Holds this process's id, and the job's values of the variables that it has changed. It outlives `restart`."""


def restart_with_dask_defaults() -> None:
    """Python and malloc read these two only when a process starts. Restarting now spares importing Dask twice."""
    if _replaced() is None:
        change({"PYTHONHASHSEED": HASH_SEED, TRIM_VARIABLE: os.environ.get(TRIM_VARIABLE, TRIM_THRESHOLD)})
        restart()


def restart() -> NoReturn:
    """Run the same command again, under the same process id."""
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def change(values: Mapping[str, str | None]) -> None:
    """Set variables for this process alone. None removes one."""
    replaced = {name: os.environ.get(name) for name in values} | (_replaced() or {})
    os.environ[_REPLACED] = json.dumps([os.getpid(), replaced])
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def changed_names() -> list[str]:
    return list(_replaced() or {})


def of_job() -> dict[str, str]:
    """The environment without what `change` did to it."""
    values = {**os.environ, **(_replaced() or {}), _REPLACED: None}
    return {name: value for name, value in values.items() if value is not None}


def _replaced() -> dict[str, str | None] | None:
    process, replaced = json.loads(os.environ.get(_REPLACED, "[0, {}]"))
    return dict(replaced) if process == os.getpid() else None
