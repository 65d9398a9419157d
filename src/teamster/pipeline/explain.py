"""What a run would build, and why. Nothing here writes to the store, or waits for it."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal

from teamster.display.text import a_few
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.units import counted
from teamster.pipeline.differences import Difference, differences_between
from teamster.pipeline.graph import Graph
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import UNMATCHED, joint_state
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.expansion import own_parts
from teamster.pipeline.plan.moved_inputs import MovedBranches, describe_missing, describe_moves
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.preview import preview_branches
from teamster.pipeline.plan.renames import likely_former_name
from teamster.pipeline.plan.reuse import Accept
from teamster.pipeline.plan.selection import select
from teamster.pipeline.plan.state import UP_TO_DATE, TargetState, describe_error, shown_names
from teamster.pipeline.provenance.changes import ChangeFinder
from teamster.pipeline.run.destinations import check_known_destinations
from teamster.pipeline.run.progress import MAX_LISTED
from teamster.pipeline.spellings import Part, PartKind, file_label
from teamster.store.index import Store
from teamster.store.projects import layout_for
from teamster.store.reading import branch_name, no_branches_error, split_name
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
    certain_branches: int = 0
    """Of the waiting ones, those that no stored result can stand for, whatever comes from upstream."""
    more_branches: bool = False
    """Whether it has branches that are not known yet."""
    skipped: list[str] = field(default_factory=list)
    """A sentence about each branch that has no value because of `tm.Skip`."""
    incomplete: list[str] = field(default_factory=list)
    """A sentence about each branch whose group lacks members that failed."""
    changed_since: list[str] = field(default_factory=list)
    """A sentence about each package or pool that has changed since a result was built. These outdate nothing."""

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
        lines += [*self.skipped, *self.incomplete]
        if self.changed_since:
            lines += ["These changes do not outdate it:", *(f"  {sentence}" for sentence in self.changed_since)]
        if self.warnings:
            lines += ["It was built with warnings:", *(f"  {warning}" for warning in self.warnings)]
        if self.untracked:
            lines += ["Changes to these would go unnoticed:", *(f"  {sentence}" for sentence in self.untracked)]
        return "\n".join(line.replace("\n", "\n    ") for line in lines)

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return text in str(self)


def explain_all(graph: Graph, names: Iterable[str] = ()) -> list[Explanation]:
    """What a run with these names would take part in, each target after its dependencies."""
    return explain_plan(plan_only(graph, names))


def preview_run(
    graph: Graph, names: Iterable[str] = (), config: Config | None = None, first: int | None = None
) -> Planner:
    """A plan in which branches are also counted for the targets that wait for the whole value of another.

    Published paths that collide are refused, as a run would refuse them.
    """
    planner = plan_only(graph, names, config, first=first)
    preview_branches(planner)
    check_known_destinations(planner.targets.values())
    return planner


def explain_plan(planner: Planner) -> list[Explanation]:
    explanations = []
    changes = ChangeFinder(planner.context.store, planner.context.config.pools)
    for target in planner.targets.values():
        positions = target.positions()
        if planner.demand is not None and target.branched:
            needed = planner.demand.needed(target)
            positions = [position for position in positions if position in needed]
        # A pick is worth a mention only if it takes a task of its own, or would fail.
        if target.definition.picked_from is None or target.todo or target.errors:
            explanations.append(_Explainer(target, changes, inherited_skips=False).of_branches(target.name, positions))
    return explanations


def overview(explanations: list[Explanation]) -> tuple[list[str], str]:
    """The reasons of each target that is not up to date, and a sentence about them all."""
    outdated = [str(replace(each, untracked=[], warnings=[])) for each in explanations if each.state != "current"]
    current = f"{len(explanations) - len(outdated):,} of {counted(len(explanations), 'target')} up to date."
    return outdated, current if outdated else "Everything is up to date."


def explain(graph: Graph, name: str) -> Explanation:
    target_name, label = split_name(name)
    graph.target(target_name)
    # What comes after it may need its temporary files, so the whole pipeline is planned.
    names = [target_name, *(definition.name for definition in graph.select(()))]
    target = plan_only(graph, names).targets[target_name]
    explainer = _Explainer(target, ChangeFinder(target.context.store, target.context.config.pools))
    if label is not None and not target.branched:
        raise no_branches_error(target_name, label)
    if label is None or not target.expanded:
        return explainer.of_branches(target_name, target.positions())
    positions, by_pattern = target.find(label)
    return explainer.of_branches(name, positions) if by_pattern else explainer.of_branch(positions[0])


def plan_only(
    graph: Graph,
    names: Iterable[str] = (),
    config: Config | None = None,
    store: Store | None = None,
    accept: Accept | None = None,
    first: int | None = None,
) -> Planner:
    """Plan as far as is possible without building anything."""
    config = config or graph.config()
    selection = select(graph, names, first)
    context = PlanContext(graph, config, store or Store(layout_for(config)))
    context.store.take_in()
    accepted: list[tuple[TargetState, int]] = []
    while True:
        planner = Planner(context, selection, accept=accept)
        planner.checker.accepted = accepted
        planner.advance()
        if not context.plan_again:
            if planner.demand is not None:
                planner.demand.check_matches()
            for target in planner.targets.values():
                if not target.expanded and target.outcome is None:
                    planner.temporary_files.note_for_unexpanded(target)
            return planner


class _Explainer:
    def __init__(self, target: TargetState, changes: ChangeFinder, inherited_skips: bool = True) -> None:
        """Where all targets are explained, a skip is told once, for the branch that raised it."""
        self._inherited_skips = inherited_skips
        self._changes = changes
        self._target = target
        self._store = target.context.store
        self._last = target.last_manifest
        last_errors = (self._last and self._last.errors) or {}
        self._last_errors = {self._last.keys[position]: text for position, text in last_errors.items() if self._last}
        self._changes_since = cache(self._compare_with)

    @cached_property
    def _moved(self) -> MovedBranches:
        return MovedBranches(self._target)

    def of_branches(self, name: str, positions: Sequence[int]) -> Explanation:
        target = self._target
        explanation = self._blank(name, positions)
        unbuilt = [position for position in positions if target.states[position] not in UP_TO_DATE]
        outdated = [p for p in unbuilt if target.states[p] == State.OUTDATED or p in target.errors]
        waiting = [p for p in unbuilt if target.states[p] != State.OUTDATED and p not in target.errors]
        if target.branches is not None:
            explanation.branches = len(self._known(positions))
            explanation.outdated_branches = len(self._known(outdated))
            explanation.waiting_branches = len(self._known(waiting))
            explanation.more_branches = any(map(target.is_stand_in, unbuilt))

        if not target.expanded:
            self._explain_unexpanded(explanation)
        elif target.listing is not None:
            if target.built:
                explanation.state = "outdated"
                changes = self._changes_since(recipe_of(self._last.keys[0])) if self._last and self._last.keys else []
                explanation.reasons = changes or ["it has not been listed yet"]
        elif unbuilt:
            if any(p in target.errors or self._last_error(p) for p in outdated):
                explanation.state = "failed"
            else:
                explanation.state = "outdated" if outdated else "waiting"
            explanation.reasons = self._gathered(outdated + [p for p in waiting if p in target.notes])
            if waiting:
                changes = self._changes_since_last_run()
                if changes and explanation.state == "waiting":
                    explanation.state = "outdated"
                explanation.reasons += [change for change in changes if change not in explanation.reasons]
                explanation.reasons += self._waits(waiting, of=len(positions))
        explanation.certain_branches = self._count_certain(self._known(waiting))
        explanation.reasons = _limited(explanation.reasons, len(explanation.reasons))
        if explanation.state != "current" and (former := likely_former_name(target)):
            command = shlex.join(["teamster", "rename", former, target.name])
            explanation.reasons.append(f"if it used to be called `{former}`, keep its results with: {command}")
        return explanation

    def of_branch(self, position: int) -> Explanation:
        target = self._target
        explanation = self._blank(target.name_at(position), [position])
        if target.states[position] in UP_TO_DATE:
            return explanation
        if target.result_keys[position] or position in target.errors:
            if position in target.errors or self._last_error(position):
                explanation.state = "failed"
            else:
                explanation.state = "outdated" if target.states[position] == State.OUTDATED else "waiting"
            shared, own = self._reasons(position)
            explanation.reasons = shared + own
        else:
            explanation.reasons = self._changes_since_last_run()
            explanation.state = "outdated" if explanation.reasons else "waiting"
            explanation.reasons += [_depends_on([name]) for name in self._unready_inputs(position)]
            explanation.reasons += [source.postponed for source in target.streams if source.postponed]
        return explanation

    def _count_certain(self, waiting: list[int]) -> int:
        target = self._target
        if not waiting or not target.branched:
            return 0
        if self._changes_since_last_run():
            return len(waiting)
        return sum(1 for position in waiting if target.branch_at(position) not in target.earlier)

    def _known(self, positions: Iterable[int]) -> list[int]:
        return [position for position in positions if not self._target.is_stand_in(position)]

    def _last_error(self, position: int) -> str | None:
        key = self._target.result_keys[position]
        return self._last_errors.get(key) if key else None

    def _blank(self, name: str, positions: Sequence[int]) -> Explanation:
        target, done = self._target, int(State.DONE)
        warnings = {text: None for p in positions if target.states[p] == done for text in target.result_at(p).warnings}
        explanation = Explanation(
            name, "current", [], target.untracked, shown_names(target.upstream), list(warnings)[:_MAX_REASONS]
        )
        skipped = [0] if target.outcome is State.SKIPPED else [p for p in positions if p in target.skips]
        if not self._inherited_skips:
            skipped = [p for p in skipped if target.skips[p].origin == target.name_at(p)]
        sentences = [f"`{target.name_at(p)}` is skipped: {target.why_skipped(p)}" for p in skipped[:_MAX_REASONS]]
        explanation.skipped = _limited(sentences, len(skipped))
        gaps = self._gaps(positions)
        explanation.incomplete = _limited(gaps, len(gaps))
        pools = target.context.full_request(target.definition).get("pool", ())
        results = (target.result_at(position) for position in positions if target.states[position] == done)
        changes = self._changes.changes_since(results, () if callable(pools) else pools)
        explanation.changed_since = _limited(changes, len(changes))
        return explanation

    def _gaps(self, positions: Sequence[int]) -> list[str]:
        """A member that failed is outdated again in this plan, so only the last run can tell what its group lacked."""
        target, last = self._target, self._last
        recorded = {}
        if last is not None and last.gaps:
            recorded = {branch_name(target.name, last.labels, index): text for index, text in last.gaps.items()}
        if not recorded and not target.gaps:
            return []
        sentences = []
        for position in positions:
            name = target.name_at(position)
            if position in target.gaps:
                sentences.append(f"`{name}`: {target.gaps[position]}")
            elif name in recorded and target.states[position] not in UP_TO_DATE:
                sentences.append(f"`{name}`, as the last run built it: {recorded[name]}")
        return sentences

    def _explain_unexpanded(self, explanation: Explanation) -> None:
        target = self._target
        if target.outcome is State.SKIPPED:
            return
        if target.branches is None:
            explanation.more_branches = target.branched
        if target.errors:
            explanation.state, explanation.reasons = "failed", [f"it would fail: {describe_error(target.errors[0])}"]
            return
        if target.definition.function is not None:
            hasher = ArgumentHasher(target.context)
            try:
                target.recipe = own_parts(target, hasher)
            except ConfigError as error:  # its software is missing
                explanation.state, explanation.reasons = "failed", [f"it would fail: {describe_error(error)}"]
                return
            explanation.untracked = list(hasher.untracked)
            explanation.reasons = self._changes_since_last_run()
        explanation.state = "outdated" if explanation.reasons else "waiting"
        explanation.reasons += [target.postponed] if target.postponed else self._waits([], of=0)
        explanation.reasons += target.notes.values()

    def _waits(self, positions: list[int], of: int) -> list[str]:
        """What the branches at these positions wait for. They are named, unless they are all that there are."""
        target = self._target
        sentences = [source.postponed for source in target.streams if source.postponed]
        unfinished = [up for up in target.upstream + target.read_before if not (up.finished and up.usable)]
        if unfinished:
            sentence = _depends_on([f"`{name}`" for name in shown_names(unfinished)])
            if len(positions) < of:
                names = [target.name_at(position) for position in positions[:_MAX_EXPLAINED]]
                sentence = f"{_few_of(names, positions)}: {sentence}"
            sentences.append(sentence)
        return sentences

    def _unready_inputs(self, position: int) -> list[str]:
        names = []
        for source in self._target.sources_awaited_by(position):
            element = source.element_for(position)
            if element != UNMATCHED and joint_state([source.state(element)]) not in UP_TO_DATE:
                names.append(source.describe(element))
        return names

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
        target = self._target
        if position in target.errors:
            return [], [f"it would fail: {describe_error(target.errors[position])}"]
        inputs = target.element_files(position)
        missing = [describe_missing(target, None, file.path) for file in target.files if not file.digest]
        missing += [describe_missing(target, position, file.path) for file in inputs if not file.digest]
        if missing:
            return [], missing
        own = []
        if error := self._last_error(position):
            own.append(f"it failed in the last run: {error}")
        if position in target.notes:
            return [], [*own, target.notes[position]]
        before = target.earlier.get(target.branch_at(position))
        moved = before or self._moved.result_before(position)
        if moved and (moves := describe_moves(target, dict(moved.sources), {f.path: f.digest for f in inputs})):
            own += moves
            if recipe_of(moved.key) == target.recipe_id:
                return [], own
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
        differences = differences_between(old.parts, target.recipe.parts, complete=target.expanded)
        if old.code != target.recipe.code and old.code and target.recipe.code:
            code = [self._store.recipe(digest) or Recipe({}) for digest in (old.code, target.recipe.code)]
            differences = differences_between(code[0].parts, code[1].parts, complete=True) + differences
        if any(difference.part.kind is PartKind.NAMED for difference in differences):
            # Once the file or definition that changed is named, what holds it need not be named too.
            holders = [Part(PartKind.CODE), *self._arguments_with_files_or_code()]
            implied = {Difference(part, "changed") for part in holders}
            differences = [difference for difference in differences if difference not in implied]
        if not differences and target.expanded:
            return ["the targets among its arguments changed places"]
        return [difference.describe() for difference in dict.fromkeys(differences)] + self._shared_moves(old)

    def _shared_moves(self, old: Recipe) -> list[str]:
        """About the files that all branches take."""
        target = self._target
        new = {file.path: file.digest for file in target.own_files if file_label(file.path) not in old.parts}
        gone = {label: digest for label, digest in old.parts.items() if label not in target.recipe.parts}
        paths = {label.strip("`").encode(): digest for label, digest in gone.items() if digest in new.values()}
        return describe_moves(target, paths, new)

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


def _depends_on(names: list[str]) -> str:
    verb = "is" if len(names) == 1 else "are"
    return f"it depends on {a_few(names, MAX_LISTED)}, which {verb} not up to date"


def _limited(sentences: list[str], total: int) -> list[str]:
    if total <= _MAX_REASONS:
        return sentences
    return [*sentences[:_MAX_REASONS], f"and {total - _MAX_REASONS:,} more"]


def _few_of(names: list[str], positions: list[int]) -> str:
    if len(names) <= 3:
        return ", ".join(names)
    over = "over " if len(positions) > _MAX_EXPLAINED else ""
    return f"{', '.join(names[:2])} and {over}{len(names) - 2:,} more"
