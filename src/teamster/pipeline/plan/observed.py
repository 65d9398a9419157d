"""Whether the files and values that a result's task was seen to read are still as they were."""

import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.file_cache import Unhashed
from teamster.pipeline.plan.state import TargetState
from teamster.store.reading import digest_of_stored, split_name
from teamster.store.reads import Listing, Reads, keep_reads, listing_digest, matching_pattern, names_in_folder, store_of
from teamster.store.records import Result, StoreError, TargetRead, TrackedFile, Value, encode
from teamster.store.tracking import shown_as
from teamster.store.value_files import DamagedValue, Writer

_MAX_FILES_NOTED = 1000
"""The stamps of a longer list stay out of the index, even if its files must then be hashed again in the next run."""


class ReadChecker:
    """Serves one `ResultChecker`. It owns the verdicts on lists of reads, which many branches may share."""

    def __init__(self, context: PlanContext, targets: Mapping[str, TargetState]) -> None:
        self._context = context
        self._targets = targets
        self._verdicts: dict[tuple[bytes, Sequence[str]], str | None] = {}
        self._digests: dict[tuple[bytes, str], bytes] = {}
        self._names: dict[bytes, list[bytes]] = {}
        self._listings: dict[Listing, Listing] = {}
        self._generation = context.files.generation

    def change_in(self, result: Result, untracked: Sequence[str]) -> str | None:
        """What has changed, in words. Raises `Unhashed` if a job must tell."""
        if self._generation != self._context.files.generation:
            self._generation = self._context.files.generation
            self._verdicts.clear()
            self._digests.clear()
            self._names.clear()
            self._listings.clear()
        for read in result.targets_read:
            if self._digest_of(read) != read.digest:
                return f"the value of `{read.name}`, which it read with tm.read, changed"
            if self._context.code_read_by(read) != read.code:
                return f"the code of a class or function in `{read.name}`, which it read with tm.read, may have changed"
        for value in result.reads:
            key = (value.digest, untracked)
            if key not in self._verdicts:
                self._verdicts[key] = self._change_in_list(value, untracked)
            if verdict := self._verdicts[key]:
                return verdict
        return None

    def _change_in_list(self, value: Value, untracked: Sequence[str]) -> str | None:
        try:
            reads = self._context.reads_in(value)
        except DamagedValue:
            return "the list of the files that it read is damaged"
        for pattern in reads.untracked:
            if pattern not in untracked:
                return f"it read files that match {pattern!r}, which is no longer untracked"
        unhashed = None
        for file in reads.files:
            if untracked and matching_pattern(file.path, untracked):
                continue
            found = self._current(file, reads)
            if found is None:
                unhashed = file.path
            elif found.digest != file.digest:
                if not file.digest:
                    return f"{shown_as(file.path)}, which it looked for, now exists"
                return f"{shown_as(file.path)}, which it read, {'changed' if found.digest else 'is missing'}"
        for listing in reads.listings:
            if self._relisted(listing) != listing and not matching_pattern(listing.path, untracked):
                return f"files were added to {shown_as(listing.path)}, which it listed, or removed from it"
        if unhashed:
            raise Unhashed(unhashed)
        return None

    def _current(self, file: TrackedFile, reads: Reads) -> TrackedFile | None:
        try:
            return self._context.files.current(file.path, file, note=len(reads.files) <= _MAX_FILES_NOTED)
        except StoreError:  # the task will say so, if it still needs the file
            return TrackedFile(file.path)

    def _relisted(self, listing: Listing) -> Listing:
        if listing.path not in self._names:
            self._names[listing.path] = names_in_folder(self._context.project.absolute(listing.path))
        if listing not in self._listings:
            digest = listing_digest(self._names[listing.path], listing.suffixes, listing.patterns)
            self._listings[listing] = replace(listing, digest=digest)
        return self._listings[listing]

    def _digest_of(self, read: TargetRead) -> bytes:
        key = (read.store, read.name)
        if key not in self._digests:
            if is_own_store(self._context, read):
                target = self._targets.get(split_name(read.name)[0])
                manifest = target.current_manifest() if target and target.finished and target.usable else None
                self._digests[key] = digest_of_stored(self._context.store, read.name, manifest)
            else:
                self._digests[key] = digest_of_stored(store_of(read, self._context.project), read.name)
        return self._digests[key]

    def accepted(self, result: Result, untracked: Sequence[str]) -> Result:
        """The result, as if it had read what is there now."""
        targets_read = tuple(
            replace(read, digest=self._digest_of(read), code=self._context.code_read_by(read))
            for read in result.targets_read
        )
        store = self._context.store
        with Writer(store.layout, f"{store.token}-accepted") as writer:
            reads = tuple([keep_reads(encode(self._as_now(value, untracked)), writer) for value in result.reads])
        store.look_again()
        return replace(result, reads=reads, targets_read=targets_read)

    def _as_now(self, value: Value, untracked: Sequence[str]) -> Reads:
        reads = self._context.reads_in(value)
        files = []
        for file in reads.files:
            if (found := self._current(file, reads)) is None:
                raise Unhashed(file.path)
            files.append(found)
        patterns = tuple([pattern for pattern in reads.untracked if pattern in untracked])
        return Reads(tuple(files), tuple(map(self._relisted, reads.listings)), patterns, reads.outputs)


