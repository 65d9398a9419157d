"""The files in a run folder through which a driver and its jobs find each other."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from teamster import __version__
from teamster.journal.folder import RunFolder, publish
from teamster.model.errors import Cause

if TYPE_CHECKING:
    from distributed import Security

HEARTBEAT = 15.0
"""How often a driver touches its contact file and lease."""
GRACE = 60.0
"""How long a job waits for a new driver after losing one, unless `keep` is longer."""

Record = TypeVar("Record", bound=Struct)


class Contact(Struct):
    """Who drives a run's jobs now. The driver touches the file while it lives."""

    driver: str
    """The driver's own run folder, which has its keys."""
    addresses: list[str] = []
    """Empty while the driver starts, and after it has left its jobs to the next one."""
    keep: float = 0.0
    starting: bool = False
    closed: bool = False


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
    interface: str | None = None
    versions: dict[str, str] = {}


class ExitRecord(Struct):
    reason: str
    cause: Cause | None = None
    failed: bool = False


def spec_file(folder: RunFolder, tag: str) -> Path:
    return folder.jobs / f"{tag}.spec.json"


def exit_file(folder: RunFolder, job: str) -> Path:
    return folder.jobs / f"{job}.exit.json"


def save(path: Path, record: Struct) -> None:
    publish(path, msgspec.json.encode(record))


def load(path: Path, kind: type[Record]) -> Record | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def versions() -> dict[str, str]:
    """What must be the same on both sides for pickles and messages to be understood."""
    from importlib.metadata import version

    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "teamster": __version__} | {name: version(name) for name in ("dask", "distributed")}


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
