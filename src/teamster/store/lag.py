"""Waiting for a shared file system, which may show one machine's writes to another only after a while."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from teamster.model.errors import ConfigError
from teamster.model.units import parse_time

LAG_VARIABLE = "TEAMSTER_FILE_LAG"
_USUAL_LAG = "60s"  # how long NFS caches a directory, unless it is mounted otherwise
_ON_ONE_MACHINE = "1s"


def longest_lag(one_machine: bool = False) -> float:
    try:
        return float(parse_time(os.environ.get(LAG_VARIABLE) or (_ON_ONE_MACHINE if one_machine else _USUAL_LAG)))
    except ConfigError as error:
        raise ConfigError(f"{LAG_VARIABLE}: {error}") from None


def lag_left(written: float, lag: float) -> float:
    """How much longer something written at that time might take to show."""
    return max(0.0, min(lag, written + lag - time.time()))


def refresh(path: str) -> None:
    """Have the file system's client drop what it remembers of a path, and of the folders that lead to it."""
    with suppress(OSError):
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    while path != (path := os.path.dirname(path)):
        with suppress(OSError):
            os.listdir(path)
            return


def wait_for(is_visible: Callable[[], bool], path: str, timeout: float) -> bool:
    """Try until `is_visible()`, for a bounded time, and never give up on a single miss."""
    if is_visible():
        return True
    deadline = time.monotonic() + timeout
    pause = 0.01
    while True:
        refresh(path)
        if is_visible():
            return True
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(2 * pause, 1.0)
