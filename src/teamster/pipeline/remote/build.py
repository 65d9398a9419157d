"""What runs in a slot: call a target's function, and store what it returns."""

import io
import os
import pickle
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from teamster.model.errors import Skip, TeamsterError
from teamster.model.units import format_time
from teamster.pipeline import spellings
from teamster.pipeline.digests import combine, digest_of, id_of, labels_of_elements, labels_of_keys
from teamster.pipeline.graph import refusal_to_branch
from teamster.pipeline.remote.calls import BranchSpec, TargetSpec, decode_call, decode_target_spec
from teamster.pipeline.remote.observation import Observation
from teamster.pipeline.remote.provenance import SHORTEST_MEASURED, Meter, placements
from teamster.pipeline.remote.seeds import Seeded
from teamster.software.activation import active
from teamster.store.lag import LAG_VARIABLE, wait_for
from teamster.store.layout import Layout, inside_work_folder
from teamster.store.pickling import Project
from teamster.store.records import BRANCH_SIZE, Elements, Place, Result, TrackedFile, Value, encode, storable
from teamster.store.text_paths import root_named_in
from teamster.store.tracking import FileView, look_at, path_of, shown_as, stamp_at, track
from teamster.store.value_files import Loader, Spill, Writer
from teamster.values import opens
from teamster.values.files import File, watching_paths
from teamster.values.formats import NAMED_FORMATS, PICKLE, Format
from teamster.worker.context import context, slot_name, take_output_name, with_key
from teamster.worker.guess_guard import guess_guard
from teamster.worker.isolation import call_ending_forks
from teamster.worker.shell import mpi

_MAX_WARNINGS = 10
_LOSSLESS = (PICKLE, "npy")


class MissingInput(TeamsterError):
    """A file among the arguments does not show as the driver saw it."""

    def __init__(self, message: str, path: bytes = b"") -> None:
        super().__init__(message)
        self.path = path


class Outcome(NamedTuple):
    """What came of calling a function."""

    value: Any
    seconds: float
    used_seed: bool
    warnings: tuple[str, ...]
    spoiled: str
    skipped: str = ""
    key_read: bytes = b""
    output: str = ""
    used_no_path: bool = False
    started: float = 0.0
    meter: Meter | None = None


