"""Finds the large arrays in calls, so that each is pickled and sent once however many calls have it."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from teamster.scheduler.blobs import LARGEST_INLINE


class LargeArrays:
    """Owns a stand-in for each large NumPy array that it has seen, for as long as the array lives.

    The arrays must not change while it is in use. One thread may use it at a time.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def stand_in(self, value: Any, share: Callable[[Any], Any]) -> Any:
        """What `share` has made of a large array, now or earlier. None for any other value."""
        numpy = sys.modules.get("numpy")
        if numpy is None or not isinstance(value, numpy.ndarray) or value.nbytes <= LARGEST_INLINE:
            return None
        key = id(value)
        if key not in self._stand_ins:
            owner = weakref.ref(self)  # a cycle would keep the pickles until the next garbage collection

            def forget(_: object) -> None:
                if arrays := owner():
                    arrays.forget(key)

            self._stand_ins[key] = weakref.ref(value, forget), share(value)
        return self._stand_ins[key][1]

    def forget(self, key: int) -> None:
        self._stand_ins.pop(key, None)
