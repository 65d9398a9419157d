"""A worker's lease: its right to run tasks, which a driver can wait out when the worker cannot be reached.

The lease is renewed whenever the driver answers a ping. Without answers, the worker's watchdog renews it through the
run folder: it rewrites the worker's record, and then checks that no driver has revoked the lease. So tasks go on when
the driver is dead or stopped. They are killed when the lease is revoked, or when neither way has worked for its term.

The watchdog imports this module, so it must stay light.
"""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

RECONNECT_TIMEOUT = 300.0
"""The longest network cut that costs no task, unless `[site] reconnect_timeout` says otherwise."""
ANY_TARGET = "*"
"""In a record's `targets`: the worker has had too many to name."""
RECORD_SUFFIX = ".worker.json"


class LeaseTimes(NamedTuple):
    """Every timer of a lease, in seconds. All follow from one setting."""

    reconnect_timeout: float = RECONNECT_TIMEOUT

    @property
    def ping(self) -> float:
        return min(5.0, self.reconnect_timeout / 20)

    @property
    def silence(self) -> float:
        """Without a word for so long, the other side counts as silent. It is less than Dask's TCP timeout."""
        return 4 * self.ping

    @property
    def margin(self) -> float:
        """For reconnecting, for killing, and for a shared folder that lags."""
        return 6 * self.ping

    @property
    def term(self) -> float:
        """How long one renewal lasts."""
        return self.reconnect_timeout + self.margin


class WorkerRecord(Struct, kw_only=True):
    """What a worker's watchdog tells drivers through the run folder."""

    job: str
    job_id: str
    node: str
    reconnect_timeout: float
    process_table: str = ""
    processes: list[tuple[int, int]] = []
    """The pid and start time of the supervisor and of the watchdog, in that table."""
    targets: list[str] = []
    """The targets, or single branches, that the worker may be running."""
    renewals: int = 0
    ended: bool = False
    """No task of the worker runs any more."""


def record_file(jobs_folder: Path, worker: str) -> Path:
    return jobs_folder / f"{worker}{RECORD_SUFFIX}"


def revocation_file(record: Path) -> Path:
    return record.with_suffix(".revoked")
