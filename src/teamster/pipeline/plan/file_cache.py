"""The driver's knowledge of the user's files. It reads one only if its stamp is new, and leaves large ones to jobs."""

import os

from msgspec.structs import replace

from teamster.store.index import Store
from teamster.store.pickling import Project
from teamster.store.records import TrackedFile
from teamster.store.tracking import QUICK_TO_HASH, FileView, how_it_differs, shown_as, stamp_at, track
from teamster.values.files import Stamp

LARGEST_ON_DRIVER = 128 * 2**20
MAX_TOTAL_ON_DRIVER = 2 * 2**30


class Postponed(Exception):
    """A worker has to do something before this can be decided. The message says what."""


class Unhashed(Postponed):
    def __init__(self, path: bytes) -> None:
        super().__init__(f"{shown_as(path)} may have changed; it is large, so a job will have to hash it")


class FileCache:
    """Owns what one run or dry run knows of the content of files. Only the run's thread uses it."""

    def __init__(self, store: Store, project: Project, hash_everything: bool) -> None:
        self._store = store
        self._project = project
        self._hash_everything = hash_everything
        self._allowance = MAX_TOTAL_ON_DRIVER
        self._looked_at: dict[bytes, TrackedFile] = {}
        self._from_workers: dict[bytes, TrackedFile | BaseException] = {}
        self.generation = 0
        """Grows whenever earlier answers may no longer hold."""
        self.wanted: dict[bytes, TrackedFile] = {}
        """Files that a worker should hash, each with the stamp that it had beforehand."""

    def current(self, path: bytes, recorded: TrackedFile | None = None, note: bool = True) -> TrackedFile | None:
        """What the file holds now; None if a worker has to find out. With `note`, a new stamp goes into the index."""
        if path not in self._looked_at:
            if (found := self._find(path, recorded, note)) is None:
                return None
            self._looked_at[path] = found
        return self._looked_at[path]

    def look_again(self) -> None:
        """A task has ended, and may have written anything."""
        self._looked_at.clear()
        self.generation += 1

    def hashed(self, path: bytes, digest: bytes | BaseException) -> None:
        stamped = self.wanted.pop(path)
        if isinstance(digest, BaseException):
            self._from_workers[path] = digest
        else:
            self._from_workers[path] = file = replace(stamped, digest=digest)
            self._store.note_file(file)

    def freshest(self, file: TrackedFile) -> TrackedFile:
        """The same content with its latest stamp, which spares a slot from reading it."""
        known = self._store.files().get(file.path)
        return known if known is not None and known.digest == file.digest else file

    def see_output(self, output: TrackedFile) -> FileView:
        """Whether this machine sees what a job has just written. A large file is judged by its size."""
        self._from_workers.pop(output.path, None)
        found = stamp_at(output.path, self._project)
        if found is None:
            return FileView.BEHIND
        if found.marks != output.marks:
            if found.size != output.size:
                return how_it_differs(output, self._project)
            if found.size <= QUICK_TO_HASH:
                if (seen := track(output.path, self._project, found)).digest != output.digest:
                    return how_it_differs(output, self._project)
                self._store.note_file(seen)
        return FileView.SAME

    def _find(self, path: bytes, recorded: TrackedFile | None, note: bool) -> TrackedFile | None:
        if path in self.wanted:
            return None
        found = stamp_at(path, self._project)
        if found is None:
            return TrackedFile(path)
        for known in (self._store.files().get(path), recorded):
            if known is not None and known.marks == found.marks and known.digest:
                return known
        if (answer := self._from_workers.get(path)) is not None:  # asking again might never end
            if isinstance(answer, BaseException):
                raise answer
            return answer
        if not self._may_read(found):
            changed = os.stat(self._project.absolute(path)).st_ctime_ns
            self.wanted[path] = TrackedFile(path, b"", found.size, found.marks, changed)
            return None
        file = track(path, self._project, found)
        if note or found.size > QUICK_TO_HASH:
            self._store.note_file(file)
        return file

    def _may_read(self, found: Stamp) -> bool:
        if self._hash_everything or found.size <= QUICK_TO_HASH:
            return True
        if found.size > min(LARGEST_ON_DRIVER, self._allowance):
            return False
        self._allowance -= found.size
        return True
