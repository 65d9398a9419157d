"""The names of what is in a store. They are STORED SPELLINGS."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from teamster.journal.folder import cannot_read, write_atomically
from teamster.store.records import Place, StoreError

FORMAT = 1
_UNSAFE_IN_NAME = re.compile(r"[^\w-]", flags=re.ASCII)
DRAFT = ".draft-"
_WORK_FOLDER = re.compile(r".*/store/work/[^/]+/[0-9a-f]{32}(?:\.[0-9a-f]{12})?(?:/|$)", re.DOTALL)


@dataclass(frozen=True)
class Layout:
    """Where one store is. `projects.layout_for` finds that of a project."""

    path: Path
    directory: Path
    """The configured `directory`, which also holds the run folders."""
    shared_as: bytes = b""
    """The `root` of this project's manifests, if other projects use the store too."""
    root: Path | None = field(default=None, compare=False)
    """The project's folder, if it is known without a manifest. It may have moved since the last run."""

    @classmethod
    def under(cls, directory: Path) -> "Layout":
        directory = Path(os.path.abspath(directory))
        return cls(directory / "store", directory)

    @classmethod
    def of_further_project(cls, directory: Path, name: str) -> "Layout":
        directory = Path(os.path.abspath(directory))
        return cls(directory / "projects" / name / "store", directory)

    @property
    def owners(self) -> Path:
        return self.path / "projects.json"

    @property
    def index(self) -> Path:
        return self.path / "index"

    @property
    def segments(self) -> Path:
        return self.path / "segments"

    @property
    def values(self) -> Path:
        return self.path / "values"

    @property
    def work(self) -> Path:
        return self.path / "work"

    @property
    def history(self) -> Path:
        """What the targets' branches took. It may be deleted at any time."""
        return self.path / "history"

    @property
    def digests(self) -> Path:
        """Where a slot that has hashed a huge file leaves the digest for other slots. It may be deleted at any time."""
        return self.path / "digests"

    def checkpoint_owner_file(self, checkpoint: str) -> Path:
        """It names the build that a target's `checkpoint` belongs to. Only a warning depends on it."""
        return self.path / "checkpoints" / xxh3_128_hexdigest(os.fsencode(checkpoint))

    def folder_at(self, relative: str | bytes) -> Path:
        """The folder that a path from the store leads to, such as a manifest's `root`."""
        return Path(os.path.normpath(self.path / os.fsdecode(relative)))

    def file_of(self, place: Place) -> str:
        if place.segment:
            return f"{self.path}/segments/{place.segment}"
        return f"{self.path}/values/{place.checksum.hex()}"

    def work_of(self, target: str) -> str:
        plain = _UNSAFE_IN_NAME.sub("_", target)[:100]
        if plain != target:
            plain += f".{xxh3_64_hexdigest(target.encode())}"
        return f"{self.path}/work/{plain}"

    def check_format(self) -> bool:
        """Whether there is a store. One that a later version wrote is refused."""
        marker = self.path / "format.json"
        try:
            version = int(json.loads(marker.read_bytes())["format"])
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise StoreError(cannot_read(marker, error)) from None
        except (ValueError, KeyError, TypeError):
            raise StoreError(
                f"{marker} is damaged. If this version of Teamster made the store, delete that file and run again"
            ) from None
        if version > FORMAT:
            raise StoreError(
                f"the store in {self.path} has format {version}, which is newer than this Teamster's ({FORMAT}). "
                "Upgrade Teamster, or set `directory` to another folder"
            )
        return True

    def create(self) -> None:
        exists = self.check_format()
        with self.writing():
            self.segments.mkdir(parents=True, exist_ok=True)
            self.values.mkdir(exist_ok=True)
            if not exists:
                write_atomically(self.path / ".gitignore", b"*\n")
                write_atomically(self.path / "format.json", json.dumps({"format": FORMAT}).encode() + b"\n")

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.cannot_write(error) from error

    def cannot_write(self, error: OSError) -> StoreError:
        if error.errno in (errno.EACCES, errno.EPERM):
            return StoreError(
                f"cannot write to the store in {self.path}: {error.strerror}. To share a project, its owner runs "
                "`chmod -R g+rwX` on the store and `chmod g+rwx` on `runs`, and everyone uses `umask 002`. "
                "Otherwise set `directory` to a folder of your own"
            )
        return StoreError(
            f"cannot write to the store in {self.path}: {error.strerror or error}. What was stored before is safe. "
            "Make room (see `teamster clean`), or set `directory` to a folder that the driver and the jobs can write"
        )


def work_folder_name(key: bytes) -> str:
    return xxh3_128_hexdigest(key)


def inside_work_folder(path: str) -> str | None:
    """The rest of a path that leads into some branch's own folder, or into the output folder of an attempt."""
    match = _WORK_FOLDER.match(path) if "/store/work/" in path else None
    return path[match.end() :] if match else None


def is_same_folder(one: bytes | Path, other: bytes | Path) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def names_in(folder: Path | str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StoreError(cannot_read(Path(folder), error)) from None
