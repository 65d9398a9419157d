"""A target during one walk of the graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import cached_property

from teamster.pipeline.digests import combine
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import AxisSource, BranchSet, BranchSource, LiteralSource
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.pipeline.targets import BranchAxis, Target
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
    """It is *open* once its branches are known, and *finished* once none of them waits or is outdated."""

    def __init__(self, target: Target, session: PlanContext, upstream: list[TargetState]) -> None:
        self.target = target
        self.name = target.name
        self.session = session
        self.options = session.options(target)
        self.upstream = upstream
        self.depth: int = max((node.depth + 1 for node in upstream), default=0)
        self.branched = any(isinstance(hole.source, BranchAxis) for hole in target._holes)
        self.unmet = 0
        """How many more upstream targets must open or finish before this one can open."""
        self.await_opening: list[TargetState] = []
        self.await_finish: list[TargetState] = []
        self.followers: list[tuple[TargetState, BranchSource]] = []

        self.opened = False
        self.verdict: State | None = None
        """FAILED or BLOCKED, if it could not open."""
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
        self.shape: BranchSet | None = None
        self.sources: list[AxisSource] = []
        self.streams: list[BranchSource] = []

        self.states = bytearray()
        self.keys: list[bytes] = []
        self.unsettled = 0
        self.built = 0
        self.notes: dict[int, str] = {}
        """Why a branch is outdated or waits, where comparing it with its last result would not tell."""
        self.errors: dict[int, BaseException] = {}
        self.todo: deque[int] = deque()
        self.in_flight = 0

    def open(self, size: int) -> None:
        self.opened = True
        self.states = bytearray(size)
        self.keys = [b""] * size
        self.unsettled = size

    @property
    def finished(self) -> bool:
        return self.verdict is not None or (self.opened and not self.unsettled)

    @cached_property
    def usable(self) -> bool:
        """Whether a finished target has a value to pass on."""
        allowed = self.states.count(State.DONE) + (self.states.count(State.LEFT_OUT) if self.branched else 0)
        return self.verdict is None and allowed == len(self.states)

    @cached_property
    def results(self) -> dict[bytes, Result]:
        """All that the store has for this target, from any version."""
        return self.session.store.results(self.name)

    @cached_property
    def last_manifest(self) -> Manifest | None:
        return self.session.store.manifest(self.name)

    @cached_property
    def earlier(self) -> dict[bytes, Result]:
        """For each branch id, the result that the last run used, or else the newest."""
        last = self.last_manifest.keys if self.last_manifest else []
        ordered = sorted(self.results.values(), key=lambda result: result.built)
        return {branch_of(r.key): r for r in (*ordered, *(self.results[key] for key in last if key in self.results))}

    def result_at(self, position: int) -> Result:
        return self.results[self.keys[position]]

    def name_at(self, position: int) -> str:
        return self.name if self.shape is None else branch_name(self.name, self.shape.labels, position)

    def branch_at(self, position: int) -> bytes:
        return b"" if self.shape is None else self.shape.ids[position]

    def position_of(self, label: str) -> int:
        assert self.shape is not None
        return find_branch(self.name, label, self.shape.labels, len(self.shape), self.shape.keys is not None)

    def element_files(self, position: int) -> list[TrackedFile]:
        return [file for source in self.sources for file in source.files(source.element_for(position))]

    def named_files(self) -> Iterator[TrackedFile]:
        """Those that it was given by their paths, and not by a target."""
        yield from self.own_files
        for source in self.sources:
            if isinstance(source, LiteralSource):
                yield from source.named_files()

    def _done(self) -> list[int]:
        return [position for position, state in enumerate(self.states) if state == State.DONE]

    def _done_keys(self) -> list[object] | None:
        if self.shape is None or self.shape.keys is None:
            return None
        return [self.shape.keys[position] for position in self._done()]

    @cached_property
    def identity(self) -> bytes:
        """Of a finished target's whole value."""
        parts = [self.session.identity(self.result_at(position).value) for position in self._done()]
        if not self.branched:
            return parts[0]
        found = ArgumentHasher(self.session)  # keys, too, may be files or instances of the project's classes
        keys = found.digest(self._done_keys())
        found.check_complete()
        return combine(b"".join(parts), keys)

    @cached_property
    def outputs(self) -> list[TrackedFile]:
        if self.listing is not None:
            return self.files
        return [file for position in self._done() for file in self.result_at(position).value.files]

    def supply(self) -> ArgumentRef:
        values = [self.result_at(position).value for position in self._done()]
        if (keys := self._done_keys()) is not None:
            return ArgumentRef(values, "dict", self.session.project.dumps(keys))
        return ArgumentRef(values, "list" if self.branched else "one")

    def manifest(self) -> Manifest | None:
        """None if the last one says more."""
        last = self.last_manifest
        if self.verdict is State.FAILED:
            keys, states = (last.keys, last.states) if last else ([], b"")
            return Manifest(*self.session.origin, keys, states, failure=describe_error(self.errors[0]))
        progressed = self.built or self.errors or (last is None and State.DONE in self.states)
        if not self.opened or not (progressed or (self.finished and self.usable)):
            return None
        return self.as_it_stands()

    def as_it_stands(self) -> Manifest:
        session, shape = self.session, BranchSet([]) if self.shape is None else self.shape
        errors = {position: describe_error(self.errors[position]) for position in list(self.errors)[:_MAX_ERRORS_KEPT]}
        labels = None if shape.labels is None else list(shape.labels)
        dict_keys = None if shape.keys is None else session.project.dumps(shape.keys)
        states = bytes(self.states)
        return Manifest(*session.origin, self.keys, states, self.branched, labels, dict_keys, errors or None)
