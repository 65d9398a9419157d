"""The sizes that `autosize` is likely to give tasks, so that jobs are ordered and forecast for those."""

from collections.abc import Iterable
from dataclasses import dataclass

from teamster.history.sizing import Guess, SizePlan
from teamster.history.targets import Subject, TargetHistory
from teamster.model.work import Stage, Tasks
from teamster.pipeline.plan.history import history_of
from teamster.pipeline.plan.planner import Planner


@dataclass
class _Known:
    history: TargetHistory
    is_fingerprinted: bool
    plan: SizePlan | None = None


class StageGuesses:
    """For one planner. It keeps each target's plan until its history has much more to tell."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._known: dict[str, _Known] = {}

    def added_to(self, stages: Iterable[Stage]) -> list[Stage]:
        return [self._with(stage) if any(each.request.autosize for each in stage.tasks) else stage for stage in stages]

    def _with(self, stage: Stage) -> Stage:
        target, known = self._planner.targets[stage.name], self._known.get(stage.name)
        is_fingerprinted = bool(target.recipe.parts)
        if known is None or known.is_fingerprinted != is_fingerprinted:
            history = history_of(target) if is_fingerprinted else target.context.history.as_last_run(stage.name)
            known = self._known[stage.name] = _Known(history, is_fingerprinted)
        if (evidence := known.history.evidence()) is None:
            return stage
        if known.plan is None or known.plan.evidence is not evidence:
            known.plan = SizePlan(evidence)
        return stage._replace(guesses=tuple(_guess_for(each, known.history, known.plan) for each in stage.tasks))


def _guess_for(tasks: Tasks, history: TargetHistory, plan: SizePlan) -> Guess:
    """Their inputs may not exist yet, so they are taken to be like the known call that took about as long."""
    if not tasks.request.autosize:
        return Guess(None, None)
    like = min(plan.evidence.samples, key=lambda sample: abs(sample.seconds - (tasks.seconds or 0.0)))
    return plan.guess(Subject(history, like.input_size, like.branch), tasks.request)
