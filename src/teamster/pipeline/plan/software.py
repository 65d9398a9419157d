"""The software of a pipeline's targets: its part in their fingerprints, and what their jobs are told."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.resources import Request, layered
from teamster.model.software import Software, SoftwareRequest, software_in
from teamster.pipeline import spellings
from teamster.pipeline.digests import combine
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.file_cache import Postponed
from teamster.software.containers import binds_for
from teamster.software.preparation import Contents, Preparation
from teamster.software.record import SoftwareRecord, is_secret_variable
from teamster.store.records import TrackedFile, storable


class TargetSoftware:
    """Owns what one run or dry run has found out about software. Only the run's thread uses it.

    It builds and pulls nothing until `allow_building` is called. Its methods raise `ConfigError` for software that is
    missing or broken.
    """

    def __init__(self, root: Path, config: Config, request_of: Callable[[TargetDefinition], Request]) -> None:
        self._root, self._config, self._request_of = root, config, request_of
        self._say: Callable[[str], None] | None = None
        self._requests: dict[str, SoftwareRequest | None] = {}
        self._preparations: dict[SoftwareRequest, Preparation] = {}
        self._contents: dict[SoftwareRequest, Contents | ConfigError] = {}
        self._ready: dict[SoftwareRequest, Software | ConfigError] = {}

    def allow_building(self, say: Callable[[str], None]) -> None:
        """Call it before anything else. `say` is told of each build and pull."""
        self._say = say

    def request(self, definition: TargetDefinition) -> SoftwareRequest | None:
        if definition.function is None or definition.picked_from is not None:
            return None
        if definition.name not in self._requests:  # this is asked for each branch
            self._requests[definition.name] = software_in(layered(self._config.defaults, self._request_of(definition)))
        return self._requests[definition.name]

    def parts(self, definition: TargetDefinition) -> dict[str, bytes]:
        """For its recipe, as far as they are known. No path counts, so that they are the same on another machine."""
        if (request := self.request(definition)) is None:
            return {}
        contents = self._contents_of(request)
        parts = {spellings.package_label(name): combine(each) for name, each in sorted(contents.packages.items())}
        # Teamster has to follow the driver's version, which is in no fingerprint.
        parts.pop(spellings.package_label("teamster"), None)
        if contents.image_digest:
            parts[spellings.CONTAINER] = combine(contents.image_digest)
        if request.modules:
            parts[spellings.MODULES] = combine(request.modules)
        if contents.interpreter:
            parts[spellings.PYTHON] = combine(contents.interpreter)
        for name, value in sorted((contents.variables | dict(request.env)).items()):
            parts[spellings.variable_label(name)] = _digest_of_variable(name, value, str(self._root))
        return parts

    def check_known(self, definition: TargetDefinition) -> None:
        """Raise `Postponed` if `parts` lacks something."""
        request = self.request(definition)
        if request and (unknown := self._contents_of(request).unknown):
            raise Postponed(unknown)

    def ready(self, definition: TargetDefinition) -> Software | None:
        """What a job needs for the target."""
        if (request := self.request(definition)) is None:
            return None
        if request not in self._ready:
            stamps = tuple(self._contents_of(request).stamps.items())
            digest = combine(self.parts(definition)).hex()
            try:
                self._ready[request] = replace(self._preparation(request).software, stamps=stamps, digest=digest)
            except ConfigError as error:
                self._ready[request] = error
        if isinstance(software := self._ready[request], ConfigError):
            raise ConfigError(str(software))
        return software

    def with_inputs(self, software: Software, files: Iterable[TrackedFile]) -> Software:
        """The same, with a container that sees these files too."""
        if software.container is None:
            return software
        bound = software.container.binds
        wanted = binds_for(os.path.join(self._root, os.fsdecode(file.path)) for file in files)
        more = sorted(path for path in wanted if not any(Path(path).is_relative_to(each) for each in bound))
        return replace(software, container=replace(software.container, binds=(*bound, *more)))

    def record(self, definition: TargetDefinition) -> SoftwareRecord | None:
        if (request := self.request(definition)) is None:
            return None
        contents, shown = self._contents_of(request), self._preparation(request).shown
        return SoftwareRecord(
            conda=shown(request.conda),
            container=shown(request.container),
            image_digest=contents.image_digest,
            modules=request.modules,
            env={name: None if is_secret_variable(name, value) else storable(value) for name, value in request.env},
            python=shown(request.python),
            packages=contents.packages,
        )

    def _preparation(self, request: SoftwareRequest) -> Preparation:
        if request not in self._preparations:
            self._preparations[request] = Preparation(request, self._root, self._config, self._say or (lambda _: None))
        return self._preparations[request]

    def _contents_of(self, request: SoftwareRequest) -> Contents:
        if request not in self._contents:
            try:
                self._contents[request] = self._preparation(request).contents(may_build=self._say is not None)
            except ConfigError as error:
                self._contents[request] = error
        if isinstance(contents := self._contents[request], ConfigError):
            raise ConfigError(str(contents))
        return contents


@cache
def _digest_of_variable(name: str, value: str, root: str) -> bytes:
    portable = os.fsencode(re.sub(rf"(?<![^\s:=,]){re.escape(root)}(?![^\s/:,])", "\0", value))
    if is_secret_variable(name, value):  # a slow hash, so that a reader of the store cannot simply try many values
        return hashlib.pbkdf2_hmac("sha256", portable, name.encode(), 100_000, 16)
    return combine(portable)
