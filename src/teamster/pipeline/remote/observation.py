"""Gathers all that one call of a target depends on: its own reads, cached ones, and those of imports."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from teamster.pipeline.remote.caches import Caches, Holders, find_holders
from teamster.pipeline.remote.calls import BranchSpec, TargetSpec
from teamster.pipeline.remote.initializer_reads import reads_of_initializers
from teamster.pipeline.remote.proof import prove
from teamster.pipeline.remote.recording import FileRead, Found, Read, Recording, hash_observed, is_unchanged
from teamster.pipeline.remote.scope import Scope, folders_of
from teamster.store.layout import Layout
from teamster.store.pickling import Project
from teamster.store.reading import digest_of_stored
from teamster.store.reads import UNKNOWN_DIGEST, Listing, Reads, keep_reads, listing_digest, names_in_folder, store_of
from teamster.store.records import TargetRead, TrackedFile, Value, encode
from teamster.store.value_files import Writer
from teamster.values import opens
from teamster.values.expected import EVERY_MODULE
from teamster.values.opens import FileOnImport
from teamster.values.project import is_installed
from teamster.values.wire import NeedsNewSlot
from teamster.worker.history import history

_MAX_SEARCHES = 20
_MAX_CALLS_IN_A_CACHE = 100
"""Each result lists all that the caches in its reach hold, so a slot whose cache keeps growing is replaced."""


class _SlotState:
    """What the observations of one slot share. Only its main thread changes this."""

    def __init__(self) -> None:
        self.caches = Caches()
        self.at_start: dict[str, FileOnImport] = {}
        """What the initializer read, which any call may use."""
        self.initializer_reads: dict[tuple[str, str], Found] = {}
        """The same with folders, databases and other targets, as they count for each run and target."""
        self.run = ""
        self.root: Path | None = None
        self.proven: dict[str, frozenset[str]] = {}
        """For each target of that run which has had its proof, the modules whose imports' reads count for it."""
        self.verified: dict[str, Read] = {}
        self.hashed: dict[str, tuple[FileOnImport, FileRead]] = {}
        self.stored: dict[bytes, Value] = {}


_slot = _SlotState()
_starting = threading.Lock()