@dataclass
class Builder:
    """Sent to each worker once. It has the `target_spec` too if there are many calls to share it."""

    layout: Layout
    project: Project
    token: str
    lag: float
    function: Callable[..., Any]
    format: str | Format = PICKLE
    target_spec: bytes = b""
    companions: Collection[object] = ()
    """Functions among the arguments. They come along so that what they import is in the snapshot."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Thousands of targets may each have a builder, so what they share is pickled and unpickled once."""
        shared = _pickle_shared(self.token, self.layout, self.project.root, self.project.home)
        rest = self.token, self.lag, self.function, self.format, self.target_spec, self.companions
        return _unpickle_builder, (shared, self.project.classes, *rest)

    def __call__(self, encoded_call: bytes) -> bytes:
        call = decode_call(encoded_call)
        spec = call.target_spec or self._shared_spec
        before = self._enter_project()
        try:
            with Observation(self.project, self.layout, self.token, spec, call) as observation:
                outcome = self.call_function(spec, call, observation)
            self._enter_project()
            with opens.unobserved():
                return self.store_value(spec, call, outcome, observation)
        finally:
            if before and opens.working_directory() != before:
                os.chdir(before)

    def _enter_project(self) -> str:
        """Returns the folder that the process was in. That is usually the project's, and asking is the quicker call."""
        before = opens.working_directory()
        if before != str(self.project.root):
            os.chdir(self.project.root)
        return before

    @cached_property
    def _shared_spec(self) -> TargetSpec:
        return decode_target_spec(self.target_spec)

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.layout, self.project, self.lag)

    def call_function(self, spec: TargetSpec, call: BranchSpec, observation: Observation | None = None) -> Outcome:
        files = [file for file in (*spec.files, *call.files) if file.path not in call.absent]
        path_use = _PathUse(call.absent)
        changed = [file for file in files if self._await_input(file) is FileView.CHANGED]
        # Each call loads its own copy, so that one that changes an argument does not change it for the next.
        args, kwargs = spec.arguments.load(self.loader, call.elements)
        if observation:
            observation.before_call(self.function, (args, kwargs))
        seed = (call.seed + context().rank) % 2**32 if call.in_gang else call.seed
        key, skipped = _KeyReader(call.branch_key, self.project), ""
        take_output_name()  # forget that of an earlier call which failed
        meter = Meter(call.provenance) if call.provenance else None
        with warnings.catch_warnings(record=True) as caught, Seeded(seed) as seeded, with_key(key):
            started, start = time.time(), time.perf_counter()
            try:
                if files or call.absent:
                    with path_use.watching():
                        value = call_ending_forks(self.function, args, kwargs)
                else:
                    value = call_ending_forks(self.function, args, kwargs)
            except Skip as skip:
                value, skipped = None, storable(str(skip)) or "no reason was given"
            except BaseException as error:
                for text in _texts_of(caught):
                    error.add_note(f"Before this, it warned: {text}")
                raise
            seconds = time.perf_counter() - start
        guess_guard.check()
        if meter:
            meter.finish(self.function, args, kwargs)
        changed += [file for file in files if look_at(file, self.project) is FileView.CHANGED]
        paths = [file.path for file in changed] + (observation.after_call() if observation else [])
        paths += active.changed_paths()
        spoiled = f"{shown_as(paths[0])} changed while it was being built" if paths else ""
        used_no_path = bool(files or call.absent) and not path_use.has_happened
        texts, output = _texts_of(caught), take_output_name()
        return Outcome(
            value, seconds, seeded.used, texts, spoiled, skipped, key.digest, output, used_no_path, started, meter
        )

    def store_value(self, spec: TargetSpec, call: BranchSpec, outcome: Outcome, observation: Observation) -> bytes:
        with self._writer() as writer:
            encoder = ValueEncoder(self.project, None if spec.by_driver else writer)
            if call.absent:
                absent = [file for file in (*spec.files, *call.files) if file.path in call.absent]
                encoder.files = {file.path: replace(file, temporary=True) for file in absent}
            value, as_read = encoder.keep(outcome.value, PICKLE if outcome.skipped else self.format)
            provenance, shared = outcome.meter.record() if outcome.meter else (b"", ())
            result = Result(
                key=call.key,
                value=value,
                built=time.time(),
                seconds=outcome.seconds,
                used_seed=outcome.used_seed,
                sources=tuple([(file.path, file.digest) for file in call.files]),
                warnings=outcome.warnings,
                elements=encoder.take_apart(as_read) if spec.split and not (call.in_gang or outcome.skipped) else None,
                spoiled=outcome.spoiled,
                skipped=outcome.skipped,
                key_read=outcome.key_read,
                output=outcome.output,
                used_no_path=outcome.used_no_path,
                started=outcome.started if value.files or outcome.seconds >= SHORTEST_MEASURED else 0.0,
                provenance=provenance,
                reads=observation.keep(value.files, None if spec.by_driver else writer),
                targets_read=observation.targets_read(),
                root_as_text=root_named_in(as_read, self.project),
            )
            encoded = encode(replace(result, shared=shared))
            # A segment is read from its start, so a result need not repeat the shared records of the one before it.
            written = self.token, slot_name(), shared
            if not (spec.by_driver or call.in_gang):
                writer.record(spec.target, encode(result) if written == placements.last_written else encoded)
        if not (spec.by_driver or call.in_gang):  # only now is it known to be in the file
            placements.last_written = written
        return encoded

    def split(self, encoded_result: bytes, by_driver: bool) -> bytes:
        """Add the elements to a result that was built before anything branched over it."""
        result = msgpack.decode(encoded_result, type=Result)
        with chdir(self.project.root), opens.unobserved():
            value = self.loader.load(result.value)
            with self._writer() as writer:
                encoder = ValueEncoder(self.project, None if by_driver else writer)
                encoder.files = {file.path: file for file in result.value.files}
                return encode(replace(result, elements=encoder.take_apart(value)))

    def _writer(self) -> Writer:
        return Writer(self.layout, _segment_name(self.token, slot_name()))

    def _await_input(self, file: TrackedFile) -> FileView:
        view = FileView.BEHIND

        def caught_up() -> bool:
            nonlocal view
            view = look_at(file, self.project)
            return view is not FileView.BEHIND

        if not wait_for(caught_up, self.project.absolute(file.path), self.lag):
            raise MissingInput(
                f"on {os.uname().nodename}, {shown_as(file.path)} is missing or is not what the driver saw, even after "
                f"{format_time(self.lag)}. It must be on a file system that the jobs share and stay as it is during "
                f"the run. If that file system is only slow, raise {LAG_VARIABLE}",
                file.path,
            )
        return view


