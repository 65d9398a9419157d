"""Records the files, folders and stored values that one call reads."""

import inspect
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from msgspec.structs import replace

from teamster.journal.folder import write_atomically
from teamster.pipeline.remote.command_scripts import scripts_in
from teamster.pipeline.remote.listings import ListedFolders
from teamster.pipeline.remote.scope import Scope, folders_of
from teamster.store.reading import VALUE_READ
from teamster.store.reads import UNKNOWN_DIGEST, Listing
from teamster.store.records import DIGEST_SIZE, StoreError, TargetRead, TrackedFile
from teamster.store.tracking import stamp_at, track
from teamster.values import opens
from teamster.values.files import Stamp
from teamster.values.opens import Version
from teamster.values.project import is_installed

_LARGE = 2**20
_HUGE = 256 * 2**20
_MAX_OUTPUTS_NAMED = 10
_CLOCK_SLACK_NS = 20_000_000
_SIMPLE = (str, int, float, bytes, os.PathLike, type(None))
_large_files: dict[bytes, TrackedFile] = {}
"""By stamp, so that a slot reads each only once."""


class FileRead(NamedTuple):
    file: TrackedFile
    version: Version | None
    """None if it was missing."""


Read = FileRead | Listing | TargetRead
Found = dict[str, Read]
"""By absolute path. That of a folder ends in a slash, and that of a store is followed by a target's name."""


