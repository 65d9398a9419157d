"""The right to write a store's index, without file locks.

Each contender makes an empty file whose name says who it is, and then looks for others. Two who see each other both
step back. No name is used twice, so removing a dead holder's file can never remove a live one's.
"""

import os
import random
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from xxhash import xxh32_hexdigest

from teamster.journal.lease import Holder, time_left
from teamster.model.units import format_time
from teamster.store.layout import Layout, names_in
from teamster.store.records import StoreError

HEARTBEAT_SECONDS = 10.0
_TRIES = 4


class StoreLease:
    """Owns this process's lease file, and a thread that touches it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._store = xxh32_hexdigest(os.fsencode(layout.path.resolve()))
        """A hash of the store's path, since copying a project copies its lease."""
        self._file = layout.path
        self._released = threading.Event()

    def __enter__(self) -> Self:
        for _ in range(_TRIES):
            pid, birth, place = Holder.this_process()
            name = f"lease.{os.urandom(4).hex()}.{pid}.{birth}.{self._store}.{quote(place, '+')}"
            self._file = self._layout.path / name
            with self._layout.writing():
                self._file.touch(exist_ok=False)
                refusal = self._look_for_others()
                if refusal is None:
                    threading.Thread(target=self._beat, name="teamster-lease", daemon=True).start()
                    return self
                self._file.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0.01, 0.15))
        raise StoreError(refusal)

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):
            self._file.unlink()

    def check(self) -> None:
        if not self._file.exists():
            raise StoreError(
                f"this run no longer holds the store in {self._layout.path}: the store was deleted, or another run "
                "took it over while this one was suspended. Run again"
            )

    def _look_for_others(self) -> str | None:
        for name in names_in(self._layout.path):
            if name.startswith("lease.") and name != self._file.name:
                file = self._layout.path / name
                with suppress(FileNotFoundError, ValueError):
                    if refusal := self._refusal(file):
                        return refusal
                    file.unlink()
        return None

    def _refusal(self, file: Path) -> str | None:
        holder, store = _parse_name(file.name)
        if holder.is_here and store != self._store:
            return None
        message = (
            f"another run holds the store in {self._layout.path}: pid {holder.pid} on host {holder.host}. "
            "Wait for it to end, or stop it"
        )
        left = time_left(file, holder)
        if left is None:
            return message
        return f"{message}. If it is dead, its lease runs out in {format_time(left)}" if left else None

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file)


def _parse_name(name: str) -> tuple[Holder, str]:
    """The holder, and the hash of the store's path. Raises `ValueError` for any other file's name."""
    _, _, pid, birth, store, place = name.split(".", 5)
    return Holder(int(pid), int(birth), unquote(place)), store


def revoke_leases(layout: Layout, holders: Collection[Holder]) -> None:
    """End the leases of processes that are known to be gone, without waiting for them to run out."""
    for name in names_in(layout.path):
        with suppress(FileNotFoundError, ValueError):
            if name.startswith("lease.") and _parse_name(name)[0] in holders:
                (layout.path / name).unlink()
