"""A run's folder on the shared file system, and the names of what is in it."""

import os
import pwd
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from teamster.model.config import DEFAULT_PIPELINE
from teamster.model.errors import ConfigError, TeamsterError

DOCTOR, CONFORMANCE = "doctor", "conformance"
"""Folders in `directory` for runs that check a site, so that these neither adopt jobs nor pass for the last run."""


@dataclass(frozen=True)
class RunFolder:
    """The names in it are STORED SPELLINGS. All follows the umask but `keys` and `jobs`, which may hold secrets."""

    path: Path

    @classmethod
    def create(cls, directory: Path, project: Path | None = None) -> Self:
        """`project` is the folder of the pipeline or script that runs."""
        now = time.time()
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now)) + f"{now % 1:.3f}"[1:]
        folder = cls(directory / "runs" / f"{stamp}-{os.urandom(4).hex()}")
        try:
            folder.path.mkdir(parents=True)
            if project is not None:
                with suppress(OSError):  # the run can do without it
                    (folder.path / "project").write_bytes(os.fsencode(os.path.relpath(project, folder.path)))
                    (folder.path / "origin").write_bytes(os.fsencode(os.path.abspath(folder.path)))
        except OSError as error:
            raise ConfigError(
                f"cannot make a run folder in {directory}: {error.strerror}. "
                "Set `directory` to a folder that you can write and the jobs can see"
            ) from None
        return folder

    @classmethod
    def all_in(cls, directory: Path) -> list[Self]:
        """Oldest first. Those that are closed to this user are among them."""
        try:
            folders = [cls(directory / "runs" / name) for name in sorted(os.listdir(directory / "runs"))]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise TeamsterError(cannot_read(directory / "runs", error)) from None
        return [folder for folder in folders if os.path.exists(folder.journal) or folder.is_closed]

    @property
    def is_closed(self) -> bool:
        """Whether this user may not read its journal."""
        try:
            self.journal.open("rb").close()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    @property
    def is_mine(self) -> bool:
        """False for another user's run, whose jobs this user can neither adopt nor cancel."""
        try:
            return self.path.stat().st_uid == os.geteuid() or os.access(self.keys, os.R_OK)
        except OSError:
            return False

    @property
    def project(self) -> Path | None:
        """The folder of the pipeline or script that ran, if it was recorded and is still there."""
        try:
            folder = os.path.normpath(self.path / os.fsdecode((self.path / "project").read_bytes()))
        except OSError:
            return None
        return Path(os.path.realpath(folder)) if os.path.exists(folder) else None

    @property
    def is_copy(self) -> bool:
        """Whether it was copied with its project. Its jobs then belong to the original."""
        try:
            return not os.path.samefile((self.path / "origin").read_bytes(), self.path)
        except (OSError, ValueError):
            return False

    @property
    def has_driver_jobs(self) -> bool:
        """Whether it is a detached run whose drivers are batch jobs."""
        return os.path.exists(self.path / "chained")

    def mark_driver_jobs(self) -> None:
        (self.path / "chained").touch()

    def is_of_another_project(self, project: Path) -> bool:
        """A script in a folder above or below counts as the same project, unless both folders have a pipeline."""
        theirs, ours = self.project, Path(os.path.realpath(project))
        if theirs is None or theirs == ours:
            return False
        if theirs.is_relative_to(ours) or ours.is_relative_to(theirs):
            return all(os.path.exists(folder / DEFAULT_PIPELINE) for folder in (theirs, ours))
        return True

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def key(self) -> str:
        """The short, unique end of the name, which the run's job tags carry."""
        return key_of(self.name)

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def contact(self) -> Path:
        return self.path / "contact.json"

    @property
    def keys(self) -> Path:
        return self.path / "keys"

    @property
    def jobs(self) -> Path:
        """For each submission, its script and description; for each worker that has left, its exit record."""
        return self.path / "jobs"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def tasks(self) -> Path:
        """The folders of tasks that are not targets."""
        return self.path / "tasks"


def key_of(run_name: str) -> str:
    return run_name.rpartition("-")[2]


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a reader sees the whole of it or none."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def tail_of(log: Path, size: int = 2000) -> str:
    """The text of a log's last `size` bytes. Empty if it cannot be read."""
    try:
        os.scandir(log.parent).close()  # opening a folder makes NFS notice its new files
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - size, 0))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def cannot_read(path: Path, error: OSError) -> str:
    """A message, which says who can open the file up if it is closed to this user."""
    if not isinstance(error, PermissionError):
        return f"{path} cannot be read: {error.strerror}"
    closed = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    uid = os.lstat(closed).st_uid
    try:
        owner = pwd.getpwuid(uid).pw_name
    except KeyError:
        owner = f"user {uid}"
    return (
        f"{closed} cannot be read ({error.strerror}). It belongs to {owner}, who can open it with `chmod g+rX`, and "
        "keep new files open with `umask 002`"
    )
