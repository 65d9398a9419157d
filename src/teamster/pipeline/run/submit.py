"""Submits branches to the cluster, and the helper tasks that hash large files or take values apart."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from teamster.model.errors import NoPoolFits, TeamsterError
from teamster.model.initializer import Initializer
from teamster.model.resources import Resources, name_of
from teamster.pipeline.digests import combine
from teamster.pipeline.plan.context import PlanContext, enough_to_load, fixed_part
from teamster.pipeline.plan.history import BranchSubjects
from teamster.pipeline.plan.state import InFlightBranch, TargetState
from teamster.pipeline.provenance.recording import RunRecorder, TargetRecorder
from teamster.pipeline.remote.build import Builder, hash_file
from teamster.pipeline.run.checkpoints import old_checkpoint_warning
from teamster.pipeline.run.kinds import TargetKinds
from teamster.pipeline.run.progress import Reporter
from teamster.pipeline.run.resources import BranchResources, describe_raised_request
from teamster.pipeline.run.specs import SpecFactory
from teamster.protocol.messages import CallInfo
from teamster.store.pickling import Project, classes_reached_by
from teamster.store.records import Result, encode
from teamster.tasks.client import Code, TaskClient, TaskHandle

OnDone = Callable[[TaskHandle[Any]], None]


@dataclass
class _PreparedTarget:
    """What is worked out once for all branches of a target."""

    target: TargetState
    specs: SpecFactory
    requests: BranchResources
    code: Code
    provenance: TargetRecorder
    initializer: Initializer | None
    subjects: BranchSubjects
    kind: str | None


class BranchSubmitter:
    """Owns what is prepared for the targets that are being built. It runs in the thread that called `run`."""

    def __init__(self, context: PlanContext, client: TaskClient, reporter: Reporter) -> None:
        self._context = context
        self._client = client
        self._reporter = reporter
        self._prepared: dict[str, _PreparedTarget | tuple[TargetState, Exception]] = {}
        self._builders: dict[tuple[int, object], Builder] = {}
        self._run_recorder = RunRecorder(context, client)
        self._fitting: set[Resources] = set()
        self._codes: dict[int, Code] = {}

    def placement_error(self, target: TargetState) -> NoPoolFits | None:
        """For a target whose request does not depend on its arguments."""
        request = self._context.full_request(target.definition)
        if any(map(callable, request.values())):
            return None
        return self._placement_error(self._context.resources(request), target.name)

    def build(self, branch: InFlightBranch, on_done: OnDone) -> TaskHandle[Any]:
        target, position, key = branch.target, branch.position, branch.key
        prepared = self._prepared_for(target)
        call = prepared.specs.branch_spec(position)
        if not target.branched:
            call.target_spec = prepared.specs.target_spec
        name = target.name_at(position)
        branch.asked = prepared.requests.asked_by(position)
        resources = prepared.requests.remembered(position, branch.asked)
        if resources is not branch.asked:
            if self._placement_error(resources, name):
                resources = branch.asked
            else:
                self._reporter.say(target.name, describe_raised_request(name, branch.asked, resources))
        if software := self._context.software.ready(target.definition):
            inputs = [*target.files, *call.files]
            resources = replace(resources, software=self._context.software.with_inputs(software, inputs))
        if prepared.initializer or resources.initializer:
            resources = replace(resources, initializer=prepared.initializer)
        call.provenance = prepared.provenance.spec(position, branch.asked)
        call.checkpoint = prepared.requests.checkpoint_of(position)
        call.in_gang = resources.ranks is not None
        # A call that replaces a result must not be mistaken for the one that made it.
        replaced = target.results.get(key)
        if replaced and (change := self._context.misread.pop(key, None)):
            # Its checkpoints come from the old content. Those of the new build must outlast an interruption.
            shutil.rmtree(prepared.specs.directory(key), ignore_errors=True)
            self._context.store.add(target.name, structs.replace(replaced, spoiled=change, reads=(), targets_read=()))
        durable = combine(key, replaced and replaced.built).hex()
        if call.checkpoint and (warning := old_checkpoint_warning(self._context, call.checkpoint, durable)):
            self._reporter.warned(target.name, name, warning)
        directory, stops = prepared.specs.directory(key), target.options["errors"] == "stop"
        info = CallInfo(
            target.name, name, durable, call.seed, directory, target.depth, call.checkpoint, prepared.kind, stops
        )
        subject = prepared.subjects.with_inputs(position, call.elements.values(), call.files)
        return self._client.submit(prepared.code, (encode(call),), resources, info, on_done, subject)

    def forget(self, target: TargetState) -> None:
        prepared = self._prepared.pop(target.name, None)
        if isinstance(prepared, _PreparedTarget) and target.expanded:
            prepared.subjects.history.note_branches(len(target.positions()))

    def hash(self, path: bytes, on_done: OnDone) -> TaskHandle[Any]:
        resources = Resources(**fixed_part(self._client.config.defaults, ["pool", "memory"]))
        return self._client.submit(self._hash_code, (path,), resources, CallInfo("hashing files"), on_done=on_done)

    def split(self, target: TargetState, result: Result, on_done: OnDone) -> TaskHandle[Any]:
        specs = SpecFactory(target, split=True)
        if specs.by_driver:
            result = structs.replace(result, value=specs.carried(result.value))
        request = self._context.full_request(target.definition)
        resources = Resources(**enough_to_load(request))
        if (need := self._context.store.needs(target.name).get(b"")) and (need.memory or 0) > (resources.memory or 0):
            resources = replace(resources, memory=need.memory)
        if request.get("python"):  # only that interpreter may have the value's classes
            resources = replace(resources, software=self._context.software.ready(target.definition))
        code = self._client.prepare(self._builder(target).split)
        arguments = (encode(result), specs.by_driver)
        return self._client.submit(code, arguments, resources, CallInfo(f"{target.name} elements"), on_done=on_done)

    @functools.cached_property
    def _kinds(self) -> TargetKinds:
        return TargetKinds(self._context.graph.targets.values())

    @functools.cached_property
    def _hash_code(self) -> Code:
        return self._client.prepare(functools.partial(hash_file, Project(self._context.project.root)))

    def _placement_error(self, resources: Resources, name: str) -> NoPoolFits | None:
        if resources not in self._fitting:
            try:
                self._client.check(resources, f"`{name}`")
            except NoPoolFits as error:
                return error
            self._fitting.add(resources)
        return None

    def _prepared_for(self, target: TargetState) -> _PreparedTarget:
        prepared = self._prepared.get(target.name)
        if (
            prepared is None
            or (prepared.target if isinstance(prepared, _PreparedTarget) else prepared[0]) is not target
        ):
            try:
                prepared = self._prepare(target)
            except Exception as error:
                prepared = target, error
            self._prepared[target.name] = prepared
        if not isinstance(prepared, _PreparedTarget):
            raise prepared[1].with_traceback(None)
        return prepared

    def _prepare(self, target: TargetState) -> _PreparedTarget:
        specs = SpecFactory(target, split=target.name in self._context.split_targets)
        requests = BranchResources(target)
        initializer = self._pickled_initializer(target)
        builder = self._builder(target)
        provenance = TargetRecorder(target, self._run_recorder)
        subjects = BranchSubjects(target)
        if target.branched or target.functions:
            own = replace(
                builder, target_spec=encode(specs.target_spec) if target.branched else b"", companions=target.functions
            )
            code = self._client.prepare(own, isolated=not target.branched)
        elif id(builder) in self._codes:
            code = self._codes[id(builder)]
        else:
            # What one target does to the script's globals must not reach the next one in its batch.
            code = self._codes[id(builder)] = self._client.prepare(builder, isolated=True)
        return _PreparedTarget(target, specs, requests, code, provenance, initializer, subjects, self._kinds.of(target))

    def _pickled_initializer(self, target: TargetState) -> Initializer | None:
        request = self._context.full_request(target.definition)
        if "initializer" not in request or target.definition.picked_from is not None:
            return None
        return self._client.driver.packer.initializer(request["initializer"])

    def _builder(self, target: TargetState) -> Builder:
        context, function, format = self._context, target.definition.function, target.options["format"]
        assert function is not None
        if (id(function), format) not in self._builders:
            try:
                project = context.project.with_classes(classes_reached_by((function, format)))
            except Exception as error:
                raise TeamsterError(
                    f"{name_of(function)}() cannot be sent to a job: {error}. Make what it uses inside the function"
                ) from error
            builder = Builder(context.store.layout, project, context.store.token, context.lag, function, format)
            self._builders[id(function), format] = builder
        return self._builders[id(function), format]
