"""Putting together what a slot needs to build a branch."""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from teamster.model.errors import TeamsterError
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.moved_inputs import describe_missing
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.calls import ArgumentRef, BranchSpec, TargetSpec
from teamster.pipeline.remote.seeds import seed_of
from teamster.store.layout import work_folder_name
from teamster.store.records import TrackedFile, Value
from teamster.values.expected import Expectations


class SpecFactory:
    """For one target."""

    def __init__(self, target: TargetState, split: bool) -> None:
        self._target = target
        self._context = target.context
        self._split = split
        self.by_driver = target.options["storage"] == "driver"
        self._work = target.context.store.layout.work_of(target.name)

    @cached_property
    def target_spec(self) -> TargetSpec:
        target, definition = self._target, self._target.definition
        upstream = {other.name: other for other in target.upstream}
        placeholders = {
            placeholder.index: upstream[placeholder.source.name].argument_ref()
            for placeholder in definition.placeholders
            if isinstance(placeholder.source, TargetDefinition)
        }
        arguments = ArgumentRef(
            [Value(b"", self._context.project.dumps((definition.args, definition.kwargs)))], placeholders=placeholders
        )
        return TargetSpec(
            target=target.name,
            arguments=self._for_slot(arguments),
            files=self._present(target.files),
            split=self._split,
            by_driver=self.by_driver,
            expectations=target.expectations | self._context.expectations_of(arguments.names()),
            track=tuple(self._context.graph.track),
            untracked=target.options["untracked"],
        )

    def branch_spec(self, position: int) -> BranchSpec:
        target = self._target
        elements = {
            source.placeholder.index: self._for_slot(source.argument_ref(source.element_for(position)))
            for source in target.sources
        }
        seed = seed_of(target.name, target.branch_at(position))
        files = self._present(target.element_files(position), position)
        branch_key = self._context.project.dumps(target.key_at(position)) if target.branched else b""
        spec = BranchSpec(target.result_keys[position], seed, elements, files, branch_key=branch_key)
        spec.absent = frozenset(self._context.absent.get(spec.key, ()))
        for element in elements.values():
            if names := element.names():
                spec.expectations = self._context.expectations_of(names) | (spec.expectations or Expectations())
        return spec

    def directory(self, key: bytes) -> str:
        return f"{self._work}/{work_folder_name(key)}"

    def _for_slot(self, argument_ref: ArgumentRef) -> ArgumentRef:
        if not self.by_driver:
            return argument_ref
        placeholders = argument_ref.placeholders and {
            index: self._for_slot(inner) for index, inner in argument_ref.placeholders.items()
        }
        return replace(
            argument_ref, values=[self.carried(value) for value in argument_ref.values], placeholders=placeholders
        )

    def carried(self, value: Value) -> Value:
        """The value with its bytes in it, for a job that does not read the store."""
        if value.ranks:
            return replace(value, ranks=tuple(map(self.carried, value.ranks)))
        return value if value.place is None else replace(value, data=self._context.loader.bytes_of(value), place=None)

    def _present(self, files: Sequence[TrackedFile], position: int | None = None) -> list[TrackedFile]:
        for file in files:
            if not file.digest:
                raise TeamsterError(describe_missing(self._target, position, file.path))
        return [self._context.files.freshest(file) for file in files]
