"""Finding out, through the run folder, when the tasks of a worker that cannot be reached have surely ended."""

import time
from contextlib import suppress
from pathlib import Path

from teamster.fleet.threads import in_thread
from teamster.journal.processes import process_table, still_runs
from teamster.protocol import run_files
from teamster.protocol.worker_lease import LeaseTimes, WorkerRecord, revocation_file


class LeaseWatch:
    """Owns what a driver knows of one worker's lease. Runs on the driver's event loop, and reads in other threads."""

    def __init__(
        self, record_file: Path, times: LeaseTimes, renewed: float, record: WorkerRecord | None = None
    ) -> None:
        self.record_file, self.times = record_file, times
        self.record = record
        self._renewed_by = renewed
        """No renewal that is known began later than this."""
        self._revoked_at: float | None = None

    def renewed(self, now: float) -> None:
        """A ping of the worker's is being answered."""
        self._renewed_by = now

    async def has_ended(self, revoke: bool) -> bool:
        """Look at the worker's record, after revoking its lease if asked to. A folder that fails proves nothing."""
        try:
            if revoke and self._revoked_at is None:
                await in_thread(self._revoke)
                self.revoked(time.monotonic())
            began = time.monotonic()
            record = await in_thread(run_files.load, self.record_file, WorkerRecord)
        except OSError:
            return False
        return self.observe(record, began, time.monotonic()) or (record is not None and processes_are_gone(record))

    def _revoke(self) -> None:
        with suppress(FileNotFoundError):  # without the folder, the worker cannot renew either
            revocation_file(self.record_file).touch()

    def revoked(self, now: float) -> None:
        self._revoked_at = now

    def observe(self, record: WorkerRecord | None, began: float, now: float) -> bool:
        """Take in a read of the record that ran from `began` to `now`. True if the worker's tasks have ended."""
        if record != self.record:
            self.record, self._renewed_by = record, now
        if record and record.ended:
            return True
        if self._revoked_at is None:
            return False
        margin = self.times.margin
        return began > max(self._renewed_by + self.times.term + margin, self._revoked_at + margin)


def processes_are_gone(record: WorkerRecord) -> bool:
    """Whether the whole job was killed, with no time to say so. That can be seen only on the same machine."""
    is_here = record.process_table == process_table()
    return is_here and not any(still_runs(pid, birth) for pid, birth in record.processes)
