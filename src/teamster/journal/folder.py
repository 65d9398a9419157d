"""A run's folder on the shared file system, and the names of what is in it."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from teamster.model.errors import ConfigError

DOCTOR, CONFORMANCE = "doctor", "conformance"
"""Folders in `directory` for runs that check a site, so that these neither adopt jobs nor pass for the last run."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, directory: Path) -> Self:
        """Only the user can enter it: it holds the run's keys, and logs that may quote anything."""
        now = time.time()
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now)) + f"{now % 1:.3f}"[1:]
        folder = cls(directory / "runs" / f"{stamp}-{os.urandom(4).hex()}")
        try:
            folder.path.mkdir(mode=0o700, parents=True)
        except OSError as error:
            raise ConfigError(
                f"cannot make a run folder in {directory}: {error.strerror}. "
                "Set `directory` to a folder that you can write and the jobs can see"
            ) from None
        return folder

    @classmethod
    def all_in(cls, directory: Path) -> list[Self]:
        """Oldest first."""
        return [cls(journal.parent) for journal in sorted(directory.glob("runs/*/journal.jsonl"))]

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


def publish(path: Path, content: bytes) -> None:
    """Write a file so that a reader sees the whole of it or none."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    draft.write_bytes(content)
    draft.replace(path)
