"""Writing and reading a journal: one JSON object a line, appended by the driver alone."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Union

import msgspec

from teamster.journal.events import Event

Listener = Callable[[Event], None]

_ENCODER = msgspec.json.Encoder()
_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Union[tuple(Event.__subclasses__())])  # noqa: UP007


class Journal:
    """Any thread may write. Listeners get each event in order, in the writer's thread, and must be quick."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.listeners: list[Listener] = []
        self._file = path.open("ab", buffering=0)
        self._lock = threading.RLock()

    def write(self, event: Event) -> None:
        self.write_all([event])

    def write_all(self, events: Sequence[Event]) -> None:
        with self._lock:
            # A full disk, a closed journal or unprintable text loses these lines, but must not end the run.
            with suppress(OSError, ValueError):
                self._file.write(_ENCODER.encode_lines(events))
            for event in events:
                for listener in tuple(self.listeners):
                    listener(event)

    def end_torn_line(self) -> None:
        """A driver that was killed may have left half a line, which would swallow the next one."""
        with self._lock, suppress(OSError), self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                self._file.write(b"\n")

    def close(self) -> None:
        with self._lock:
            self._file.close()


class JournalReader:
    """Follows a journal that may still be growing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def new_events(self) -> Iterator[Event]:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                try:
                    event = _DECODER.decode(line)
                except msgspec.DecodeError:  # torn, or from a later version
                    continue
                yield event
