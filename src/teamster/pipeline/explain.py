"""What a run would build, and why. Nothing here writes to the store, or waits for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Literal

from teamster.display.text import a_few
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.units import counted
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.expansion import ARGUMENT, CODE, own_parts
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.state import TargetState, describe_error
from teamster.pipeline.run.progress import MAX_LISTED
from teamster.pipeline.targets import Target
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.reading import split_name
from teamster.store.records import DIGEST_SIZE, Recipe, Result, State, inputs_of, recipe_of
from teamster.store.tracking import shown_as

if TYPE_CHECKING:
    from teamster.pipeline.definition import Pipeline

_MAX_REASONS = 20
_MAX_EXPLAINED = 2000


@dataclass(repr=False)
class Explanation:
    """How a target or branch stands. Its text is for people, and may change from one release to the next."""

    name: str
    state: Literal["current", "outdated", "waiting", "failed"]
    """`waiting` depends on something outdated, and will be built only if that comes out differently."""
    reasons: list[str] = field(default_factory=list)
    untracked: list[str] = field(default_factory=list)
    """What its fingerprint cannot follow."""
    dependencies: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Those that its stored results were built with."""
    branches: int | None = None
    """None if it has none, or they are not known yet."""
    outdated_branches: int = 0
    waiting_branches: int = 0

    def _headline(self) -> str:
        if self.state == "current":
            return f"`{self.name}` is up to date"
        headline = f"`{self.name}` {'may be outdated' if self.state == 'waiting' else 'is outdated'}"
        if self.branches is None:
            return headline
        count = self.waiting_branches if self.state == "waiting" else self.outdated_branches
        return f"{headline} ({count:,} of {counted(self.branches, 'branch')})" if count else headline

    def __str__(self) -> str:
        lines = [self._headline() + (":" if self.reasons else "."), *(f"  {reason}" for reason in self.reasons)]
        if self.warnings:
            lines += ["It was built with warnings:", *(f"  {warning}" for warning in self.warnings)]
        if self.untracked:
            lines += ["Changes to these would go unnoticed:", *(f"  {sentence}" for sentence in self.untracked)]
        return "\n".join(line.replace("\n", "\n    ") for line in lines)

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return text in str(self)


def survey(pipeline: Pipeline, names: Iterable[str | Target] = (), config: Config | None = None) -> list[Explanation]:
    """The named targets, or all, with what they depend on, each after its dependencies."""
    walk = look_over(pipeline, names, config)
    return [_Explainer(node).target() for node in walk.nodes.values()]


def overview(explanations: list[Explanation]) -> tuple[list[str], str]:
    """The reasons of each target that is not up to date, and a sentence about them all."""
    outdated = [str(replace(each, untracked=[], warnings=[])) for each in explanations if each.state != "current"]
    current = f"{len(explanations) - len(outdated):,} of {counted(len(explanations), 'target')} up to date."
    return outdated, current if outdated else "Everything is up to date."


def explain(pipeline: Pipeline, name: str) -> Explanation:
    target, label = split_name(name)
    pipeline._target(target)
    node = look_over(pipeline).nodes[target]  # what comes after it may need its temporary files
    if label is None:
        return _Explainer(node).target()
    if not node.branched:
        raise ConfigError(f"`{target}` has no branches; leave out [{label}]")
    return _Explainer(node).branch(node.position_of(label)) if node.opened else _Explainer(node).target()


def look_over(
    pipeline: Pipeline,
    names: Iterable[str | Target] = (),
    config: Config | None = None,
    store: Store | None = None,
    accept: Callable[[TargetState, int], bool] | None = None,
) -> Planner:
    """Walk as far as is possible without building anything."""
    config = config or pipeline._config()
    targets = pipeline._select(names)
    session = PlanContext(pipeline, config, store or Store(Layout.under(config.directory)))
    session.store.take_in()
    accepted: list[tuple[TargetState, int]] = []
    while True:
        walk = Planner(session, targets, accept)
        walk.accepted = accepted
        walk.advance()
        if not session.walk_again:
            return walk


