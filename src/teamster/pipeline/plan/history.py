"""What history knows a target and its branches by."""

from collections.abc import Iterable

from teamster.history.targets import Subject, TargetHistory
from teamster.pipeline import spellings
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.expansion import own_parts
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.store.records import TrackedFile, Value

_CODE_SIZE = 4


def history_of(target: TargetState) -> TargetHistory:
    """For a target that has a function. It need not be expanded."""
    parts = target.recipe.parts or own_parts(target, ArgumentHasher(target.context)).parts
    code = parts.get(spellings.CODE) or parts.get(spellings.VERSION, b"")
    return target.context.history.of(target.name, code[:_CODE_SIZE])


class BranchSubjects:
    """For one expanded target. The size of a branch's inputs is that of its files and of its stored arguments."""

    def __init__(self, target: TargetState) -> None:
        self._target = target
        self.history = history_of(target)
        sources = [placeholder.source for placeholder in target.definition.placeholders]
        whole = {source.name for source in sources if isinstance(source, TargetDefinition)}
        arguments = [upstream.argument_ref() for upstream in target.upstream if upstream.name in whole]
        self._shared_size = _size_of(arguments, target.files)

    def at(self, position: int) -> Subject:
        """For a branch whose inputs are there."""
        target = self._target
        elements = [source.argument_ref(source.element_for(position)) for source in target.sources]
        return self.with_inputs(position, elements, target.element_files(position))

    def with_inputs(self, position: int, elements: Iterable[ArgumentRef], files: Iterable[TrackedFile]) -> Subject:
        """The same, for a caller that has the branch's own inputs at hand."""
        return Subject(self.history, self._shared_size + _size_of(elements, files), self._target.branch_at(position))


def _size_of(arguments: Iterable[ArgumentRef], files: Iterable[TrackedFile] = ()) -> int:
    size = 0
    for file in files:
        size += file.size
    for argument in arguments:
        for value in argument.values:
            size += _stored_size(value)
        if argument.placeholders:
            size += _size_of(argument.placeholders.values())
    return size


def _stored_size(value: Value) -> int:
    if value.ranks:
        return sum(map(_stored_size, value.ranks))
    return value.place.size if value.place else len(value.data)
