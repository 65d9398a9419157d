"""For the dry run: the branches of targets that a run could not expand yet.

A target is expanded only once the targets that it takes whole are built, but its branches often do not depend on those.
"""

from contextlib import suppress

from teamster.model.errors import TeamsterError
from teamster.pipeline.graph import BranchAxis, Placeholder, TargetDefinition, substitute
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import UNMATCHED
from teamster.pipeline.plan.expansion import make_source, set_sources
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.state import TargetState
from teamster.store.records import State


def preview_branches(planner: Planner) -> None:
    """Give such targets their branches, which wait or are skipped. The planner cannot go on after this."""
    for target in planner.targets.values():
        if target.expanded or target.outcome is not None or not target.branched:
            continue
        if all(_elements_are_known(axis, planner.targets) for axis in target.definition.axes()):
            with suppress(Exception):  # the run will meet the error too, and report it
                _preview(target, planner.targets)
        if target.branches is not None and planner.demand is not None:
            planner.demand.expanded(target)


def _elements_are_known(axis: BranchAxis, targets: dict[str, TargetState]) -> bool:
    if not isinstance(axis.over, TargetDefinition):
        inside = [targets[placeholder.source.name] for placeholder in axis.placeholders]
        return all(target.finished and target.usable for target in inside)
    upstream = targets[axis.over.name]
    return upstream.branches is not None or (upstream.expanded and upstream.finished and upstream.usable)


def _preview(target: TargetState, targets: dict[str, TargetState]) -> None:
    arguments, hasher = target.arguments(), ArgumentHasher(target.context)
    sources = []
    for name in sorted(arguments):
        parts: list[object] = []
        substitute(arguments[name], parts.append)
        for part in parts:
            if isinstance(part, Placeholder) and isinstance(part.source, BranchAxis):
                sources.append(make_source(target, name, part, targets, hasher, as_released=False))
    set_sources(target, sources)
    assert target.branches is not None
    target.states = bytearray(len(target.branches))
    target.result_keys = [b""] * len(target.branches)
    for position in range(len(target.branches)):
        if target.join is not None and not target.is_stand_in(position):
            with suppress(TeamsterError):
                target.join.match(position)
        for source in target.sources_awaited_by(position):
            element = source.element_for(position)
            if element != UNMATCHED and source.state(element) == State.SKIPPED:
                target.states[position], target.skips[position] = State.SKIPPED, source.skip_cause(element)
