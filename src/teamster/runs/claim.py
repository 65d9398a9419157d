"""The files by which the successive drivers of a detached run know whose turn it is.

Until it ends, such a run has one `driver.*` file. It is named after its holder, who touches it, and it changes hands by
rename. STORED SPELLINGS: the names of these files.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from teamster.fleet.leases import holder_of
from teamster.journal.folder import RunFolder
from teamster.journal.lease import Holder, clock_of, time_left
from teamster.protocol import run_files

HEARTBEAT = 2.0
SILENCE = 15.0
"""A driver that has not touched its claim for so long is gone, if the batch system says that its job is."""

Ending = Literal["finished", "failed", "interrupted"]
Presence = Literal["alive", "silent", "gone"]


class ChainRecord(Struct):
    """What each driver leaves for the next."""

    holders: list[Holder] = []
    """The latest drivers, whose leases a successor may end."""
    job_tag: str | None = None
    """That of the latest driver's job."""
    is_driving: bool = False
    """False once that driver has left in good order."""
    deaths: int = 0
    """In a row, with no task finished between them."""
    ending: Ending | None = None
    """Set when the work is over, and only the record and `notify` remain."""


class DriverClaim:
    """This process's right to drive a run and write its journal. It has no state but its file."""

    def __init__(self, folder: RunFolder) -> None:
        me = Holder.this_process()
        self._path = folder.path / f"driver.{me.pid}.{me.birth}.{me.place}"
        self._folder = folder

    def take_new(self) -> None:
        self._path.touch()

    def take_over(self, held: Path) -> bool:
        """Of several processes that try at once, one succeeds."""
        try:
            os.utime(held)
            held.rename(self._path)
        except OSError:
            return False
        return True

    def renew(self) -> bool:
        """False if the claim was taken over or deleted. A file system that fails proves nothing."""
        try:
            os.utime(self._path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def hand_on(self) -> None:
        with suppress(OSError):
            self._path.rename(self._folder.path / "driver.free")

    def end(self) -> None:
        """The launch file holds the user's variables, so it is not kept."""
        launch_file(self._folder).unlink(missing_ok=True)
        self._path.unlink(missing_ok=True)


def claim_in(folder: RunFolder) -> Path | None:
    """None unless the run is detached and has not been ended."""
    return next(folder.path.glob("driver.*"), None)


def claimed_runs(directory: Path) -> list[RunFolder]:
    return [RunFolder(path.parent) for path in sorted(directory.glob("runs/*/driver.*"))]


def presence_of(held: Path) -> Presence:
    """What can be told of a claim's holder without asking the batch system."""
    holder = holder_of(held)
    if holder is None:
        return "gone"
    try:
        left = time_left(held, holder)
        if left == 0:
            return "gone"
        if left is None or clock_of(held.parent) - held.stat().st_mtime < SILENCE:
            return "alive"
    except OSError:  # it has just changed hands
        return "alive"
    return "silent"


def launch_file(folder: RunFolder) -> Path:
    return folder.jobs / "launch.pickle"


def cancel_file(folder: RunFolder) -> Path:
    """Its presence asks whichever driver has the run to end it."""
    return folder.path / "cancelled"


def load_chain_record(folder: RunFolder) -> ChainRecord:
    return run_files.load(folder.jobs / "chain.json", ChainRecord) or ChainRecord()


def save_chain_record(folder: RunFolder, record: ChainRecord) -> None:
    run_files.save(folder.jobs / "chain.json", record)
