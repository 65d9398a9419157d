"""Writing and loading the bytes of values. Slots do this as the driver does, and need no lease."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_128, xxh3_128_digest

from teamster.journal.folder import cannot_read
from teamster.store.frames import append_frame
from teamster.store.lag import LAG_VARIABLE, wait_for
from teamster.store.layout import DRAFT, Layout
from teamster.store.pickling import Project, hole
from teamster.store.records import Place, Result, StoreError, Value, entry
from teamster.values.formats import NAMED_FORMATS

LARGEST_IN_RECORD = 128
LARGEST_IN_SEGMENT = 2**20
_BLOCK = 2**20


class DamagedValue(StoreError):
    """A value's bytes are missing or wrong, even after the wait for a lagging file system."""

    def __init__(self, message: str, checksum: bytes = b"") -> None:
        super().__init__(message)
        self.checksum = checksum


def _checksum(file: IO[bytes]) -> bytes:
    digest = xxh3_128()
    file.seek(0)
    while block := file.read(_BLOCK):
        digest.update(block)
    return digest.digest()


class Writer:
    """Appends to one segment, which only this process writes.

    The file is open for one result at a time, since closing it is what shows the data to other machines on NFS.
    """

    def __init__(self, layout: Layout, segment: str) -> None:
        self._layout = layout
        self._segment = segment
        self._file: IO[bytes] | None = None
        self._drafts: list[IO[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for draft in self._drafts:
            with suppress(OSError):
                draft.close()
            with suppress(OSError):
                os.unlink(draft.name)
        try:
            if self._file:
                self._file.close()
        except OSError as closing:
            error = error or closing
        if isinstance(error, OSError):
            raise self._layout.cannot_write(error) from error

    def draft(self) -> IO[bytes]:
        """A file for a value that may be large."""
        self._drafts.append(open(f"{self._layout.path}/values/{DRAFT}{os.urandom(8).hex()}", "x+b"))  # noqa: SIM115
        return self._drafts[-1]

    def keep_draft(self, draft: IO[bytes]) -> tuple[bytes, Place | None]:
        self._drafts.remove(draft)
        try:
            with draft if not draft.closed else open(draft.name, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                if size <= LARGEST_IN_SEGMENT:
                    file.seek(0)
                    return self.keep(file.read())
                place = Place(_checksum(file), size)
                os.fsync(file.fileno())
            os.replace(draft.name, self._layout.file_of(place))
            return b"", place
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft.name)

    def keep(self, data: bytes) -> tuple[bytes, Place | None]:
        """Store bytes, and return the `data` and `place` of their value."""
        if len(data) <= LARGEST_IN_RECORD:
            return data, None
        if len(data) > LARGEST_IN_SEGMENT:
            draft = self.draft()
            draft.write(data)
            return self.keep_draft(draft)
        file = self._opened()
        place = Place(xxh3_128_digest(data), len(data), self._segment, file.tell())
        file.write(data)
        return b"", place

    def move(self, result: Result, bytes_of: Callable[[Value], bytes | None]) -> Result:
        """The result with its values stored here, save those for which `bytes_of` gives None."""

        def moved(value: Value) -> Value:
            if value.ranks:
                return replace(value, ranks=tuple(map(moved, value.ranks)))
            if (content := bytes_of(value)) is None:
                return value
            data, place = self.keep(content)
            return replace(value, data=data, place=place)

        elements = result.elements and replace(result.elements, values=tuple(map(moved, result.elements.values)))
        return replace(result, value=moved(result.value), elements=elements, reads=tuple(map(moved, result.reads)))

    def record(self, target: str, encoded_result: bytes) -> None:
        append_frame(self._opened(), entry("results", target, [Raw(encoded_result)]))

    def sync(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def _opened(self) -> IO[bytes]:
        self._file = self._file or open(f"{self._layout.path}/segments/{self._segment}", "ab", 2**13)  # noqa: SIM115
        return self._file


class Spill:
    """Takes a pickle as it is made: in memory while it is small, and then in a draft."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._memory = io.BytesIO()
        self._draft: IO[bytes] | None = None

    def write(self, data: Any) -> int:
        if not isinstance(data, bytes | bytearray):
            data = data.raw()  # an array's buffer, which may be in Fortran's order
        if self._draft is None and self._memory.tell() + len(data) > LARGEST_IN_SEGMENT:
            self._draft = self._writer.draft()
            self._draft.write(self._memory.getvalue())
        return (self._draft or self._memory).write(data)

    def keep(self) -> tuple[bytes, Place | None]:
        return self._writer.keep_draft(self._draft) if self._draft else self._writer.keep(self._memory.getvalue())


class Loader:
    """Loads values, each checked against its checksum first. It waits up to `timeout` for one to show."""

    def __init__(self, layout: Layout, project: Project, timeout: float) -> None:
        self.layout = layout
        self.project = project
        self.timeout = timeout

    def load(self, value: Value, fill: Callable[[int], Any] = hole) -> Any:
        if value.ranks:
            return [self.load(part) for part in value.ranks]
        if not value.format and value.place is None:
            return self.project.loads(value.data, fill)
        with self.open(value) as file:
            if not value.format:
                return self.project.load(file, fill)
            if named := NAMED_FORMATS.get(value.format.decode("latin-1")):
                return named.read(file)
            return self.project.loads(value.format)(file)

    def bytes_of(self, value: Value) -> bytes:
        with self.open(value) as file:
            return file.read()

    def open(self, value: Value) -> IO[bytes]:
        """The value's bytes, as a file."""
        if (place := value.place) is None:
            return io.BytesIO(value.data)
        path = self.layout.file_of(place)
        found: list[IO[bytes]] = []

        def is_visible() -> bool:
            try:
                if file := _open_whole(path, place):
                    found.append(file)
            except PermissionError as error:
                raise StoreError(cannot_read(Path(path), error)) from None
            except OSError:
                return False
            return bool(found)

        if not wait_for(is_visible, path, self.timeout):
            raise DamagedValue(
                f"a stored value in {path} is missing or damaged. If the file system is only slow to show it, raise "
                f'{LAG_VARIABLE}; if the jobs cannot see the store at all, use storage="driver"',
                place.checksum,
            )
        return found[0]


def _open_whole(path: str, place: Place) -> IO[bytes] | None:
    """The value as an open file, or None if its bytes are not right."""
    if place.segment:
        with open(path, "rb", buffering=0) as segment:
            data = os.pread(segment.fileno(), place.size, place.offset)
        return io.BytesIO(data) if xxh3_128_digest(data) == place.checksum else None
    file = open(path, "rb")  # noqa: SIM115
    if os.fstat(file.fileno()).st_size == place.size and _checksum(file) == place.checksum:
        file.seek(0)
        return file
    file.close()
    return None
