"""The files in a run folder through which a driver and its jobs find each other."""

import errno
import platform
import time
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from teamster.journal.folder import RunFolder, write_atomically
from teamster.model.errors import Cause
from teamster.model.version import VERSION
from teamster.protocol.worker_lease import RECONNECT_TIMEOUT

if TYPE_CHECKING:
    from distributed import Security

HEARTBEAT = 15.0
"""How often a driver touches its contact file and lease."""
GRACE = 60.0
"""How long a job waits for a new driver after losing one, unless `keep` is longer."""

NOT_VISIBLE = "is not visible here"
"""What a job says in its log of a run folder that its node lacks."""

# NFS answers ESTALE when another host has just replaced the file, and finds the new one at the next try.
_RETRY_PAUSES = (0.0, 0.1, 0.4)

Record = TypeVar("Record", bound=Struct)


class DamagedFile(OSError):
    """A run file holds something else than its record, as after a power loss."""


class Contact(Struct):
    """Who drives a run's jobs now. The driver touches the file while it lives."""

    driver: str
    """The driver's own run folder, which has its keys."""
    addresses: list[str] = []
    """Empty while the driver starts, and after it has left its jobs to the next one."""
    keep: float = 0.0
    """How long idle jobs wait for the next driver."""
    starting: bool = False
    closed: bool = False
    """The run is over, and its jobs are to leave."""


class SizeLimits(Struct):
    """A pool's `max_cores`, `max_memory` and `max_gpus`."""

    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None


class JobSpec(Struct, kw_only=True):
    """What the workers of one submission are to be. Sizes are per node."""

    pool: str
    cores: int
    memory: int | None
    gpus: int
    walltime: float | None
    processes: int = 1
    resources: dict[str, float] = {}
    """What each worker offers to plain Dask tasks, besides its GPUs."""
    path: list[str] = []
    own_variables: list[str] = []
    """Variables that the pool sets, which Teamster leaves as they are."""
    gives_gpu_ids: bool = True
    node_variable: str | None = None
    warning_signals: list[str] = []
    scratch: str | None = None
    interface: str | None = None
    versions: dict[str, str] = {}
    reconnect_timeout: float = RECONNECT_TIMEOUT
    may_grow_to: SizeLimits | None = None
    """How much the worker may use if the job is given more than these sizes. None if it must keep to them."""


class ExitRecord(Struct):
    """Why a worker left, in its own words."""

    reason: str
    cause: Cause | None = None
    failed: bool = False


def spec_file(folder: RunFolder, tag: str) -> Path:
    return folder.jobs / f"{tag}.spec.json"


def reached_file(folder: RunFolder, pool: str) -> Path:
    """Exists once a worker of the pool has reached the run's driver from another host."""
    return folder.jobs / f"{pool}.reached"


def exit_file(folder: RunFolder, job: str) -> Path:
    return folder.jobs / f"{job}.exit.json"


def save(path: Path, record: Struct) -> None:
    write_atomically(path, msgspec.json.encode(record))


def load(path: Path, kind: type[Record]) -> Record | None:
    """None if there is no such file. Raises `OSError` if there may be one, but it cannot be read now."""
    for pause in _RETRY_PAUSES:
        try:
            return _load_once(path, kind)
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.EIO):
                raise
        time.sleep(pause)
    return _load_once(path, kind)


def load_if_readable(path: Path, kind: type[Record]) -> Record | None:
    """For a record that only adds to an explanation, or that is read again soon. Conclude nothing from None."""
    try:
        return load(path, kind)
    except OSError:
        return None


def _load_once(path: Path, kind: type[Record]) -> Record | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise DamagedFile(f"{path} is damaged: {error}") from None


def versions() -> dict[str, str]:
    """What must be the same on both sides for pickles and messages to be understood."""
    from importlib.metadata import version

    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "teamster": VERSION} | {name: version(name) for name in ("dask", "distributed")}


def key_files(folder: RunFolder) -> tuple[Path, Path]:
    """The run's certificate and private key."""
    return folder.keys / "certificate.pem", folder.keys / "key.pem"


def security(folder: RunFolder) -> "Security":
    """Every party shows the run's certificate, and trusts no other."""
    from distributed import Security

    certificate, key = map(str, key_files(folder))
    files = {
        f"tls_{role}_{part}": file
        for role in ("scheduler", "worker", "client")
        for part, file in (("cert", certificate), ("key", key))
    }
    return Security(require_encryption=True, tls_ca_file=certificate, **files)