class Recording:
    """Owns what one call has read so far. Each of the call's threads adds to it, through `listen`."""

    def __init__(
        self,
        scope: Scope,
        own_folder: str,
        inputs: Collection[TrackedFile],
        began_ns: int,
        before_read: Callable[[], None],
    ) -> None:
        self._before_read = before_read
        self.read_under: dict[CodeType, set[str]] = defaultdict(set)
        """For each of the project's functions, what was read while it was running."""
        self.given_objects: set[CodeType] = set()
        """Those of them that had arguments other than numbers, texts and paths."""
        self.read_in_threads: set[str] = set()
        self.outputs: list[bytes] = []
        """Files in the folders of other targets."""
        self.changed: list[bytes] = []
        self._scope = scope
        self._own_folder = own_folder
        self._inputs = {os.path.normpath(scope.project.absolute(file.path)) for file in inputs}
        self._input_versions: dict[str, Version] = {}
        self._found: Found = {}
        self._listed = ListedFolders(self._name_of_folder)
        self._written: set[str] = set()
        self._removed_folders: set[str] = set()
        self._updatable: set[str] = set()
        self._began_ns = began_ns
        self._first_child_ns: int | None = None

    def listen(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == opens.OPEN:
            self._opened(*arguments)
        elif event == opens.COMMAND:
            for script, may_be_written in scripts_in(arguments[0]):
                self._opened(opens.absolute(script) or script, "r", os.O_RDWR if may_be_written else os.O_RDONLY)
        elif event == VALUE_READ:
            store, name, digest, names = arguments
            self._note_callers(key := f"{store}\0{name}")
            read = TargetRead(os.fsencode(self._scope.project.relative(store)), name, digest, names)
            if self._found.setdefault(key, read) != read:
                self._found[key] = replace(read, digest=UNKNOWN_DIGEST)
        elif event in opens.NEW_PROCESSES:
            self._first_child_ns = self._first_child_ns or time.time_ns() - _CLOCK_SLACK_NS
        elif event in opens.SEARCHES:
            for folder in self._listed.note_search(event, arguments):
                self._note_callers(f"{folder}/")
        elif (path := opens.absolute(arguments[0] or ".")) is None:
            return
        elif event in opens.LISTINGS:
            self._listed.note_listing(path)
            self._note_callers(f"{path}/")
        elif event == "sqlite3.connect":
            if os.path.isfile(
                path := opens.absolute(os.fsdecode(arguments[0]).removeprefix("file:").split("?")[0]) or ""
            ):
                self._opened(path, "r+", os.O_RDWR)
        elif event == "shutil.rmtree":
            self._removed_folders.add(path)
        elif event == "os.remove":
            if arguments[1] == -1:  # else the name is relative to another folder
                self._written.add(path)
        elif event in ("os.rename", "os.link") and (new := opens.absolute(arguments[1])):
            self._written.update([path, new] if event == "os.rename" else [new])

    def _opened(self, path: str, mode: str | None, flags: int) -> None:
        if self._scope.is_in_store(path) and not self._is_input(path):
            path = self._followed_out_of_the_store(path)
        if opens.is_for_writing(flags) and not _may_read_old_content(path, flags):
            self._written.add(path)
        if path in self._written:
            return
        if self._is_input(path):
            if flags & os.O_APPEND:
                self._written.add(path)
            self._input_versions.setdefault(path, Version.of(os.stat(path)))
            return
        if path not in self._found or self._was_rewritten_by_a_child(path):
            if (name := self._name_of(path)) is None:
                self._note_output(path)
                return
            if (read := self._look_at(path, name, may_be_missing=mode is not None)) is None:
                return
            self._found[path] = read
        if flags & os.O_RDWR:
            self._updatable.add(path)
        self._note_callers(path)

    def _followed_out_of_the_store(self, path: str) -> str:
        """A task may link its inputs into its own folder, and read them there."""
        real = os.path.realpath(path)
        return path if self._scope.is_in_store(real) else real

    def _name_of(self, path: str) -> bytes | None:
        if path.startswith(f"{self._own_folder}/"):
            return None
        return self._scope.name_of(path) or self._scope.name_in_a_given_folder(path)

    def _name_of_folder(self, path: str) -> bytes | None:
        return None if self._is_input(path) else self._name_of(path)

    def _was_rewritten_by_a_child(self, path: str) -> bool:
        """As when a task runs a program and reads its output in a loop. Then the content that it read last counts."""
        read = self._found[path]
        if self._first_child_ns is None or not isinstance(read, FileRead) or is_unchanged(path, read):
            return False
        return read.version is None or read.version.changed_ns > self._first_child_ns

    def _is_input(self, path: str) -> bool:
        """Whether it is a `tm.File` among the arguments, or in one. Those are part of the result's key."""
        return bool(self._inputs) and not self._inputs.isdisjoint(folders_of(path))

    def _look_at(self, path: str, name: bytes, may_be_missing: bool) -> FileRead | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            # The path of `os.open` may be relative to another folder, which the audit event does not tell.
            return FileRead(TrackedFile(name), None) if may_be_missing else None
        if not stat.S_ISREG(status.st_mode) or not os.access(path, os.R_OK):
            return None
        return FileRead(hash_observed(name, self._scope), Version.of(status))

    def _note_output(self, path: str) -> None:
        is_output = path.startswith(f"{self._scope.layout.work}/") and not path.startswith(f"{self._own_folder}/")
        if is_output and len(self.outputs) < _MAX_OUTPUTS_NAMED and os.path.isfile(path):
            self.outputs.append(os.fsencode(self._scope.project.relative(path)))

    def _note_callers(self, key: str) -> None:
        self._before_read()
        frame = inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if code.co_name == "call_function" and is_installed(code.co_filename):
                return
            if not is_installed(code.co_filename):
                if code not in self.read_under and not _has_simple_arguments(frame):
                    self.given_objects.add(code)
                self.read_under[code].add(key)
            frame = frame.f_back
        self.read_in_threads.add(key)

    def finish(self) -> Found:
        """What the call depends on. Files that changed while it ran are in `changed`, and have an unknown digest."""
        found: Found = {}
        for key, read in list(self._found.items()):
            if isinstance(read, FileRead):
                if key in self._written or not self._removed_folders.isdisjoint(folders_of(key)):
                    continue
                if not is_unchanged(key, read) and not (key in self._updatable and _was_not_written(key, read)):
                    if self._is_own_change(key, read):
                        continue
                    self.changed.append(read.file.path)
                    read = FileRead(TrackedFile(read.file.path, UNKNOWN_DIGEST), read.version)
            found[key] = read
        for path, version in list(self._input_versions.items()):
            if path not in self._written and os.path.isfile(path) and not version.still_holds(path):
                self.changed.append(os.fsencode(self._scope.project.relative(path)))
        files = {path for path, read in found.items() if isinstance(read, FileRead) and read.version}
        return found | self._listed.listings(files, self._written, self._first_child_ns)

    def _is_own_change(self, path: str, read: FileRead) -> bool:
        """SQLite may have updated it. Or a program that the task started has made it, and removed it again."""
        is_new = read.version is not None and read.version.changed_ns > self._began_ns - _CLOCK_SLACK_NS
        return path in self._updatable or (is_new and not os.path.exists(path))


def _may_read_old_content(path: str, flags: int) -> bool:
    """Whether an existing file is opened with "a+". As with "r+", it then counts unless the call changes it."""
    return bool(flags & os.O_RDWR and flags & os.O_APPEND) and not flags & os.O_TRUNC and os.path.isfile(path)


def _was_not_written(path: str, read: FileRead) -> bool:
    """As after `chmod +x run.sh && ./run.sh`, which moves only the change time."""
    try:
        return read.version is not None and Version.of(os.stat(path))[:3] == read.version[:3]
    except OSError:
        return False


def is_unchanged(path: str, read: FileRead) -> bool:
    return read.version.still_holds(path) if read.version else not os.path.exists(path)


def hash_observed(name: bytes, scope: Scope) -> TrackedFile:
    try:
        found = stamp_at(name, scope.project)
        if found is None or found.size < _LARGE:
            return track(name, scope.project, found)
        if found.marks not in _large_files:
            _large_files[found.marks] = _hash_large(name, scope, found)
        return replace(_large_files[found.marks], path=name)
    except StoreError:
        return TrackedFile(name, UNKNOWN_DIGEST)


def _hash_large(name: bytes, scope: Scope, found: Stamp) -> TrackedFile:
    """A task may need only a little of a huge file, so the slot that has hashed it tells the others."""
    if found.size < _HUGE:
        return track(name, scope.project, found)
    note = scope.layout.digests / found.marks.hex()
    with suppress(OSError):
        if len(digest := note.read_bytes()) == DIGEST_SIZE:
            return TrackedFile(name, digest, found.size, found.marks)
    file = track(name, scope.project, found)
    with suppress(OSError):  # the job may be unable to see the store
        if stamp_at(name, scope.project) == found:
            note.parent.mkdir(exist_ok=True)
            write_atomically(note, file.digest)
    return file


def _has_simple_arguments(frame: FrameType) -> bool:
    code, variables = frame.f_code, frame.f_locals
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return False
    names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self", "cls"}
    return all(isinstance(variables.get(name), _SIMPLE) for name in names)