def is_own_store(context: PlanContext, read: TargetRead) -> bool:
    return os.path.realpath(context.project.absolute(read.store)) == os.path.realpath(context.store.layout.path)


def names_read_by(target: TargetState) -> set[str]:
    """The targets that any stored result of this one has read with `tm.read`."""
    reads = {read for result in target.results.values() for read in result.targets_read}
    return {split_name(read.name)[0] for read in reads if is_own_store(target.context, read)}


def depends_on(target: TargetState, other: TargetState, or_waits: bool = False) -> bool:
    """Whether `other` is the target or is upstream of it. With `or_waits`, the targets that it has read count too."""
    waiting, seen = [target], {target.name}
    while waiting:
        if (found := waiting.pop()) is other:
            return True
        for upstream in found.upstream + found.read_before if or_waits else found.upstream:
            if upstream.name not in seen:
                seen.add(upstream.name)
                waiting.append(upstream)
    return False


def undeclared_reads(context: PlanContext, targets: Mapping[str, TargetState]) -> Iterator[tuple[str, str]]:
    """For each target that read another's value or output without depending on it: its name, and a warning."""
    if not any(target.built for target in targets.values()):
        return
    makers: dict[bytes, TargetState] | None = None
    for target in targets.values():
        results = target.stored_results()
        taken: dict[str, str] = {}
        for read in {read for result in results for read in result.targets_read}:
            if (name := split_name(read.name)[0]) in targets and is_own_store(context, read):
                taken[name] = f"`{read.name}` with tm.read"
        for value in {value.digest: value for result in results for value in result.reads}.values():
            if makers is None:
                makers = _makers_of_files(context, targets)
            for path in _paths_in(context, value):
                folder = path
                while folder and folder not in makers:
                    folder = folder.rpartition(b"/")[0]
                if folder:
                    taken.setdefault(makers[folder].name, f"{shown_as(path)}, an output of `{makers[folder].name}`,")
        for name, what in sorted(taken.items()):
            if (target.built or targets[name].built) and not depends_on(target, targets[name]):
                advice = f"so it may run too early. Pass it the target `{name}` as an argument"
                yield target.name, f"it read {what} without depending on it, {advice}"


def _paths_in(context: PlanContext, value: Value) -> list[bytes]:
    try:
        reads = context.reads_in(value)
    except DamagedValue:
        return []
    return [*(file.path for file in reads.files), *reads.outputs]


def _makers_of_files(context: PlanContext, targets: Mapping[str, TargetState]) -> dict[bytes, TargetState]:
    makers: dict[bytes, TargetState] = {}
    for target in targets.values():
        makers[os.fsencode(context.project.relative(context.store.layout.work_of(target.name)))] = target
        given = {file.path for file in target.named_files()}  # it may only pass these on
        for result in target.stored_results():
            for file in result.value.files:
                if file.path not in given:
                    makers.setdefault(os.path.normpath(file.path), target)
    return makers