class _Explainer:
    def __init__(self, node: TargetState) -> None:
        self._node = node
        self._store = node.session.store
        self._last = node.last_manifest
        last_errors = (self._last and self._last.errors) or {}
        self._last_errors = {self._last.keys[position]: text for position, text in last_errors.items() if self._last}
        self._changes_since = cache(self._compare_with)

    def target(self) -> Explanation:
        node = self._node
        told = self._blank(node.name, range(len(node.states)))
        unbuilt = [position for position, state in enumerate(node.states) if state != State.DONE]
        outdated = [p for p in unbuilt if node.states[p] == State.OUTDATED or p in node.errors]
        if node.branched and node.opened:
            told.branches, told.outdated_branches = len(node.states), len(outdated)
            told.waiting_branches = len(unbuilt) - len(outdated)

        if not node.opened:
            self._explain_unopened(told)
        elif node.listing is not None:
            if node.built:
                told.state = "outdated"
                told.reasons = (
                    self._changes_since(recipe_of(self._last.keys[0])) if self._last and self._last.keys else []
                )
                told.reasons = told.reasons or ["it has not been listed yet"]
        elif unbuilt:
            failed = node.errors or any(node.keys[position] in self._last_errors for position in outdated)
            told.state = "failed" if failed else "outdated" if outdated else "waiting"
            told.reasons = self._gathered(outdated + sorted(node.notes.keys() & {*unbuilt} - {*outdated}))
            if len(unbuilt) > len(outdated):
                if changes := self._changes_since_last_run():
                    told.state = "outdated" if told.state == "waiting" else told.state
                    told.reasons += [change for change in changes if change not in told.reasons]
                told.reasons += self._waits()
        if len(told.reasons) > _MAX_REASONS:
            told.reasons = [*told.reasons[:_MAX_REASONS], f"and {len(told.reasons) - _MAX_REASONS:,} more"]
        return told

    def branch(self, position: int) -> Explanation:
        node = self._node
        told = self._blank(node.name_at(position), [position])
        if node.states[position] == State.DONE:
            return told
        if node.keys[position]:
            failed = position in node.errors or node.keys[position] in self._last_errors
            told.state = "failed" if failed else "outdated" if node.states[position] == State.OUTDATED else "waiting"
            shared, own = self._reasons(position)
            told.reasons = shared + own
        else:
            told.reasons = self._changes_since_last_run()
            told.state = "outdated" if told.reasons else "waiting"
            for stream in node.streams:
                if stream.node.states[element := stream.element_for(position)] != State.DONE:
                    told.reasons.append(f"it depends on {stream.describe(element)}, which is not up to date")
        return told

    def _blank(self, name: str, positions: Iterable[int]) -> Explanation:
        node, done = self._node, int(State.DONE)
        warnings = {text: None for p in positions if node.states[p] == done for text in node.result_at(p).warnings}
        dependencies = [upstream.name for upstream in node.upstream]
        return Explanation(name, "current", [], node.untracked, dependencies, list(warnings)[:_MAX_REASONS])

    def _explain_unopened(self, told: Explanation) -> None:
        node = self._node
        if node.errors:
            told.state, told.reasons = "failed", [f"it would fail: {describe_error(node.errors[0])}"]
            return
        if node.target._function is not None:
            found = ArgumentHasher(node.session)
            node.recipe = own_parts(node, found)
            told.untracked = list(found.untracked)
            told.reasons = self._changes_since_last_run()
        told.state = "outdated" if told.reasons else "waiting"
        told.reasons += [node.postponed] if node.postponed else self._waits()

    def _waits(self) -> list[str]:
        names = [f"`{up.name}`" for up in self._node.upstream if not (up.finished and up.usable)]
        verb = "is" if len(names) == 1 else "are"
        return [f"it depends on {a_few(names, MAX_LISTED)}, which {verb} not up to date"] if names else []

    def _changes_since_last_run(self) -> list[str]:
        """What is sure to make a branch outdated, whatever comes from upstream."""
        node = self._node
        if not node.results:
            return ["it has not been built"]
        if node.options["rerun"] != "changed":
            return ['it has rerun="always"'] * (node.options["rerun"] == "always")
        known = {identity: self._store.recipe(identity) for identity in {recipe_of(key) for key in node.results}}
        if any(recipe and node.recipe.parts.items() <= recipe.parts.items() for recipe in known.values()):
            return []
        return self._changes_since(recipe_of(max(node.earlier.values(), key=lambda result: result.built).key))

    def _gathered(self, positions: list[int]) -> list[str]:
        """Each reason once, with the branches that it is about."""
        node = self._node
        shared: dict[str, None] = {}
        about: dict[str, list[str]] = {}
        for position in positions[:_MAX_EXPLAINED]:
            common, own = self._reasons(position)
            shared |= dict.fromkeys(common)
            for reason in own:
                about.setdefault(reason, []).append(node.name_at(position))
        if not node.branched:
            return [*shared, *about]
        return [*shared, *(f"{_few_of(names, positions)}: {reason}" for reason, names in about.items())]

    def _reasons(self, position: int) -> tuple[list[str], list[str]]:
        """Those that a branch may share with the others, and its own."""
        node, key = self._node, self._node.keys[position]
        if position in node.errors:
            return [], [f"it would fail: {describe_error(node.errors[position])}"]
        own = [
            f"{shown_as(f.path)} does not exist" for f in (*node.files, *node.element_files(position)) if not f.digest
        ]
        if key in self._last_errors:
            own.append(f"it failed in the last run: {self._last_errors[key]}")
        if position in node.notes:
            return [], [*own, node.notes[position]]
        before = node.earlier.get(node.branch_at(position))
        if before is None:
            return ([], own or ["it is new"]) if node.results else ([] if own else ["it has not been built"], own)
        shared = self._changes_since(recipe_of(before.key)) if recipe_of(before.key) != node.recipe_id else []
        return list(shared), own + self._changed_elements(position, before)

    def _changed_elements(self, position: int, before: Result) -> list[str]:
        node = self._node
        old, new = inputs_of(before.key), inputs_of(node.keys[position])
        old_files = dict(before.sources)
        reasons = []
        for index, source in enumerate(node.sources):
            part = slice(index * DIGEST_SIZE, (index + 1) * DIGEST_SIZE)
            if len(old) == len(new) and old[part] != new[part]:
                element = source.element_for(position)
                files = [f.path for f in source.files(element) if old_files.get(f.path, f.digest) != f.digest]
                reasons += [f"{what} changed" for what in [*map(shown_as, files)] or [source.describe(element)]]
        return reasons

    def _compare_with(self, identity: bytes) -> list[str]:
        node, old = self._node, self._store.recipe(identity)
        if old is None:
            return ["its code or arguments changed"]
        reasons = _differences(old.parts, node.recipe.parts, whole=node.opened)
        if old.code != node.recipe.code and old.code and node.recipe.code:
            code = [self._store.recipe(digest) or Recipe({}) for digest in (old.code, node.recipe.code)]
            reasons = _differences(code[0].parts, code[1].parts, whole=True) + reasons
        # An argument or the code that changed only because of something named here need not be named too.
        if any(reason.startswith("`") for reason in reasons):
            holders = self._arguments_with_files_or_code()
            reasons = [r for r in reasons if r != f"{CODE} changed" and r.removesuffix(" changed") not in holders]
        return list(dict.fromkeys(reasons)) or ["the targets among its arguments changed places"] * node.opened

    def _arguments_with_files_or_code(self) -> set[str]:
        holders = set()
        for name, value in self._node.target._named_arguments().items() if self._node.target._function else ():
            (found := ArgumentHasher(self._node.session)).digest(value)
            if found.files or found.code:
                holders.add(f"{ARGUMENT}`{name}`")
        return holders


def _differences(old: dict[str, bytes], new: dict[str, bytes], whole: bool) -> list[str]:
    changed = [f"{name} changed" for name in new if name in old and old[name] != new[name]]
    added = [f"{name} is new" for name in new if name not in old]
    return changed + added + [f"{name} is no longer used" for name in old if whole and name not in new]


def _few_of(names: list[str], positions: list[int]) -> str:
    if len(names) <= 3:
        return ", ".join(names)
    return f"{', '.join(names[:2])} and {'over ' * (len(positions) > _MAX_EXPLAINED)}{len(names) - 2:,} more"
