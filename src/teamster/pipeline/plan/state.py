"""A target as one `Planner` sees it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from teamster.model.errors import ConfigError
from teamster.model.resources import Resources
from teamster.pipeline import spellings
from teamster.pipeline.digests import combine
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branch_sets import BranchSet
from teamster.pipeline.plan.branching import AxisSource, SkipCause
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.joining import GrowingJoin
from teamster.pipeline.remote.calls import ArgumentRef
from teamster.store.reading import FoundBranches, branch_name, find_branches
from teamster.store.records import Manifest, Recipe, Result, State, TrackedFile, branch_of, storable
from teamster.values.expected import Expectations
from teamster.values.files import File

_MAX_TEXTS_KEPT = 1000
"""Of a manifest's errors, and of its reasons for skips."""
UP_TO_DATE = (State.DONE, State.SKIPPED, State.REPLACED)


def describe_error(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(it cannot be printed)"
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


class TargetState:
    """Owns a target's branches and their states. Only the run's thread changes it.

    It is *expanded* once its branches are known, and *finished* once none of them waits or is outdated.
    Downstream of a `tm.flatten`, some are stand-ins at first (see `GrowingSet`), so go through them by `positions()`.
    """

    def __init__(self, definition: TargetDefinition, context: PlanContext, upstream: list[TargetState]) -> None:
        self.definition = definition
        self.name = definition.name
        self.context = context
        self.options = context.options(definition)
        self.upstream = upstream
        self.read_before: list[TargetState] = []
        """Other targets that it waits for, because its stored results have read them with `tm.read`."""
        self.depth: int = max((target.depth + 1 for target in upstream), default=0)
        self.branched = bool(definition.axes())
        self.unmet = 0
        """How many more upstream targets must be expanded or finished before this one can be expanded."""
        self.await_expansion: list[TargetState] = []
        self.await_finish: list[TargetState] = []
        self.followers: list[tuple[TargetState, AxisSource]] = []

        self.expanded = False
        self.outcome: State | None = None
        """FAILED, BLOCKED or SKIPPED, if it could not be expanded."""
        self.postponed = ""
        self.recipe_id = b""
        self.former_recipe_ids: list[bytes] = []
        """What `recipe_id` would be under the names that `teamster rename` has taken its results from."""
        self.recipe = Recipe({})
        self.untracked: list[str] = []
        self.files: list[TrackedFile] = []
        """Those among the arguments that all branches share."""
        self.own_files: list[TrackedFile] = []
        """Of those, the ones that no target has passed on."""
        self.expectations = Expectations()
        self.functions: list[object] = []
        """The script's functions and classes among the arguments."""
        self.listing: list[File] | None = None
        self.branches: BranchSet | None = None
        self.sources: list[AxisSource] = []
        self.streams: list[AxisSource] = []
        """The sources whose elements may not be ready."""
        self.join: GrowingJoin | None = None
        self.skipped_input: SkipCause | None = None
        """Set if an argument that all branches share was skipped."""

        self.states = bytearray()
        self.result_keys: list[bytes] = []
        """What each branch is stored under. Empty until its inputs are known."""
        self.unsettled = 0
        self.built = 0
        self.notes: dict[int, str] = {}
        """Why a branch is outdated or waits, where comparing it with its last result would not tell."""
        self.errors: dict[int, BaseException] = {}
        self.skips: dict[int, SkipCause] = {}
        self.gaps: dict[int, str] = {}
        """For branches whose groups lack members that failed, a sentence that says so."""
        self.todo: deque[int] = deque()
        self.in_flight = 0

    def add_branches(self, count: int) -> None:
        self.expanded = True
        self.states += bytes(count)
        self.result_keys += [b""] * count
        self.unsettled += count

    @property
    def finished(self) -> bool:
        return self.outcome is not None or (self.expanded and not self.unsettled)

    @property
    def usable(self) -> bool:
        """Whether a finished target has a value to pass on, or was skipped."""
        if self.outcome is not None:
            return self.outcome is State.SKIPPED
        allowed = (*UP_TO_DATE, State.LEFT_OUT) if self.branched else UP_TO_DATE
        return sum(map(self.states.count, allowed)) == len(self.states)

    @property
    def skip_of_whole(self) -> SkipCause | None:
        """Set if the target has no value at all, not even an empty one, because of a skip."""
        return self.skips.get(0) if self.outcome is State.SKIPPED or not self.branched else None

    @property
    def keys_known(self) -> bool:
        """Whether it is known what each branch that needs a result is stored under."""
        keyless = (State.SKIPPED, State.REPLACED)
        return all(key or state in keyless for key, state in zip(self.result_keys, self.states, strict=True))

    def positions(self) -> Sequence[int]:
        """Of its branches, in the order of its value. Stand-ins that were replaced are not among them."""
        return range(len(self.states)) if self.branches is None else self.branches.in_order()

    def is_stand_in(self, position: int) -> bool:
        return self.branches is not None and self.branches.is_stand_in(position)

    def sources_awaited_by(self, position: int) -> list[AxisSource]:
        if self.join is not None and self.is_stand_in(position):
            return self.join.unknown_sources(position)
        return self.streams

    def key_at(self, position: int) -> Any:
        """What `tm.context().key` gives."""
        return None if self.branches is None else self.branches.key_at(position)

    def why_skipped(self, position: int) -> str:
        origin, reason = self.skips[position]
        return reason if origin == self.name_at(position) else f"it needs `{origin}`, which was skipped: {reason}"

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

    def stored_results(self) -> list[Result]:
        """Those that the store has under its branches' keys, whether or not they are up to date."""
        return [self.results[key] for key in self.result_keys if key in self.results]

    def arguments(self) -> dict[str, Any]:
        """By the names that its recipe has. A `version` stands in for all of the code, so also for those names."""
        definition = self.definition
        return definition.named_arguments() if self.options["version"] is None else definition.written_arguments()

    def name_at(self, position: int) -> str:
        return self.name if self.branches is None else branch_name(self.name, self.branches.labels, position)

    def branch_at(self, position: int) -> bytes:
        return b"" if self.branches is None else self.branches.ids[position]

    def find(self, label: str) -> FoundBranches:
        """The branch with that label, or those that it matches as a pattern."""
        branches, positions = self.branches, self.positions()
        assert branches is not None
        labels, unknown = branches.labels, []
        if branches.grows:
            labels = [branches.label_at(position) for position in positions]
            unknown = [index for index, position in enumerate(positions) if branches.is_stand_in(position)]
        found = find_branches(self.name, label, labels, len(positions), branches.keys is not None, unknown)
        return FoundBranches([positions[index] for index in found.positions], found.by_pattern)

    def position_of(self, label: str) -> int:
        positions = self.find(label).positions
        if len(positions) > 1:
            raise ConfigError(f"[{label}] matches several branches; name one, such as `{self.name_at(positions[0])}`")
        return positions[0]

    def element_files(self, position: int) -> list[TrackedFile]:
        return [file for source in self.sources for file in source.files(source.element_for(position))]

    def named_files(self) -> Iterator[TrackedFile]:
        """Those that it was given by their paths, and not by a target."""
        yield from self.own_files
        for source in self.sources:
            yield from source.named_files()

    def _done(self) -> list[int]:
        return [position for position in self.positions() if self.states[position] == State.DONE]

    def _done_keys(self) -> list[object] | None:
        if self.branches is None or self.branches.keys is None:
            return None
        return [self.branches.keys[position] for position in self._done()]

    @cached_property
    def identity(self) -> bytes:
        """Of a finished target's whole value."""
        return self.identity_by(ArgumentHasher(self.context))

    def identity_by(self, hasher: ArgumentHasher) -> bytes:
        """`hasher` is for the keys, which may be files or instances of the project's classes."""
        if self.skip_of_whole:
            return combine(spellings.SKIPPED_TAG)
        parts = [self.context.identity(self.result_at(position).value) for position in self._done()]
        if not self.branched:
            return parts[0]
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

    def manifest(self, partial: bool = False) -> Manifest | None:
        """None if the last one says more. `partial` tells that the run was asked for only some branches."""
        last = self.last_manifest
        if self.outcome is State.FAILED:
            keys, states = (last.keys, last.states) if last else ([], b"")
            return Manifest(*self.context.origin, keys, states, failure=describe_error(self.errors[0]))
        if self.outcome is State.SKIPPED:
            return Manifest(*self.context.origin, [b""], bytes([State.SKIPPED]), skips={0: self.why_skipped(0)})
        has_news = last is None or partial or self.definition.picked_from is not None
        progressed = self.built or self.errors or self.skips or (has_news and State.DONE in self.states)
        if not self.expanded or not (progressed or (self.finished and self.usable)):
            return None
        return self.current_manifest()

    def current_manifest(self) -> Manifest:
        branches = BranchSet([]) if self.branches is None else self.branches
        positions = self.positions()
        # A manifest lists the branches in the order of the value.
        index_of = {position: index for index, position in enumerate(positions)} if branches.grows else positions
        errors = itertools.islice(self.errors.items(), _MAX_TEXTS_KEPT)
        skipped = itertools.islice(self.skips, _MAX_TEXTS_KEPT)
        keys = None if branches.keys is None else [branches.keys[position] for position in positions]
        return Manifest(
            *self.context.origin,
            keys=[self.result_keys[position] for position in positions],
            states=bytes(map(self.states.__getitem__, positions)),
            branched=self.branched,
            labels=None if branches.labels is None else [branches.labels[position] for position in positions],
            dict_keys=None if keys is None else self.context.project.dumps(keys),
            errors={index_of[position]: describe_error(error) for position, error in errors} or None,
            skips={index_of[position]: storable(self.why_skipped(position)) for position in skipped} or None,
            gaps={index_of[position]: sentence for position, sentence in self.gaps.items()} or None,
            unknown=[index_of[position] for position in filter(branches.is_stand_in, positions)] or None,
        )


def shown_names(targets: Iterable[TargetState]) -> list[str]:
    """Their names, with each pick under the name of the target that it is picked from."""
    return list(dict.fromkeys(target.definition.shown.name for target in targets))


def first_skip(targets: Iterable[TargetState]) -> SkipCause | None:
    return next(filter(None, (target.skip_of_whole for target in targets)), None)


@dataclass(slots=True)
class InFlightBranch:
    """A branch that is being built. A new `Planner` points it to its own `TargetState`."""

    target: TargetState
    position: int
    key: bytes
    asked: Resources | None = None
