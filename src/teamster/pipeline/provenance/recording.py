"""The driver's part in a result's provenance: the run, the target, and what each branch takes."""

import os
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from teamster.model.resources import Resources
from teamster.model.version import VERSION
from teamster.pipeline.graph import Placeholder, TargetDefinition, substitute
from teamster.pipeline.plan.branching import AxisSource
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.provenance.describing import Describer, describe_parameters, known_secrets, mark_of, setup_of
from teamster.pipeline.provenance.git import git_state
from teamster.pipeline.remote.calls import ProvenanceSpec
from teamster.store.provenance import Argument, AxisRecord, Element, RunProvenance, TargetRecord, link_to
from teamster.store.records import State, branch_of, encode, storable
from teamster.tasks.client import TaskClient
from teamster.values import overrides
from teamster.values.project import is_installed
from teamster.values.redaction import HIDDEN, Redactor, secrets_in

_ASKED = ("cores", "memory", "gpus", "duration", "timeout", "ranks", "tags", "pool")


class RunRecorder:
    """Owns what the results of one run share. It runs in the thread that called `run`, once something is built."""

    def __init__(self, context: PlanContext, client: TaskClient) -> None:
        self._context = context
        self._client = client

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor(known_secrets(self._client.pools.values()))

    @cached_property
    def id(self) -> bytes:
        client, graph = self._client, self._context.graph
        applies_pools = not client.backend.one_job
        pools = {name: pool for name, pool in client.pools.items() if applies_pools and (pool.setup or pool.env)}
        commit, dirty = graph.git_at_launch or git_state(graph.root, graph.file)
        record = RunProvenance(
            name=client.folder.name,
            teamster=VERSION,
            backend=client.backend.name,
            commit=commit,
            dirty=dirty,
            parameters=describe_parameters(self.redactor),
            pools={name: setup_of(pool, self.redactor) for name, pool in pools.items()},
            applies_pools=applies_pools,
            search_path=[storable(folder) for folder in map(str, sys.path) if is_installed(os.path.join(folder, ""))],
        )
        return self._context.store.share(encode(record))