@lru_cache(maxsize=1)
def _pickle_shared(_run: str, layout: Layout, root: Path, home: str | None) -> bytes:
    return pickle.dumps((layout, Project(root, home=home)))


_unpickle_shared = lru_cache(maxsize=1)(pickle.loads)


def _unpickle_builder(shared: bytes, classes: dict[str, type], *rest: Any) -> Builder:
    layout, project = _unpickle_shared(shared)
    return Builder(layout, project.with_classes(classes), *rest)


class _PathUse:
    """Notes whether a function asks a `File` for its path, and stops it if any of its files is absent."""

    def __init__(self, absent: Collection[bytes]) -> None:
        self._absent = absent
        self.has_happened = False

    def _note(self) -> None:
        self.has_happened = True
        self._raise_if_absent()

    def _raise_if_absent(self) -> None:
        if self.has_happened and self._absent:
            raise MissingInput("it needs temporary files that were deleted, and runs again once they are made")

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with watching_paths(self._note):
                yield
        finally:
            self._raise_if_absent()  # the function may have caught it


class _KeyReader:
    """Answers `tm.context().key`, and notes that it was asked: the result then depends on the key."""

    def __init__(self, pickled: bytes, project: Project) -> None:
        self._pickled = pickled
        self._project = project
        self.digest = b""

    def __call__(self) -> Any:
        key = self._project.loads(self._pickled) if self._pickled else None
        self.digest = digest_of(key, self._project)
        return key


@lru_cache(maxsize=4)
def _segment_name(run: str, slot: str) -> str:
    return f"{run}-{re.sub(r'[^A-Za-z0-9.-]', '_', slot)}"


def _texts_of(caught: list[warnings.WarningMessage]) -> tuple[str, ...]:
    texts = dict.fromkeys(storable(f"{warning.category.__name__}: {warning.message}") for warning in caught)
    return tuple(texts)[:_MAX_WARNINGS]


