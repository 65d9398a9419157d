"""Putting a result's stored records together, and following them up to the raw inputs. It needs only the store."""

import os
import pickle
import pickletools
from collections import deque
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any

from teamster.model.units import counted
from teamster.pipeline.provenance.describing import Describer, known_secrets
from teamster.pipeline.provenance.lookup import ResultFinder, Stored, was_given
from teamster.pipeline.provenance.report import Command, FileDigest, Provenance, ResultProvenance
from teamster.pipeline.spellings import CODE, PICK_MARK, VERSION, PartKind, decode_label
from teamster.store.layout import inside_work_folder
from teamster.store.provenance import (
    LINK_DIGEST_SIZE,
    Argument,
    AxisRecord,
    Element,
    Placement,
    PoolSetup,
    RunProvenance,
    TargetRecord,
    call_of,
    each_link,
    placement_of,
)
from teamster.store.reads import UNKNOWN_DIGEST, decode_reads
from teamster.store.records import BRANCH_SIZE, DIGEST_SIZE, Value, branch_of, inputs_of, recipe_of, storable
from teamster.store.value_files import DamagedValue, Loader
from teamster.values.redaction import Redactor

_CLOCK_SLACK = 1.0


def trace(finder: ResultFinder, name: str | os.PathLike[str]) -> Provenance:
    """`name` is that of a target or branch or, if the store has no such target, a file's path."""
    note = ""
    if isinstance(name, str) and finder.is_name(name):
        asked = finder.named(name)
    else:
        maker, note = finder.file(os.fspath(name))
        asked = [maker]
    shared = _SharedRecords(finder)
    waiting, seen = deque(asked), {_identity(stored) for stored in asked}
    reports = []
    raw_inputs: dict[tuple[str, str], FileDigest] = {}
    while waiting:
        reader = _ResultReader(finder, shared, waiting.popleft())
        reports.append(reader.read())
        for file in reader.raw_inputs:
            raw_inputs.setdefault((file.path, file.digest), file)
        for stored in reader.upstream:
            if _identity(stored) not in seen:
                seen.add(_identity(stored))
                waiting.append(stored)
    if note:
        reports[0].notes.insert(0, note)
    return Provenance(reports[: len(asked)], reports[len(asked) :], [raw_inputs[key] for key in sorted(raw_inputs)])


def _identity(stored: Stored) -> tuple[str, bytes]:
    return stored.target, stored.result.key


class _SharedRecords:
    """Decodes each record once, however many results share it."""

    def __init__(self, finder: ResultFinder) -> None:
        self.get: Callable[[bytes, Any], Any] = cache(finder.store.shared)
        self.describer = Describer(Redactor(known_secrets([])))
        self.loader = Loader(finder.store.layout, finder.project, timeout=0)
        self._parts: dict[tuple[str, bytes], dict[bytes, Value]] = {}

    def part_of(self, stored: Stored, digest: bytes) -> Value | None:
        if _identity(stored) not in self._parts:
            parts = stored.result.elements.values if stored.result.elements else stored.result.value.ranks
            self._parts[_identity(stored)] = {part.digest: part for part in parts}
        return self._parts[_identity(stored)].get(digest)