class Observation:
    """Owns the recording of one call, in the slot's main thread. Making one proves the values of its modules."""

    def __init__(self, project: Project, layout: Layout, run: str, spec: TargetSpec, call: BranchSpec) -> None:
        self._project, self._layout, self._spec, self._call = project, layout, spec, call
        self._recording: Recording | None = None
        """Made at the first event, since a trivial call should not pay for it."""
        self._groups: list[Found] = []
        self._initializer_reads: Found = {}
        self._called: tuple[object, object] | None = None
        """The function and its arguments, while it runs."""
        self._before: Holders | None = None
        self._imports_searched = 0

        if _slot.run != run:
            if _slot.root != project.root and not history.can_be_replaced():
                _slot.caches = Caches()  # outside a slot, the ids of another project's objects may be in use again
            _slot.run, _slot.root, _slot.proven, _slot.stored = run, project.root, {}, {}
        if spec.target not in _slot.proven:
            opens.start(is_installed)
            initialized = prove(spec.expectations.values, project.root, spec.track, again=True)
            _slot.proven[spec.target], _slot.verified = spec.expectations.unproven | initialized, {}
        self._modules = _slot.proven[spec.target]
        if call.expectations:
            self._modules |= call.expectations.unproven | prove(call.expectations.values, project.root, spec.track)

    @cached_property
    def _scope(self) -> Scope:
        return Scope(self._project, self._layout, self._spec.untracked, lambda: self._called, self._call.checkpoint)

    def _started(self) -> Recording:
        with _starting:  # the first events of two threads may come together
            if self._recording is None:
                own_folder, inputs = self._layout.work_of(self._spec.target), [*self._spec.files, *self._call.files]
                self._recording = Recording(self._scope, own_folder, inputs, self._began_ns, self._search_before)
            return self._recording

    def _listen(self, event: str, arguments: tuple[Any, ...]) -> None:
        (self._recording or self._started()).listen(event, arguments)

    def __enter__(self) -> Self:
        self._began_ns = time.time_ns()
        opens.add_listener(self._listen)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._called:  # a call that fails may have filled a cache too
                self.after_call()
        finally:
            opens.remove_listener(self._listen)
            self._called = None

    def before_call(self, function: object, arguments: object) -> None:
        """Raises `NeedsNewSlot` if this slot holds something that would make the result wrong."""
        self._called = (function, arguments)
        if history.initializer_events:
            self._take_initializer_reads()
        if history.has_reads or self._modules or _slot.at_start or _slot.caches:
            self._refuse_if_stale()

    def after_call(self) -> list[bytes]:
        """Returns the files that changed while the call used them."""
        if self._recording or self._before is not None or self._modules or _slot.at_start or self._initializer_reads:
            with opens.unobserved():
                self._finish(self._started())
        self._called = None
        return self._recording.changed if self._recording else []

    # Before the call

    def _take_initializer_reads(self) -> None:
        key = _slot.run, self._spec.target
        if key not in _slot.initializer_reads:
            found = reads_of_initializers(self._scope, self._layout.work_of(self._spec.target))
            _slot.initializer_reads[key] = found
        self._initializer_reads = _slot.initializer_reads[key]
        if history.can_be_replaced():
            self._verify(self._further_initializer_reads())

    def _further_initializer_reads(self) -> Found:
        """Those that `at_start` does not cover."""
        return {key: read for key, read in self._initializer_reads.items() if key not in _slot.at_start}

    def _refuse_if_stale(self) -> None:
        replaceable = history.can_be_replaced()
        others = history.take_reads()
        if not replaceable:
            _slot.at_start |= {path: FileOnImport(version) for path, version in others.items() if version}
        elif history.overflowed or any(path not in _slot.at_start and self._scope.name_of(path) for path in others):
            raise NeedsNewSlot("an earlier call may have cached a file of the project")
        if replaceable and (self._modules or _slot.at_start):
            self._verify(self._read_on_import(without_the_drivers=True))
        if _slot.caches:
            self._search_before()
            for _, reads, calls in _slot.caches.reachable(self._before or {}):
                if replaceable and calls >= _MAX_CALLS_IN_A_CACHE:
                    raise NeedsNewSlot("its caches hold too many files")
                if replaceable:
                    self._verify(reads)

    def _verify(self, reads: Found) -> None:
        for key, read in reads.items():
            if _slot.verified.get(key) is not read:
                with opens.unobserved():
                    if not self._is_current(key, read):
                        raise NeedsNewSlot("it holds a file that has changed since it was read")
                _slot.verified[key] = read

    def _is_current(self, key: str, read: Read) -> bool:
        if isinstance(read, Listing):
            return listing_digest(names_in_folder(key), read.suffixes, read.patterns) == read.digest
        if isinstance(read, TargetRead):
            return digest_of_stored(store_of(read, self._project), read.name) == read.digest
        if not is_unchanged(key, read):
            return False
        # Two edits in one tick of the file system's clock leave the same version.
        return read.version is None or hash_observed(read.file.path, self._scope).digest == read.file.digest

    def _search_before(self) -> None:
        """Most calls read nothing, so this waits for the first read. An import since then brings more to search."""
        if self._called is None:  # its arguments are still being loaded
            return
        if self._before is None or self._imports_searched != len(opens.imports):
            self._imports_searched = len(opens.imports)
            self._before = self._search() | (self._before or {})

    def _search(self) -> Holders:
        function, arguments = self._called or (None, None)
        for _ in range(_MAX_SEARCHES - 1):
            with suppress(RuntimeError):  # another thread has changed a collection meanwhile
                return find_holders(function, arguments, EVERY_MODULE in self._modules)
        return find_holders(function, arguments, EVERY_MODULE in self._modules)

    # After the call

    def _finish(self, recording: Recording) -> None:
        own, inherited = recording.finish(), {}
        if self._before is not None:
            after = self._search()
            inherited = _slot.caches.inherited(self._before, after)
            _slot.caches.update(self._before, after, recording, own, inherited)
        self._groups = [own, {key: read for key, read in inherited.items() if own.get(key) != read}]
        if self._modules or _slot.at_start:
            self._groups.append(self._read_on_import())
        if further := self._further_initializer_reads():
            self._groups.append(further)

    def _read_on_import(self, without_the_drivers: bool = False) -> Found:
        files = dict(_slot.at_start)
        for module in list(opens.imports) if EVERY_MODULE in self._modules else sorted(self._modules):
            if record := opens.imports.get(module):
                left_out = record.from_the_driver if without_the_drivers else ()
                files |= {path: file for path, file in record.files.items() if path not in left_out}
        found: Found = {}
        for path, file in files.items():
            if name := self._scope.name_of(path):
                known = _slot.hashed.get(path)
                if known is None or known[0] is not file or known[1].file.path != name:
                    known = _slot.hashed[path] = file, self._hash_as_imported(path, name, file)
                found[path] = known[1]
        return found

    def _hash_as_imported(self, path: str, name: bytes, file: FileOnImport) -> FileRead:
        if file.content is not None:
            return FileRead(TrackedFile(name, xxh3_128_digest(file.content), len(file.content)), file.version)
        if file.version is None:
            return FileRead(TrackedFile(name), None)
        with opens.unobserved():
            now = hash_observed(name, self._scope)
        return FileRead(now if file.version.still_holds(path) else replace(now, digest=UNKNOWN_DIGEST), file.version)

    def targets_read(self) -> tuple[TargetRead, ...]:
        if not self._groups:
            return ()
        return tuple([read for group in self._groups for read in group.values() if isinstance(read, TargetRead)])

    def keep(self, outputs: Collection[TrackedFile], writer: Writer | None) -> tuple[Value, ...]:
        """Store the lists of reads. Files that the result names are its outputs, and are checked as such."""
        if self._recording is None:
            return ()
        returned = {os.path.normpath(self._project.absolute(file.path)) for file in outputs}
        lists = [Reads(untracked=tuple(sorted(self._scope.used_patterns)), outputs=tuple(self._recording.outputs))]
        for group in self._groups:
            reads = [
                read for key, read in sorted(group.items()) if not returned or returned.isdisjoint(folders_of(key))
            ]
            files = tuple([read.file for read in reads if isinstance(read, FileRead)])
            lists.append(Reads(files, tuple([read for read in reads if isinstance(read, Listing)])))
        return tuple([self._keep_once(encode(reads), writer) for reads in lists if reads != Reads()])

    def _keep_once(self, encoded: bytes, writer: Writer | None) -> Value:
        """Branches often read the same files, and then share one list."""
        if known := _slot.stored.get(xxh3_128_digest(encoded)):
            return known
        value = keep_reads(encoded, writer)
        if value.place:
            _slot.stored[value.digest] = value
        return value