class ValueEncoder:
    """Turns what a function returned into `Value`s. Without a writer, they carry all their bytes."""

    def __init__(self, project: Project, writer: Writer | None) -> None:
        self._project = project
        self._writer = writer
        self.files: dict[bytes, TrackedFile] = {}

    def keep(self, value: Any, format: str | Format = PICKLE) -> tuple[Value, Any]:
        """Also returns the value as a reader will get it, since that is what its digest must stand for."""
        if format == PICKLE:
            digest, files, names = self._describe(value)
            data, place = self._pickle(value)
            return Value(digest, data, place, files, names, revision=_revision_of(names)), value
        data, place, value = self._write(value, format)
        digest, files, names = self._describe(value)
        reader = format.encode() if isinstance(format, str) else self._project.dumps(format.read)
        return Value(digest, data, place, files, names, reader, revision=_revision_of(names)), value

    def take_apart(self, value: Any) -> Elements:
        if refusal := refusal_to_branch(value):
            return Elements(refusal=refusal)
        keys = list(value) if isinstance(value, Mapping) else None
        parts = list(value if keys is None else value.values())
        values = tuple([self.keep(part)[0] for part in parts])
        ids = tuple([id_of(known_by, self._project) for known_by in (parts if keys is None else keys)])
        if keys is None and self.files:  # outputs in different branches' folders often have one name
            uses = Counter(ids)
            ids = tuple([v.digest[:BRANCH_SIZE] if uses[id_] > 1 else id_ for id_, v in zip(ids, values, strict=True)])
        labels = labels_of_elements(parts, self._project) if keys is None else labels_of_keys(keys, self._project)
        return Elements(values, ids, _optional_tuple(labels), None if keys is None else self._project.dumps(keys))

    def _describe(self, value: object) -> tuple[bytes, tuple[TrackedFile, ...], tuple[str, ...]]:
        files: dict[bytes, TrackedFile] = {}
        names: set[str] = set()

        def on_file(file: File) -> bytes:
            path = path_of(file, self._project)
            if path not in self.files:
                self.files[path] = track(path, self._project, stamp_at(path, self._project), file.temporary)
            if not self.files[path].digest:
                raise TeamsterError(_describe_missing(file, self._project))
            return files.setdefault(path, self.files[path]).digest

        digest = digest_of(value, self._project, on_file, on_name=names.add)
        return digest, tuple(files.values()), tuple(sorted(names))

    def _pickle(self, value: object) -> tuple[bytes, Place | None]:
        if self._writer is None:
            return self._project.dumps(value), None
        if value is None or type(value) in (int, float):
            return self._writer.keep(self._project.dumps(value))
        self._project.dump(value, spill := Spill(self._writer))
        return spill.keep()

    def _write(self, value: Any, format: str | Format) -> tuple[bytes, Place | None, Any]:
        chosen = NAMED_FORMATS[format] if isinstance(format, str) else format
        file: IO[bytes] = self._writer.draft() if self._writer else _Unclosable()
        try:
            chosen.write(value, file)
        except (TypeError, ValueError, ImportError) as error:
            which = f"the format {format!r}" if isinstance(format, str) else "its format"
            raise TeamsterError(
                f"its result, a {type(value).__name__}, cannot be stored in {which}: {error}. "
                "Return something else, or change `format`"
            ) from error
        if not file.closed:
            file.flush()
        if format not in _LOSSLESS:
            with io.BytesIO(file.getvalue()) if isinstance(file, _Unclosable) else open(file.name, "rb") as written:
                value = chosen.read(written)
        if isinstance(file, _Unclosable):
            return file.getvalue(), None, value
        assert self._writer
        return *self._writer.keep_draft(file), value


def _describe_missing(file: File, project: Project) -> str:
    missing = f"the result names {file!r}, which does not exist"
    if inside_work_folder(project.absolute(str(file))) is not None:
        return f"{missing}. Write it before returning it"
    return (
        f"{missing}. If it is an input, as from a sample sheet, correct its path there; relative paths start from "
        f"{project.root}. If it is an output, write it before returning it"
    )


class _Unclosable(io.BytesIO):
    """Some writers close the file that they are given."""

    def close(self) -> None:
        pass


def _revision_of(names: Collection[str]) -> int:
    return 1 if names else 0  # a record leaves out its last fields if they have their defaults


def _optional_tuple(labels: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if labels is None else tuple(labels)


def speaks_for_all_ranks(function: object) -> bool:
    """`tm.mpi` runs one program for the whole gang, from rank 0."""
    while isinstance(function, partial):
        function = function.func
    return function is mpi


def join_ranks(results: list[Result]) -> Result:
    """One result, whose value is the list of what each rank returned. No value has to be loaded for it."""
    parts = tuple([result.value for result in results])
    files = {file.path: file for part in parts for file in part.files}
    names = {name for part in parts for name in part.names}
    digest = combine(spellings.RANKS_TAG, [part.digest for part in parts])
    return replace(
        results[0],
        value=Value(
            digest, files=tuple(files.values()), names=tuple(sorted(names)), ranks=parts, revision=_revision_of(names)
        ),
        seconds=max(result.seconds for result in results),
        used_seed=any(result.used_seed for result in results),
        warnings=tuple(dict.fromkeys(text for result in results for text in result.warnings))[:_MAX_WARNINGS],
        reads=tuple({value.digest: value for result in results for value in result.reads}.values()),
        targets_read=tuple(dict.fromkeys(read for result in results for read in result.targets_read)),
        spoiled=max(result.spoiled for result in results),
        skipped=next((result.skipped for result in results if result.skipped), ""),
        root_as_text=max(result.root_as_text for result in results),
        key_read=max(result.key_read for result in results),
        output=max(result.output for result in results),
        used_no_path=all(result.used_no_path for result in results),
        started=min((result.started for result in results if result.started), default=0.0),
    )


def hash_file(project: Project, path: bytes) -> bytes:
    """For a file that is too large to read on the login node."""
    with opens.unobserved():
        return track(path, project, stamp_at(path, project)).digest