class TargetRecorder:
    """Stores what the branches of one target share, and describes each branch to the slot that builds it."""

    def __init__(self, target: TargetState, run: RunRecorder) -> None:
        self._target = target
        self._upstream = {upstream.name: upstream for upstream in target.upstream}
        self._run_id = run.id
        arguments = target.definition.named_arguments()
        software = target.context.software.request(target.definition)
        own_secrets = secrets_in(arguments) | secrets_in(dict(software.env if software else ()))
        self._redactor = Redactor(run.redactor.secrets | own_secrets) if own_secrets else run.redactor
        self._describer = Describer(self._redactor)
        # A slot knows its variables and its arguments, but a parameter may reach it without its name.
        self._secrets = tuple(sorted(secrets_in(overrides.state.values)))
        self._asked: Resources | None = None
        self._encoded_asked = b""
        self._whole_links: dict[str, bytes] = {}
        self._literals: dict[AxisSource, list[Any]] = {}
        self._axes = {source: self._axis(source) for source in target.sources}
        self._id = target.context.store.share(encode(self._record(arguments)))

    def spec(self, position: int, asked: Resources) -> ProvenanceSpec:
        if asked is not self._asked:
            self._asked, self._encoded_asked = asked, encode(_plain_request(asked))
        elements = tuple([self._element(source, axis, position) for source, axis in self._axes.items()])
        return ProvenanceSpec(self._run_id, self._id, self._encoded_asked, elements, self._secrets)

    def _record(self, arguments: dict[str, Any]) -> TargetRecord:
        target, function = self._target, self._target.definition.function
        version, files = target.options["version"], list(target.own_files)
        for name in sorted(target.definition.needed_whole()):
            if self._upstream[name].listing is not None:
                files += self._upstream[name].files
        return TargetRecord(
            function=self._describer.text(function),
            code=target.recipe.code,
            version="" if version is None else storable(str(version)),
            arguments={name: self._argument(value, name) for name, value in arguments.items()},
            axes=list(self._axes.values()),
            files=list(dict.fromkeys((file.path, file.digest) for file in files)),
            software=self._software(),
        )

    def _software(self) -> dict[str, Any]:
        record = self._target.context.software.record(self._target.definition)
        if record is None:
            return {}
        env = {name: HIDDEN if value is None else self._redactor.text(value) for name, value in record.env.items()}
        return dict(to_builtins(replace(record, env=env)))

    def _argument(self, value: object, name: str) -> Argument:
        links: dict[str, bytes] = {}

        def note(part: object) -> object:
            if type(part) is Placeholder:
                for definition in _taken_whole(part):
                    upstream = self._upstream[definition.name]
                    if upstream.listing is None:  # else its files are among the inputs
                        links[upstream.name] = self._whole(upstream)
            return part

        if self._upstream:
            substitute(value, note)
        return Argument(self._describer.text(value, name), links or None)

    def _whole(self, upstream: TargetState) -> bytes:
        if upstream.name not in self._whole_links:
            self._whole_links[upstream.name] = _links(upstream, upstream.positions())
        return self._whole_links[upstream.name]

    def _axis(self, source: AxisSource) -> AxisRecord:
        axis, target = source.placeholder.source, self._target
        over, mark = axis.over, mark_of(source.placeholder)
        if isinstance(over, TargetDefinition) and over.function is not None:
            return AxisRecord(source.argument, mark, over.name, is_part=axis.flattened or not over.axes())
        if axis.by is None:
            elements = self._upstream[over.name].listing if isinstance(over, TargetDefinition) else over
            self._literals[source] = list(elements.values() if isinstance(elements, dict) else elements or ())
        assert target.branches is not None
        if not axis.placeholders and (axis.crossed or len(source.branches) < len(target.branches)):
            texts = [self._text(source, element) for element in range(len(source.branches))]
            return AxisRecord(source.argument, mark, texts=texts)
        return AxisRecord(source.argument, mark)

    def _element(self, source: AxisSource, axis: AxisRecord, position: int) -> Element:
        element = source.element_for(position)
        if axis.texts is not None:
            return element
        if source.streams_from:
            upstream, positions = self._upstream[source.streams_from], list(source.upstream_positions(element))
            if source.placeholder.source.by is None and not axis.is_part:
                result = upstream.result_at(positions[0])
                if not result.value.names and branch_of(result.key) == self._target.branch_at(position):
                    return None
            return Argument(links={upstream.name: _links(upstream, dict.fromkeys(positions))})
        if axis.upstream:  # the target's own record links to the value that was taken apart
            return ""
        if source.placeholder.source.placeholders:
            return self._argument(self._literals[source][element], source.argument) if source in self._literals else ""
        return self._text(source, element)

    def _text(self, source: AxisSource, element: int) -> str:
        value = self._literals[source][element] if source in self._literals else source.load(element)
        return self._describer.text(value, source.argument)


def _taken_whole(placeholder: Placeholder) -> list[TargetDefinition]:
    """The targets behind a placeholder that all branches depend on alike."""
    source = placeholder.source
    if isinstance(source, TargetDefinition):
        return [source]
    if isinstance(source.over, TargetDefinition):
        return [] if source.over.axes() else [source.over]
    return [] if source.by is None else [inner.source for inner in source.placeholders]


def _links(target: TargetState, positions: Iterable[int]) -> bytes:
    return b"".join([link_to(target.result_at(at)) for at in positions if target.states[at] == State.DONE])


def _plain_request(asked: Resources) -> dict[str, Any]:
    request = {key: getattr(asked, key) for key in _ASKED}
    request |= {"gpus": str(asked.gpus) if asked.gpus else None, "tags": dict(asked.tags)}
    return {key: value for key, value in request.items() if value}
