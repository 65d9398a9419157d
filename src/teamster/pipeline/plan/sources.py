"""The kinds of things that a `tm.each` or `tm.cross` can run over."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from teamster.model.errors import TeamsterError
from teamster.pipeline.digests import combine, id_of, labels_of_elements, labels_of_keys
from teamster.pipeline.graph import Placeholder, substitute
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branch_sets import BranchSet
from teamster.pipeline.plan.branching import AxisSource, SkipCause
from teamster.pipeline.plan.context import PlanContext, SplitRequest
from teamster.pipeline.plan.file_cache import Postponed
from teamster.pipeline.plan.state import TargetState, first_skip
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.store.records import BRANCH_SIZE, DIGEST_SIZE, Elements, State, TrackedFile, Value


class LiteralSource(AxisSource):
    """A list or dict in the pipeline itself. Targets may be among its elements."""

    def __init__(
        self,
        over: list[Any] | dict[Any, Any],
        context: PlanContext,
        hasher: ArgumentHasher,
        targets: dict[str, TargetState],
        crossed: bool,
    ) -> None:
        project = context.project
        self._context = context
        self._targets = targets
        self._crossed = crossed
        self._elements = list(over.values()) if isinstance(over, dict) else over
        self._identities = bytearray()
        self._files: dict[int, list[TrackedFile]] = {}
        self._placeholders: dict[int, list[Placeholder]] = {}
        self._pickles: dict[int, bytes] = {}
        self._skips: dict[int, SkipCause] = {}
        ids = []
        for index, element in enumerate(self._elements):
            identity = hasher.digest(element)
            if hasher.files or hasher.placeholders or hasher.code:
                if hasher.files:
                    self._files[index], hasher.files = hasher.files, []
                if hasher.placeholders:
                    self._placeholders[index], hasher.placeholders = hasher.placeholders, []
                    inside = [targets[placeholder.source.name] for placeholder in self._placeholders[index]]
                    identity = combine(identity, [target.identity for target in inside])
                    if cause := first_skip(inside):
                        self._skips[index] = cause
                ids.append(id_of(element, project))
            else:
                ids.append(identity[:BRANCH_SIZE])
            self._identities += identity
        if isinstance(over, dict):
            self.branches = BranchSet([id_of(key, project) for key in over], labels_of_keys(over, project), list(over))
        else:
            self.branches = BranchSet(ids, labels_of_elements(over, project))

    def identity(self, element: int) -> bytes:
        return bytes(self._identities[element * DIGEST_SIZE : (element + 1) * DIGEST_SIZE])

    def argument_ref(self, element: int) -> ArgumentRef:
        placeholders = {
            placeholder.index: self._targets[placeholder.source.name].argument_ref()
            for placeholder in self._placeholders.get(element, ())
        }
        data = self._pickles.get(element) or self._context.project.dumps(self._elements[element])
        if self._crossed:
            self._pickles[element] = data
        return ArgumentRef([Value(b"", data)], placeholders=placeholders or None)

    def files(self, element: int) -> Sequence[TrackedFile]:
        inner = [
            file
            for placeholder in self._placeholders.get(element, ())
            for file in self._targets[placeholder.source.name].outputs
        ]
        return self._files.get(element, []) + inner

    def named_files(self) -> Iterator[TrackedFile]:
        return itertools.chain.from_iterable(self._files.values())

    def load(self, element: int) -> Any:
        def fill(part: object) -> object:
            return (
                self._targets[part.source.name].argument_ref().load(self._context.loader)
                if type(part) is Placeholder
                else part
            )

        return substitute(self._elements[element], fill)

    def describe(self, element: int) -> str:
        return f"its element of argument `{self.argument}`"

    @property
    def always_ready(self) -> bool:
        return not self._skips

    def state(self, element: int) -> int:
        return State.SKIPPED if element in self._skips else State.DONE

    def skip_cause(self, element: int) -> SkipCause:
        return self._skips[element]


class StoredSource(AxisSource):
    """Elements that are in the store."""

    def __init__(self, target: TargetState, context: PlanContext) -> None:
        self.target = target
        self._context = context

    @abstractmethod
    def value(self, element: int) -> Value: ...

    def identity(self, element: int) -> bytes:
        return self._context.identity(self.value(element))

    def argument_ref(self, element: int) -> ArgumentRef:
        return ArgumentRef([self.value(element)])

    def files(self, element: int) -> Sequence[TrackedFile]:
        return self.value(element).files

    def load(self, element: int) -> Any:
        return self._context.loader.load(self.value(element))


class ElementSource(StoredSource):
    """The elements of an unbranched target's value."""

    def __init__(self, target: TargetState, context: PlanContext, elements: Elements) -> None:
        super().__init__(target, context)
        self._values = elements.values
        keys = None if elements.keys is None else context.project.loads(elements.keys)
        self.branches = BranchSet(elements.ids, elements.labels, keys)

    def value(self, element: int) -> Value:
        return self._values[element]

    def describe(self, element: int) -> str:
        return f"its element of `{self.target.name}`"


class BranchSource(StoredSource):
    """The branches of another target, which end one by one."""

    def __init__(self, target: TargetState, context: PlanContext) -> None:
        super().__init__(target, context)
        assert target.branches is not None
        self.branches = target.branches
        self.streams_from = target.name

    def value(self, element: int) -> Value:
        return self.target.result_at(element).value

    def describe(self, element: int) -> str:
        return f"`{self.target.name_at(element)}`"

    def state(self, element: int) -> int:
        return self.target.states[element]

    def update(self, upstream_position: int) -> Iterable[int]:
        return (upstream_position,)

    def upstream_positions(self, element: int) -> Iterable[int]:
        return (element,)

    def skip_cause(self, element: int) -> SkipCause:
        return self.target.skips[element]


def elements_of(target: TargetState, position: int, mark: str) -> Elements:
    """The elements of a built branch's value. Raises `Postponed` if it was stored without them."""
    context, result, name = target.context, target.result_at(position), target.name_at(position)
    if ranks := result.value.ranks:
        return Elements(ranks, tuple([id_of(rank, context.project) for rank in range(len(ranks))]))
    if result.elements is None:
        request = context.splits.setdefault(result.key, SplitRequest(target.name, result))
        if isinstance(request, BaseException):
            raise request
        raise Postponed(f"a job will have to take `{name}` apart into its elements")
    if result.elements.refusal:
        raise TeamsterError(f"{mark} over the value of `{name}`: {result.elements.refusal}")
    return result.elements
