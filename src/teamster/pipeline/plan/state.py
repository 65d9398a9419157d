"""A target as one `Planner` sees it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from teamster.model.resources import Resources
from teamster.pipeline.digests import combine
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import AxisSource, BranchSet
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.store.reading import branch_name, find_branch
from teamster.store.records import Manifest, Recipe, Result, State, TrackedFile, branch_of, storable
from teamster.values.files import File

_MAX_ERRORS_KEPT = 1000


def describe_error(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(it cannot be printed)"
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


class TargetState:
    """Owns a target's branches and their states. Only the run's thread changes it.

    It is *expanded* once its branches are known, and *finished* once none of them waits or is outdated.
    """

    def __init__(self, definition: TargetDefinition, context: PlanContext, upstream: list[TargetState]) -> None:
        self.definition = definition
        self.name = definition.name
        self.context = context
        self.options = context.options(definition)
        self.upstream = upstream
        self.depth: int = max((target.depth + 1 for target in upstream), default=0)
        self.branched = bool(definition.axes())
        self.unmet = 0
        """How many more upstream targets must be expanded or finished before this one can be expanded."""
        self.await_expansion: list[TargetState] = []
        self.await_finish: list[TargetState] = []
        self.followers: list[tuple[TargetState, AxisSource]] = []

        self.expanded = False
        self.outcome: State | None = None
        """FAILED or BLOCKED, if it could not be expanded."""
        self.postponed = ""
        self.recipe_id = b""
        self.recipe = Recipe({})
        self.untracked: list[str] = []
        self.files: list[TrackedFile] = []
        """Those among the arguments that all branches share."""
        self.own_files: list[TrackedFile] = []
        """Of those, the ones that no target has passed on."""
        self.read_on_import: list[bytes] = []
        self.functions: list[object] = []
        """The script's functions and classes among the arguments."""
        self.listing: list[File] | None = None
        self.branches: BranchSet | None = None
        self.sources: list[AxisSource] = []
        self.streams: list[AxisSource] = []

        self.states = bytearray()
        self.result_keys: list[bytes] = []
        """What each branch is stored under. Empty until its inputs are known."""
        self.unsettled = 0
        self.built = 0
        self.notes: dict[int, str] = {}
        """Why a branch is outdated or waits, where comparing it with its last result would not tell."""
        self.errors: dict[int, BaseException] = {}
        self.todo: deque[int] = deque()
        self.in_flight = 0

    def expand(self, size: int) -> None:
        self.expanded = True
        self.states = bytearray(size)
        self.result_keys = [b""] * size
        self.unsettled = size

    @property
    def finished(self) -> bool:
        return self.outcome is not None or (self.expanded and not self.unsettled)

    @cached_property
    def usable(self) -> bool:
        """Whether a finished target has a value to pass on."""
        allowed = self.states.count(State.DONE) + (self.states.count(State.LEFT_OUT) if self.branched else 0)
        return self.outcome is None and allowed == len(self.states)

    @cached_property
    def results(self) -> dict[bytes, Result]:
        """All that the store has for this target, from any version."""
        return self.context.store.results(self.name)

    @cached_property
    def last_manifest(self) -> Manifest | None:
        return self.context.store.manifest(self.name)

    @cached_property
    def earlier(self) -> dict[bytes, Result]:
        """For each branch id, the result that the last run used, or else the newest."""
        last = self.last_manifest.keys if self.last_manifest else []
        ordered = sorted(self.results.values(), key=lambda result: result.built)
        return {branch_of(r.key): r for r in (*ordered, *(self.results[key] for key in last if key in self.results))}

    def result_at(self, position: int) -> Result:
        return self.results[self.result_keys[position]]

    def name_at(self, position: int) -> str:
        return self.name if self.branches is None else branch_name(self.name, self.branches.labels, position)

    def branch_at(self, position: int) -> bytes:
        return b"" if self.branches is None else self.branches.ids[position]

    def position_of(self, label: str) -> int:
        assert self.branches is not None
        return find_branch(self.name, label, self.branches.labels, len(self.branches), self.branches.keys is not None)

    def element_files(self, position: int) -> list[TrackedFile]:
        return [file for source in self.sources for file in source.files(source.element_for(position))]

    def named_files(self) -> Iterator[TrackedFile]:
        """Those that it was given by their paths, and not by a target."""
        yield from self.own_files
        for source in self.sources:
            yield from source.named_files()

    def _done(self) -> list[int]:
        return [position for position, state in enumerate(self.states) if state == State.DONE]

    def _done_keys(self) -> list[object] | None:
        if self.branches is None or self.branches.keys is None:
            return None
        return [self.branches.keys[position] for position in self._done()]

    @cached_property
    def identity(self) -> bytes:
        """Of a finished target's whole value."""
        parts = [self.context.identity(self.result_at(position).value) for position in self._done()]
        if not self.branched:
            return parts[0]
        hasher = ArgumentHasher(self.context)  # keys, too, may be files or instances of the project's classes
        keys = hasher.digest(self._done_keys())
        hasher.check_complete()
        return combine(b"".join(parts), keys)

    @cached_property
    def outputs(self) -> list[TrackedFile]:
        if self.listing is not None:
            return self.files
        return [file for position in self._done() for file in self.result_at(position).value.files]

    def argument_ref(self) -> ArgumentRef:
        values = [self.result_at(position).value for position in self._done()]
        if (keys := self._done_keys()) is not None:
            return ArgumentRef(values, "dict", self.context.project.dumps(keys))
        return ArgumentRef(values, "list" if self.branched else "one")

    def manifest(self) -> Manifest | None:
        """None if the last one says more."""
        last = self.last_manifest
        if self.outcome is State.FAILED:
            keys, states = (last.keys, last.states) if last else ([], b"")
            return Manifest(*self.context.origin, keys, states, failure=describe_error(self.errors[0]))
        progressed = self.built or self.errors or (last is None and State.DONE in self.states)
        if not self.expanded or not (progressed or (self.finished and self.usable)):
            return None
        return self.current_manifest()

    def current_manifest(self) -> Manifest:
        context, branches = self.context, BranchSet([]) if self.branches is None else self.branches
        errors = {position: describe_error(self.errors[position]) for position in list(self.errors)[:_MAX_ERRORS_KEPT]}
        labels = None if branches.labels is None else list(branches.labels)
        dict_keys = None if branches.keys is None else context.project.dumps(branches.keys)
        states = bytes(self.states)
        return Manifest(*context.origin, self.result_keys, states, self.branched, labels, dict_keys, errors or None)


@dataclass(slots=True)
class InFlightBranch:
    """A branch that is being built. A new `Planner` points it to its own `TargetState`."""

    target: TargetState
    position: int
    key: bytes
    asked: Resources | None = None