class _ResultReader:
    """Makes the report of one result, and collects what comes before it in the chain."""

    def __init__(self, finder: ResultFinder, shared: _SharedRecords, stored: Stored) -> None:
        self._finder = finder
        self._shared = shared
        self._stored = stored
        self._result = result = stored.result
        self._call = call_of(result)
        self._key = result.origin or result.key
        self._began = result.started or result.built - result.seconds
        self._report = ResultProvenance(
            finder.name_of(stored), result.value.digest.hex(), _moment(result.built), result.seconds
        )
        self._files = list(result.sources if self._call.sources is None else self._call.sources)
        self._lost: list[str] = []
        self.upstream: list[Stored] = []
        self.raw_inputs: list[FileDigest] = []

    def read(self) -> ResultProvenance:
        placement = placement_of(self._finder.store, self._result)
        record = placement and self._shared.get(placement.target, TargetRecord)
        if placement:
            self._read_call(placement)
        if record:
            self._read_target(record)
        else:
            self._read_recipe()
        self._read_targets_read()
        self._read_files()
        self._add_notes()
        return self._report

    def _read_call(self, placement: Placement) -> None:
        report, call = self._report, self._call
        report.started = _moment(self._began)
        report.commands = [Command(*command) for command in call.commands]
        report.python, report.pool, report.job = placement.python, placement.pool, placement.job
        report.hosts, report.attempt, report.asked = placement.hosts, placement.attempt, placement.asked
        report.given = _known(cores=placement.cores, memory=placement.memory, gpus=placement.gpus or None)
        report.used = _known(cpu_seconds=call.cpu_seconds, peak_memory=call.peak_memory)
        by_folder = self._shared.get(placement.packages, dict[str, dict[str, str]]) or {}
        packages = {name: version for versions in by_folder.values() for name, version in versions.items()}
        if run := self._shared.get(placement.run, RunProvenance):
            packages.setdefault("teamster", run.teamster)
            report.run, report.backend, report.parameters = run.name, run.backend, run.parameters
            report.commit, report.dirty = run.commit or None, run.dirty
            pool = run.pools.get(placement.pool, PoolSetup())
            report.setup, report.env = list(pool.setup), pool.env or {}
        report.packages = dict(sorted(packages.items()))

    def _read_target(self, record: TargetRecord) -> None:
        report = self._report
        report.function, report.version = record.function, record.version or None
        report.code = record.code.hex() or None
        report.software = record.software
        self._files += record.files
        taken = {name: self._follow(argument) for name, argument in record.arguments.items()}
        report.arguments = {name: argument.text for name, argument in record.arguments.items()}
        for index, (axis, element) in enumerate(zip(record.axes, self._call.elements, strict=True)):
            digest = inputs_of(self._key)[index * DIGEST_SIZE : (index + 1) * DIGEST_SIZE]
            text = self._element_text(axis, element, digest, taken[axis.argument])
            report.arguments[axis.argument] = report.arguments[axis.argument].replace(axis.mark, text)

    def _element_text(self, axis: AxisRecord, element: Element, digest: bytes, whole: list[Stored]) -> str:
        if isinstance(element, int):
            assert axis.texts is not None
            return axis.texts[element]
        if element is None:
            element = Argument(links={axis.upstream: branch_of(self._key) + digest[:LINK_DIGEST_SIZE]})
        if isinstance(element, str):
            text, taken = element, [stored for stored in whole if stored.target == axis.upstream]
        else:
            text, taken = element.text, self._follow(element)
        if text:
            return text
        if len(taken) != 1:
            return f"<{counted(len(taken), 'branch')} of {axis.upstream}>" if taken else f"<{axis.upstream or '?'}>"
        name = self._finder.name_of(taken[0])
        if axis.upstream.startswith(taken[0].target + PICK_MARK):
            name += axis.upstream.removeprefix(taken[0].target)
        if not axis.is_part:
            return f"<{name}>"
        part = self._shared.part_of(taken[0], digest)
        if part is not None and _is_plain_data(part):
            return self._shared.describer.text(pickle.loads(part.data), axis.argument)
        return f"<part of {name}>"

    def _follow(self, argument: Argument) -> list[Stored]:
        found = []
        for target, links in (argument.links or {}).items():
            for link in each_link(links):
                if stored := self._finder.linked(target, link, self._result.built):
                    found.append(stored)
                    self._add_upstream(stored)
                else:
                    self._lost.append(target)
        return found

    def _add_upstream(self, stored: Stored) -> None:
        self.upstream.append(stored)
        self._report.made_from[self._finder.name_of(stored)] = stored.result.value.digest.hex()

    def _read_recipe(self) -> None:
        """For a list of files, and for a result without a record. Its recipe has digests of its parts."""
        report, recipe = self._report, self._finder.store.recipe(recipe_of(self._result.key))
        parts = recipe.parts if recipe else {}
        is_listing = recipe is not None and CODE not in parts and VERSION not in parts
        if is_listing:
            report.function = "pipeline.files"
        else:
            report.notes.append("It was stored without a record of how it was made, so only this much is known.")
        report.code = recipe.code.hex() or None if recipe else None
        for label, digest in parts.items():
            kind, name = decode_label(label)
            if kind is PartKind.ARGUMENT:
                report.arguments[name] = f"<digest {digest.hex()}>"
            elif kind is PartKind.UPSTREAM:
                report.made_from[name] = digest.hex()
                if stored := self._finder.linked(
                    name, bytes(BRANCH_SIZE) + digest[:LINK_DIGEST_SIZE], self._result.built
                ):
                    self.upstream.append(stored)
            elif kind is PartKind.NAMED and (is_listing or os.fsencode(name[1:-1]) in self._finder.store.files()):
                self._files.append((os.fsencode(name[1:-1]), digest))

    def _read_targets_read(self) -> None:
        for read in self._result.targets_read:
            if found := self._finder.read_with(read):
                for stored in found:
                    self._add_upstream(stored)
            elif read.digest:
                self._report.made_from[read.name] = read.digest.hex()
                self._report.notes.append(
                    f"It read `{read.name}` with tm.read, and the store no longer has the value that it read."
                )

    def _read_files(self) -> None:
        passed = {(file.path, file.digest): stored for stored in self.upstream for file in stored.result.value.files}
        files = dict.fromkeys(self._files, False)
        for value in self._result.reads:
            try:
                reads = decode_reads(self._shared.loader.bytes_of(value))
            except DamagedValue:
                self._report.notes.append("The list of the files that it read is damaged.")
                continue
            for file in reads.files:
                # `teamster accept` writes the present digests over those of the files as they were read.
                files.setdefault((file.path, file.digest if self._call.sources is None else UNKNOWN_DIGEST), True)
        for (path, digest), observed in files.items():
            maker = passed.get((path, digest))
            if maker is None and (maker := self._finder.maker_of(path, digest)):
                if _identity(maker) == _identity(self._stored) or was_given(maker.result, path):
                    maker = None
                else:
                    self.upstream.append(maker)
            entry = FileDigest(_shown(path), _hex(digest), observed, self._finder.name_of(maker) if maker else None)
            self._report.inputs.append(entry)
            if maker is None and digest and inside_work_folder(f"/{entry.path}") is None:
                self.raw_inputs.append(entry)
        for output in self._result.value.files:
            entry = FileDigest(_shown(output.path), output.digest.hex())
            self._report.outputs.append(entry)
            # A target that reads a sample sheet returns files which it has not made.
            existed = bool(self._result.started) and output.changed_ns / 1e9 < self._began - _CLOCK_SLACK
            is_new_here = (output.path, output.digest) not in passed and (output.path, output.digest) not in files
            if existed and is_new_here and inside_work_folder(f"/{entry.path}") is None:
                self.raw_inputs.append(entry)

    def _add_notes(self) -> None:
        notes, result, call = self._report.notes, self._result, self._call
        if result.skipped:
            notes.append(f"It was skipped: {result.skipped}")
        if result.spoiled:
            notes.append(f"A run would build it again: {result.spoiled}.")
        if call.sources is not None:
            notes.append("`teamster accept` has since kept it for other code or inputs than these.")
        if not self._finder.is_latest(self._stored):
            notes.append("The last run did not use this result.")
        for target in dict.fromkeys(self._lost):
            lost = counted(self._lost.count(target), "result")
            notes.append(f"It also took {lost} of `{target}` that the store no longer has, so the chain ends there.")
        if later := [stored for stored in self.upstream if stored.result.built > result.built]:
            targets = ", ".join(dict.fromkeys(f"`{stored.target}`" for stored in later))
            notes.append(f"What it took from {targets} has been built again since, with the same value.")
        if call.more_commands:
            notes.append(f"It ran {counted(call.more_commands, 'more command')}, which were not kept.")


def _is_plain_data(value: Value) -> bool:
    """Whether it is small, and loading it imports and runs nothing."""
    if value.place or value.format:
        return False
    return not any(opcode.name.endswith("GLOBAL") for opcode, _, _ in pickletools.genops(value.data))


def _known(**figures: object) -> dict[str, object]:
    return {name: figure for name, figure in figures.items() if figure is not None}


def _moment(when: float) -> str:
    return datetime.fromtimestamp(when).astimezone().isoformat(timespec="milliseconds")


def _shown(path: bytes) -> str:
    return storable(os.fsdecode(path))


def _hex(digest: bytes) -> str:
    return "unknown" if digest == UNKNOWN_DIGEST else digest.hex()
