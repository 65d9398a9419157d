"""Who owns a run's jobs. A run that may have jobs has one `lease.*` file, and it changes hands by rename."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from teamster.journal.folder import RunFolder
from teamster.journal.processes import birth_of, still_runs
from teamster.model.shape import Shape
from teamster.protocol import run_files

FREE = "lease.free"
SILENCE = 8 * run_files.HEARTBEAT
"""A holder on another machine counts as dead once it has not touched its lease for so long."""


class SubmissionRecord(msgspec.Struct):
    """Written before a submission is made, so that a later command can find its jobs whatever happens."""

    tag: str
    backend: str
    shape: Shape
    count: int
    recipe: str
    """A digest of all else that decides what the jobs are. Only a driver with the same one may adopt them."""
    ids: list[str] = []


def record_file(folder: RunFolder, tag: str) -> Path:
    return folder.jobs / f"{tag}.record.json"


def submissions_of(folder: RunFolder) -> list[SubmissionRecord]:
    records = (run_files.load(path, SubmissionRecord) for path in sorted(folder.jobs.glob("*.record.json")))
    return [record for record in records if record]


class Lease:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._path = folder.path / f"lease.{os.getpid()}.{birth_of(os.getpid()) or 0}.{os.uname().nodename}"

    def take_new(self) -> None:
        self._path.touch()

    def take_over(self, held: Path) -> bool:
        """Of several drivers that try at once, one succeeds."""
        try:
            os.utime(held)  # a rename keeps the old time, which would let a third driver take it again
            held.rename(self._path)
        except OSError:
            return False
        return True

    def renew(self) -> None:
        for path in (self._path, self.folder.contact):
            with suppress(OSError):
                os.utime(path)

    def hand_on(self) -> None:
        with suppress(OSError):
            self._path.rename(self.folder.path / FREE)

    def end(self) -> None:
        self._path.unlink(missing_ok=True)


def leases_in(directory: Path) -> Iterator[tuple[RunFolder, Path]]:
    for path in sorted(directory.glob("runs/*/lease.*")):
        yield RunFolder(path.parent), path


def is_live(lease: Path) -> bool:
    """Whether a driver that is still running holds it."""
    if lease.name == FREE:
        return False
    _, pid, birth, host = lease.name.split(".", 3)
    if host == os.uname().nodename:
        return still_runs(int(pid), int(birth))
    try:
        return time.time() - lease.stat().st_mtime < SILENCE
    except OSError:  # it has just changed hands
        return True


def driver_of(folder: RunFolder) -> RunFolder:
    """The run whose driver has this one's jobs now: itself, or one that adopted them."""
    contact = run_files.load(folder.contact, run_files.Contact)
    return RunFolder(folder.path.with_name(Path(contact.driver).name)) if contact else folder
