"""What happened in a slot outside its targets, as far as a target's result may depend on it."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from teamster.values import opens
from teamster.values.opens import Version

_MAX_PATHS = 10_000


class SlotHistory:
    """Owns the files that an initializer, or a call that is no target, has read. Any thread may add to them.

    In a process that is not a slot it stays empty.
    """

    def __init__(self) -> None:
        self.can_be_replaced: Callable[[], bool] = lambda: False
        """Whether the current call would move to a new slot if it raised `NeedsNewSlot`."""
        self.has_initializer = False
        self.initializer_events: list[tuple[str, tuple[Any, ...]]] = []
        """The audit events of the initializers, in their order."""
        self.initializer_began_ns = 0
        self._is_initializing = False
        self.overflowed = False
        self._read: dict[str, Version | None] = {}
        self._written: set[str] = set()

    @contextmanager
    def initializing(self) -> Iterator[None]:
        self.initializer_began_ns = self.initializer_began_ns or time.time_ns()
        self._is_initializing = True
        try:
            yield
        finally:
            self._is_initializing = False

    def listen(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_initializing and event not in opens.NEW_PROCESSES:
            self.initializer_events.append((event, arguments))
        if event != opens.OPEN or (path := arguments[0]) in self._written:
            return
        if len(self._read) + len(self._written) > _MAX_PATHS:
            self.overflowed = True
        elif opens.is_for_writing(arguments[2]):
            self._written.add(path)
            self._read.pop(path, None)
        elif path not in self._read:
            self._read[path] = None
            if not self.can_be_replaced() and os.path.isfile(path):
                self._read[path] = Version.of(os.stat(path))

    @property
    def has_reads(self) -> bool:
        return bool(self._read or self._written) or self.overflowed

    def take_reads(self) -> dict[str, Version | None]:
        """Those since the last time. Only the files that a new slot found have a version."""
        read, self._read = self._read, {}
        self._written.clear()
        return read


history = SlotHistory()
