"""A pipeline together with its store, for the length of one run or one dry run."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, chdir, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from teamster.fingerprint import Fingerprinter
from teamster.history.targets import History
from teamster.model.config import Config
from teamster.model.resources import Request, Resources, layered, request_of
from teamster.pipeline import spellings
from teamster.pipeline.digests import combine
from teamster.pipeline.graph import Graph, TargetDefinition
from teamster.pipeline.options import DEFAULT_OPTIONS
from teamster.pipeline.plan.file_cache import FileCache, Unhashed
from teamster.pipeline.plan.software import TargetSoftware
from teamster.store.index import Store
from teamster.store.lag import longest_lag
from teamster.store.pickling import Project
from teamster.store.reads import Reads, decode_reads
from teamster.store.records import Result, TargetRead, Value
from teamster.store.tracking import path_of
from teamster.store.value_files import Loader
from teamster.values.expected import Expectations


class SplitRequest(NamedTuple):
    """A stored result whose elements are needed, and which was stored without them."""

    target: str
    result: Result


def enough_to_load(request: Request) -> Request:
    """The part of a target's request that a task needs which only loads its value."""
    kept = ["memory"] if request.get("gpus") else ["memory", "pool"]  # it should not wait for a pool with GPUs
    return fixed_part(request, kept)


def fixed_part(request: Request, keys: Iterable[str]) -> Request:
    """Those of these keys that the request has, and that are not functions of a task's arguments."""
    return {key: request[key] for key in keys if key in request and not callable(request[key])}


class PlanContext:
    """Owns what outlasts a `Planner`: caches, and what this run has done. Only the run's thread uses it.

    The keys of results are unique across targets.
    """

    def __init__(self, graph: Graph, config: Config, store: Store, errors: str | None = None) -> None:
        self.graph = graph
        self.config = config
        self.store = store
        self.history = History(store.layout.history)
        self.project = Project.of_script(graph.root, graph.namespace)
        self.lag = longest_lag(one_machine=config.backend == "local")
        self.loader = Loader(store.layout, self.project, self.lag)
        self.fingerprinter = Fingerprinter(graph.root, graph.track)
        self.files = FileCache(store, self.project, hash_everything=config.backend == "local")
        self.software = TargetSoftware(graph.root, config, self.request)
        root = os.path.relpath(graph.root, store.layout.path)
        self.origin = os.fsencode(root), os.fsencode(graph.file.name if graph.file else "")
        """The `root` and the `file` of its manifests."""
        self._options = (
            DEFAULT_OPTIONS | dict(config.target_defaults) | graph.options | ({"errors": errors} if errors else {})
        )
        self._requests: dict[TargetDefinition, Request] = {}
        self._resources: dict[tuple[tuple[str, Any], ...], Resources] = {}
        self._code_of_names: dict[tuple[tuple[str, ...], int], bytes] = {}
        self.watched: dict[str, object] = {}
        self.built: set[bytes] = set()
        self.failed: dict[bytes, BaseException] = {}
        self.misread: dict[bytes, str] = {}
        """For each result that read something which has changed since, what that is."""
        self.needed: set[bytes] = set()
        """Results whose temporary files are gone, and wanted."""
        self.deleted: set[bytes] = set()
        """The temporary files that this run has deleted."""
        self.absent: dict[bytes, list[bytes]] = {}
        """For each branch that is tried without its deleted temporary files, their paths."""
        self.using_paths: set[str] = set()
        """Targets that were tried without their deleted temporary files, and turned out to need them."""
        self.splits: dict[bytes, SplitRequest | BaseException] = {}
        """Results that a worker should take apart, or why it could not."""
        self.split_targets = graph.split_targets()
        self.plan_again = False

    def options(self, definition: TargetDefinition) -> dict[str, Any]:
        if definition.picked_from is None:
            return self._options | definition.options
        whole = self.options(definition.picked_from)
        inherited = {"version": spellings.PICK_VERSION, "errors": whole["errors"], "storage": whole["storage"]}
        return DEFAULT_OPTIONS | inherited | definition.options

    def request(self, definition: TargetDefinition) -> Request:
        """All but the cluster's defaults. It is shared, so do not change it."""
        if definition not in self._requests:
            self._requests[definition] = self._layered_request(definition)
        return self._requests[definition]

    def full_request(self, definition: TargetDefinition) -> dict[str, Any]:
        """A new dict, with the cluster's defaults too."""
        return {**self.config.defaults, **self.request(definition)}

    def _layered_request(self, definition: TargetDefinition) -> Request:
        if definition.picked_from is not None:
            return enough_to_load(self.request(definition.picked_from))
        own = request_of(definition.function) if definition.function else {}
        return layered(self.graph.request, own, definition.request)

    def resources(self, request: Request) -> Resources:
        """Equal requests get the same object, since identity is quicker to compare than equality."""
        if "initializer" in request:  # they are all equal until they are pickled
            return Resources(**request)
        if (key := tuple(request.items())) not in self._resources:
            self._resources[key] = Resources(**request)
        return self._resources[key]

    def identity(self, value: Value) -> bytes:
        """What a value is to those who use it: its content, and the code of the classes in it."""
        if not value.names:
            return value.digest
        return combine(value.digest, self._code_of(value.names, value.revision))

    def code_read_by(self, read: TargetRead) -> bytes:
        """What its `code` would be now. Raises `Unhashed` if a job must tell."""
        is_followed = any(self.fingerprinter.named(name).parts for name in read.names)
        return self._code_of(read.names, revision=1) if is_followed else b""

    def _code_of(self, names: tuple[str, ...], revision: int) -> bytes:
        key = (names, revision)
        if key not in self._code_of_names:
            fingerprinter = self.fingerprinter if revision else self.released_fingerprinter
            fingerprints = [fingerprinter.named(name) for name in names]
            files = [self.digest_at(path_of(file, self.project)) for each in fingerprints for file in each.files]
            self._code_of_names[key] = combine([fingerprint.digest for fingerprint in fingerprints], files)
        return self._code_of_names[key]

    @cached_property
    def released_fingerprinter(self) -> Fingerprinter:
        return Fingerprinter(self.graph.root, self.graph.track, as_released=True, beside=self.fingerprinter)

    def expectations_of(self, names: Iterable[str]) -> Expectations:
        """Those of the classes and functions that stored values hold."""
        expectations = Expectations()
        for name in names:
            expectations |= self.fingerprinter.named(name).expectations
        return expectations

    def reads_in(self, value: Value) -> Reads:
        return decode_reads(self.loader.bytes_of(value) if value.place else value.data)

    def digest_at(self, path: bytes) -> bytes:
        if (found := self.files.current(path)) is None:
            raise Unhashed(path)
        return found.digest

    def in_project(self) -> AbstractContextManager[object]:
        """For the user's functions that the driver calls, so that paths mean to them what they mean to tasks."""
        return nullcontext() if os.path.samefile(".", self.project.root) else chdir(self.project.root)
