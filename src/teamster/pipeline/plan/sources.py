"""The kinds of things that a `tm.each` or `tm.cross` can run over."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from teamster.pipeline.digests import combine, id_of, labels_of_elements, labels_of_keys
from teamster.pipeline.graph import substitute
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import AxisSource, BranchSet
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.calls import ArgumentRef, Placeholder
from teamster.store.records import BRANCH_SIZE, DIGEST_SIZE, Elements, TrackedFile, Value


class LiteralSource(AxisSource):
    """A list or dict in the pipeline itself. Targets may be among its elements."""

    def __init__(
        self,
        over: list[Any] | dict[Any, Any],
        context: PlanContext,
        hasher: ArgumentHasher,
        targets: dict[str, TargetState],
    ) -> None:
        project = context.project
        self._context = context
        self._targets = targets
        self._elements = list(over.values()) if isinstance(over, dict) else over
        self._identities = bytearray()
        self._files: dict[int, list[TrackedFile]] = {}
        self._placeholders: dict[int, list[Placeholder]] = {}
        self._pickles: dict[int, bytes] = {}
        ids = []
        for index, element in enumerate(self._elements):
            identity = hasher.digest(element)
            if hasher.files or hasher.placeholders or hasher.code:
                if hasher.files:
                    self._files[index], hasher.files = hasher.files, []
                if hasher.placeholders:
                    self._placeholders[index], hasher.placeholders = hasher.placeholders, []
                    identity = combine(
                        identity,
                        [targets[placeholder.source.name].identity for placeholder in self._placeholders[index]],
                    )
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
        if self.placeholder.source.crossed:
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
