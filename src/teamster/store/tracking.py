"""The user's files, by content: what they hold now, and whether this machine sees what another one wrote."""

import enum
import os

from teamster.store.pickling import Project
from teamster.store.records import StoreError, TrackedFile, storable
from teamster.values.files import File, Stamp, digest_file, stamp

QUICK_TO_HASH = 4 * 2**20


class FileView(enum.Enum):
    """How a file looks from this machine, compared with its record."""

    SAME = enum.auto()
    CHANGED = enum.auto()
    """Someone has written to it since."""
    BEHIND = enum.auto()
    """Missing, or older than it should be. It may yet catch up."""


def path_of(file: File, project: Project) -> bytes:
    """The form in which the store knows a file."""
    return os.fsencode(project.relative(str(file.path)))


def shown_as(path: bytes) -> str:
    return f"`{storable(os.fsdecode(path))}`"


def stamp_at(path: bytes, project: Project) -> Stamp | None:
    try:
        return stamp(project.absolute(path))
    except OSError as error:
        raise _unreadable(path, error) from None


def track(path: bytes, project: Project, found: Stamp | None, temporary: bool = False) -> TrackedFile:
    """Hash a file whose stamp has just been taken."""
    if found is not None:
        try:
            changed = os.stat(place := project.absolute(path)).st_ctime_ns
            return TrackedFile(path, digest_file(place), found.size, found.marks, changed, temporary)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise _unreadable(path, error) from None
    return TrackedFile(path, temporary=temporary)


def look_at(expected: TrackedFile, project: Project) -> FileView:
    found = stamp_at(expected.path, project)
    if found is None:
        return FileView.BEHIND
    if found.marks == expected.marks:
        return FileView.SAME
    if found.size == expected.size and track(expected.path, project, found).digest == expected.digest:
        return FileView.SAME
    return how_it_differs(expected, project)


def how_it_differs(expected: TrackedFile, project: Project) -> FileView:
    try:
        newer = os.stat(project.absolute(expected.path)).st_ctime_ns > expected.changed_ns
    except OSError:
        return FileView.BEHIND
    return FileView.CHANGED if newer else FileView.BEHIND


def _unreadable(path: bytes, error: OSError) -> StoreError:
    return StoreError(f"{shown_as(path)} cannot be read: {error.strerror}")
