"""What a run would build, and why. Nothing here writes to the store, or waits for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

from teamster.display.text import a_few
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.units import counted
from teamster.pipeline import spellings
from teamster.pipeline.graph import Graph
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.expansion import own_parts
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.reuse import Accept
from teamster.pipeline.plan.state import TargetState, describe_error
from teamster.pipeline.run.progress import MAX_LISTED
from teamster.pipeline.spellings import Part, PartKind
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.reading import split_name
from teamster.store.records import DIGEST_SIZE, Recipe, Result, State, inputs_of, recipe_of
from teamster.store.tracking import shown_as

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


def explain_all(graph: Graph, names: Iterable[str] = (), config: Config | None = None) -> list[Explanation]:
    """The named targets, or all, with what they depend on, each after its dependencies."""
    planner = plan_only(graph, names, config)
    return [_Explainer(target).target() for target in planner.targets.values()]


def overview(explanations: list[Explanation]) -> tuple[list[str], str]:
    """The reasons of each target that is not up to date, and a sentence about them all."""
    outdated = [str(replace(each, untracked=[], warnings=[])) for each in explanations if each.state != "current"]
    current = f"{len(explanations) - len(outdated):,} of {counted(len(explanations), 'target')} up to date."
    return outdated, current if outdated else "Everything is up to date."


def explain(graph: Graph, name: str) -> Explanation:
    target_name, label = split_name(name)
    graph.target(target_name)
    target = plan_only(graph).targets[target_name]  # what comes after it may need its temporary files
    explainer = _Explainer(target)
    if label is None:
        return explainer.target()
    if not target.branched:
        raise ConfigError(f"`{target_name}` has no branches; leave out [{label}]")
    return explainer.branch(target.position_of(label)) if target.expanded else explainer.target()


def plan_only(
    graph: Graph,
    names: Iterable[str] = (),
    config: Config | None = None,
    store: Store | None = None,
    accept: Accept | None = None,
) -> Planner:
    """Plan as far as is possible without building anything."""
    config = config or graph.config()
    definitions = graph.select(names)
    context = PlanContext(graph, config, store or Store(Layout.under(config.directory)))
    context.store.take_in()
    accepted: list[tuple[TargetState, int]] = []
    while True:
        planner = Planner(context, definitions, accept=accept)
        planner.checker.accepted = accepted
        planner.advance()
        if not context.plan_again:
            return planner


class _Explainer:
    def __init__(self, target: TargetState) -> None:
        self._target = target
        self._store = target.context.store
        self._last = target.last_manifest
        last_errors = (self._last and self._last.errors) or {}
        self._last_errors = {self._last.keys[position]: text for position, text in last_errors.items() if self._last}
        self._changes_since = cache(self._compare_with)

    def target(self) -> Explanation:
        target = self._target
        explanation = self._blank(target.name, range(len(target.states)))
        unbuilt = [position for position, state in enumerate(target.states) if state != State.DONE]
        outdated = [p for p in unbuilt if target.states[p] == State.OUTDATED or p in target.errors]
        if target.branched and target.expanded:
            explanation.branches, explanation.outdated_branches = len(target.states), len(outdated)
            explanation.waiting_branches = len(unbuilt) - len(outdated)

        if not target.expanded:
            self._explain_unexpanded(explanation)
        elif target.listing is not None:
            if target.built:
                explanation.state = "outdated"
                explanation.reasons = (
                    self._changes_since(recipe_of(self._last.keys[0])) if self._last and self._last.keys else []
                )
                explanation.reasons = explanation.reasons or ["it has not been listed yet"]
        elif unbuilt:
            failed = target.errors or any(target.result_keys[position] in self._last_errors for position in outdated)
            explanation.state = "failed" if failed else "outdated" if outdated else "waiting"
            explanation.reasons = self._gathered(outdated + sorted(target.notes.keys() & {*unbuilt} - {*outdated}))
            if len(unbuilt) > len(outdated):
                if changes := self._changes_since_last_run():
                    explanation.state = "outdated" if explanation.state == "waiting" else explanation.state
                    explanation.reasons += [change for change in changes if change not in explanation.reasons]
                explanation.reasons += self._waits()
        if len(explanation.reasons) > _MAX_REASONS:
            explanation.reasons = [
                *explanation.reasons[:_MAX_REASONS],
                f"and {len(explanation.reasons) - _MAX_REASONS:,} more",
            ]
        return explanation

    def branch(self, position: int) -> Explanation:
        target = self._target
        explanation = self._blank(target.name_at(position), [position])
        if target.states[position] == State.DONE:
            return explanation
        if target.result_keys[position]:
            failed = position in target.errors or target.result_keys[position] in self._last_errors
            explanation.state = (
                "failed" if failed else "outdated" if target.states[position] == State.OUTDATED else "waiting"
            )
            shared, own = self._reasons(position)
            explanation.reasons = shared + own
        else:
            explanation.reasons = self._changes_since_last_run()
            explanation.state = "outdated" if explanation.reasons else "waiting"
            for stream in target.streams:
                element = stream.element_for(position)
                if stream.state(element) != State.DONE:
                    explanation.reasons.append(f"it depends on {stream.describe(element)}, which is not up to date")
        return explanation

    def _blank(self, name: str, positions: Iterable[int]) -> Explanation:
        target, done = self._target, int(State.DONE)
        warnings = {text: None for p in positions if target.states[p] == done for text in target.result_at(p).warnings}
        dependencies = [upstream.name for upstream in target.upstream]
        return Explanation(name, "current", [], target.untracked, dependencies, list(warnings)[:_MAX_REASONS])

    def _explain_unexpanded(self, explanation: Explanation) -> None:
        target = self._target
        if target.errors:
            explanation.state, explanation.reasons = "failed", [f"it would fail: {describe_error(target.errors[0])}"]
            return
        if target.definition.function is not None:
            hasher = ArgumentHasher(target.context)
            target.recipe = own_parts(target, hasher)
            explanation.untracked = list(hasher.untracked)
            explanation.reasons = self._changes_since_last_run()
        explanation.state = "outdated" if explanation.reasons else "waiting"
        explanation.reasons += [target.postponed] if target.postponed else self._waits()

    def _waits(self) -> list[str]:
        names = [f"`{up.name}`" for up in self._target.upstream if not (up.finished and up.usable)]
        verb = "is" if len(names) == 1 else "are"
        return [f"it depends on {a_few(names, MAX_LISTED)}, which {verb} not up to date"] if names else []

    def _changes_since_last_run(self) -> list[str]:
        """What is sure to make a branch outdated, whatever comes from upstream."""
        target = self._target
        if not target.results:
            return ["it has not been built"]
        if target.options["rerun"] == "always":
            return ['it has rerun="always"']
        if target.options["rerun"] == "never":
            return []
        known = {identity: self._store.recipe(identity) for identity in {recipe_of(key) for key in target.results}}
        if any(recipe and target.recipe.parts.items() <= recipe.parts.items() for recipe in known.values()):
            return []
        return self._changes_since(recipe_of(max(target.earlier.values(), key=lambda result: result.built).key))

    def _gathered(self, positions: list[int]) -> list[str]:
        """Each reason once, with the branches that it is about."""
        target = self._target
        shared: dict[str, None] = {}
        about: dict[str, list[str]] = {}
        for position in positions[:_MAX_EXPLAINED]:
            common, own = self._reasons(position)
            shared |= dict.fromkeys(common)
            for reason in own:
                about.setdefault(reason, []).append(target.name_at(position))
        if not target.branched:
            return [*shared, *about]
        return [*shared, *(f"{_few_of(names, positions)}: {reason}" for reason, names in about.items())]

    def _reasons(self, position: int) -> tuple[list[str], list[str]]:
        """Those that a branch may share with the others, and its own."""
        target, key = self._target, self._target.result_keys[position]
        if position in target.errors:
            return [], [f"it would fail: {describe_error(target.errors[position])}"]
        own = [
            f"{shown_as(f.path)} does not exist"
            for f in (*target.files, *target.element_files(position))
            if not f.digest
        ]
        if key in self._last_errors:
            own.append(f"it failed in the last run: {self._last_errors[key]}")
        if position in target.notes:
            return [], [*own, target.notes[position]]
        before = target.earlier.get(target.branch_at(position))
        if before is None:
            if own:
                return [], own
            return ([], ["it is new"]) if target.results else (["it has not been built"], [])
        shared = self._changes_since(recipe_of(before.key)) if recipe_of(before.key) != target.recipe_id else []
        return list(shared), own + self._changed_elements(position, before)

    def _changed_elements(self, position: int, before: Result) -> list[str]:
        target = self._target
        old, new = inputs_of(before.key), inputs_of(target.result_keys[position])
        old_files = dict(before.sources)
        reasons = []
        for index, source in enumerate(target.sources):
            part = slice(index * DIGEST_SIZE, (index + 1) * DIGEST_SIZE)
            if len(old) == len(new) and old[part] != new[part]:
                element = source.element_for(position)
                files = [f.path for f in source.files(element) if old_files.get(f.path, f.digest) != f.digest]
                reasons += [f"{what} changed" for what in [*map(shown_as, files)] or [source.describe(element)]]
        return reasons

    def _compare_with(self, identity: bytes) -> list[str]:
        target, old = self._target, self._store.recipe(identity)
        if old is None:
            return ["its code or arguments changed"]
        differences = _differences(old.parts, target.recipe.parts, complete=target.expanded)
        if old.code != target.recipe.code and old.code and target.recipe.code:
            code = [self._store.recipe(digest) or Recipe({}) for digest in (old.code, target.recipe.code)]
            differences = _differences(code[0].parts, code[1].parts, complete=True) + differences
        if any(difference.part.kind is PartKind.NAMED for difference in differences):
            # Once the file or definition that changed is named, what holds it need not be named too.
            holders = [Part(PartKind.CODE), *self._arguments_with_files_or_code()]
            implied = {Difference(part, "changed") for part in holders}
            differences = [difference for difference in differences if difference not in implied]
        if not differences and target.expanded:
            return ["the targets among its arguments changed places"]
        return [difference.describe() for difference in dict.fromkeys(differences)]

    def _arguments_with_files_or_code(self) -> list[Part]:
        definition = self._target.definition
        if definition.function is None:
            return []
        holders = []
        for name, value in definition.named_arguments().items():
            hasher = ArgumentHasher(self._target.context)
            hasher.digest(value)
            if hasher.files or hasher.code:
                holders.append(Part(PartKind.ARGUMENT, name))
        return holders


_PART_WORDS = {
    PartKind.CODE: "its code",
    PartKind.OPTION: "its `{}`",
    PartKind.WATCH: "the value of its `watch`",
    PartKind.ARGUMENT: "argument `{}`",
    PartKind.UPSTREAM: "the value of `{}`",
    PartKind.NAMED: "{}",
}
_CHANGE_WORDS = {"changed": "changed", "added": "is new", "removed": "is no longer used"}


class Difference(NamedTuple):
    """One way in which a recipe differs from an earlier one."""

    part: Part
    change: Literal["changed", "added", "removed"]

    def describe(self) -> str:
        return f"{_PART_WORDS[self.part.kind].format(self.part.name)} {_CHANGE_WORDS[self.change]}"


def _differences(old: dict[str, bytes], new: dict[str, bytes], complete: bool) -> list[Difference]:
    """Unless `new` is complete, a part that it lacks may only be unknown so far."""
    decode = spellings.decode_label
    differences = [Difference(decode(label), "changed") for label in new if label in old and old[label] != new[label]]
    differences += [Difference(decode(label), "added") for label in new if label not in old]
    if complete:
        differences += [Difference(decode(label), "removed") for label in old if label not in new]
    return differences


def _few_of(names: list[str], positions: list[int]) -> str:
    if len(names) <= 3:
        return ", ".join(names)
    over = "over " if len(positions) > _MAX_EXPLAINED else ""
    return f"{', '.join(names[:2])} and {over}{len(names) - 2:,} more"
