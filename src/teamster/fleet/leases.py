"""Who owns a run's jobs. A run that may have jobs has one `lease.*` file, and it changes hands by rename."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from teamster.journal.folder import RunFolder
from teamster.journal.lease import Holder, time_left
from teamster.protocol import run_files

FREE = "lease.free"


class RunLease:
    """This process's claim on the jobs of one run. It has no state but its file, so any thread may use it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        me = Holder.this_process()
        self._path = folder.path / f"lease.{me.pid}.{me.birth}.{me.place}"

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
        with suppress(OSError):
            os.utime(self._path)
            os.utime(self.folder.contact)

    def is_lost(self) -> bool:
        """Whether another process has taken it over. A lease whose folder was merely deleted is not lost."""
        try:
            names = [name for name in os.listdir(self.folder.path) if name.startswith("lease.")]
        except OSError:
            return False
        if names:
            return self._path.name not in names
        return os.path.exists(self.folder.contact)  # the other has come and gone

    def hand_on(self) -> None:
        with suppress(OSError):
            self._path.rename(self.folder.path / FREE)

    def end(self) -> None:
        self._path.unlink(missing_ok=True)


def leases_in(directory: Path) -> Iterator[tuple[RunFolder, Path]]:
    for path in sorted(directory.glob("runs/*/lease.*")):
        yield RunFolder(path.parent), path


def holder_of(lease: Path) -> Holder | None:
    with suppress(ValueError):
        _, pid, birth, place = lease.name.split(".", 3)
        return Holder(int(pid), int(birth), place)
    return None


def is_live(lease: Path) -> bool:
    """Whether a driver that is still running holds it."""
    holder = holder_of(lease)
    try:
        return holder is not None and time_left(lease, holder) != 0
    except OSError:  # it has just changed hands
        return True


def driver_of(folder: RunFolder) -> RunFolder:
    """The run whose driver has this one's jobs now: itself, or one that adopted them."""
    contact = run_files.load_if_readable(folder.contact, run_files.Contact)
    return RunFolder(folder.path.with_name(Path(contact.driver).name)) if contact else folder
