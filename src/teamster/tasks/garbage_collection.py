"""With many calls outstanding, Python's garbage collector would take half of the driver's time, and find nothing."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

RELAXED_THRESHOLD = 50_000

_holders: set[object] = set()
_usual = gc.get_threshold()
_lock = threading.RLock()


def relax(holder: object) -> None:
    """Collect less often, until every holder has called `restore`."""
    global _usual
    with _lock:
        if not _holders:
            _usual = gc.get_threshold()
            gc.set_threshold(_usual[0] and max(_usual[0], RELAXED_THRESHOLD), *_usual[1:])
        _holders.add(holder)


def restore(holder: object) -> None:
    with _lock:
        if holder in _holders:
            _holders.remove(holder)
            if not _holders:
                gc.set_threshold(*_usual)


@contextmanager
def relaxed() -> Iterator[None]:
    relax(holder := object())
    try:
        yield
    finally:
        restore(holder)
