"""A pipeline together with its store, for the length of one run or one survey."""

from __future__ import annotations

import os
import time
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from teamster.fingerprint import Fingerprinter
from teamster.model.config import Config
from teamster.model.resources import Request, request_of
from teamster.pipeline.digests import combine
from teamster.pipeline.plan.file_cache import FileCache, Unhashed
from teamster.pipeline.targets import DEFAULT_OPTIONS, Target
from teamster.store.index import Store
from teamster.store.lag import longest_lag
from teamster.store.pickling import Project
from teamster.store.records import Value
from teamster.store.tracking import path_of
from teamster.store.value_files import Loader

if TYPE_CHECKING:
    from teamster.pipeline.definition import Pipeline
    from teamster.pipeline.plan.state import TargetState


@dataclass(slots=True)
class InFlightBranch:
    """A branch that is being built. A new walk points it to its own node."""

    node: TargetState
    position: int
    key: bytes
    asked: Any = None
    future: Any = None


class PlanContext:
    """What outlasts a walk: caches, and what this run has done. Keys are unique across targets."""

    def __init__(self, pipeline: Pipeline, config: Config, store: Store, errors: str | None = None) -> None:
        self.pipeline = pipeline
        self.began_ns = time.time_ns()
        self.config = config
        self.store = store
        self.project = Project.of_script(pipeline._root, pipeline._namespace)
        self.lag = longest_lag(one_machine=config.backend == "local")
        self.loader = Loader(store.layout, self.project, self.lag)
        self.fingerprinter = Fingerprinter(pipeline._root, pipeline._track)
        self.files = FileCache(store, self.project, hash_everything=config.backend == "local")
        root = os.path.relpath(pipeline._root, store.layout.path)
        self.origin = os.fsencode(root), os.fsencode(pipeline._file.name if pipeline._file else "")
        """What a manifest says of where its pipeline is."""
        self._options = DEFAULT_OPTIONS | pipeline._options | ({"errors": errors} if errors else {})
        self._code_of_names: dict[tuple[str, ...], bytes] = {}
        self.watched: dict[str, object] = {}
        self.built: set[bytes] = set()
        self.failed: dict[bytes, BaseException] = {}
        self.running: dict[bytes, InFlightBranch] = {}
        self.needed: set[bytes] = set()
        """Results whose temporary files are gone, and wanted."""
        self.splits: dict[bytes, TargetState | BaseException] = {}
        """Results that a worker should take apart, or why it could not."""
        self.walk_again = False

    def options(self, target: Target) -> dict[str, Any]:
        return self._options | target._options

    def request(self, target: Target) -> Request:
        """All but the cluster's defaults."""
        own = request_of(target._function) if target._function else {}
        return {**self.pipeline._request, **own, **target._request}

    def identity(self, value: Value) -> bytes:
        """What a value is to those who use it: its content, and the code of the classes in it."""
        if not value.names:
            return value.digest
        if value.names not in self._code_of_names:
            fingerprints = [self.fingerprinter.named(name) for name in value.names]
            files = [self.digest_at(path_of(file, self.project)) for each in fingerprints for file in each.files]
            self._code_of_names[value.names] = combine([fingerprint.digest for fingerprint in fingerprints], files)
        return combine(value.digest, self._code_of_names[value.names])

    def digest_at(self, path: bytes) -> bytes:
        if (found := self.files.current(path)) is None:
            raise Unhashed(path)
        return found.digest

    def in_project(self) -> AbstractContextManager[object]:
        """For the user's functions that the driver calls, so that paths mean to them what they mean to tasks."""
        return nullcontext() if os.path.samefile(".", self.project.root) else chdir(self.project.root)
