"""What a run would take, for the dry run. The batch system is asked only for its queues, and need not answer."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from teamster.backends import open_backend
from teamster.backends.base import NoAnswer
from teamster.fleet.providers import Provider, providers_of
from teamster.history.queue_waits import QueueWaits
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.routing import DEFAULT_POOL, MachineRouter
from teamster.model.site import Site
from teamster.model.work import Basis, Stage
from teamster.pipeline.explain import Explanation
from teamster.pipeline.plan.guesses import StageGuesses
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.remaining import MAX_LOOKED_AT, RemainingWork
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.run.resources import BranchResources
from teamster.scheduler.forecast.estimate import RunEstimate, estimate
from teamster.scheduler.forecast.supply import Usage
from teamster.scheduler.forecast.terms import supply_of
from teamster.scheduler.guessed_requests import GuessedRequests, PoolRules, as_guessed
from teamster.scheduler.routes import Routes
from teamster.store.records import State

_HOUR = 3600
_COMMAND_TIMEOUT = "10s"
_REQUESTS_COMPUTED = 100
"""For so many branches of a target, the functions that give their resources are called."""


@dataclass
class PoolForecast:
    """The hours are those of whole jobs, idle cores included. On a machine or in an allocation, they are the tasks'."""

    name: str
    tasks: int
    jobs: int
    core_hours: float
    gpu_hours: float

    @classmethod
    def of(cls, name: str, usage: Usage) -> PoolForecast:
        return cls(name, usage.tasks, usage.jobs, usage.core_seconds / _HOUR, usage.gpu_seconds / _HOUR)


@dataclass
class TargetForecast:
    """`teamster run --dry-run --json` prints these records, so their fields are public."""

    tasks: int
    certain_tasks: int
    """The others run only if something upstream comes out differently."""
    basis: Basis
    guessed: list[str]
    """Which of "branches" and "resources" are not known yet."""
    seconds_to_end: float
    """From the start of the run."""
    is_lower_bound: bool
    """Whether that leaves out tasks of unknown duration, its own or others that it waits for."""
    pools: list[PoolForecast]
    """Its share of each, so that the targets add up to the run. A job counts for the target that it is started for."""


@dataclass
class Forecast:
    seconds: float = 0.0
    pools: list[PoolForecast] = field(default_factory=list)
    targets: dict[str, TargetForecast] = field(default_factory=dict)
    unplaceable: list[str] = field(default_factory=list)
    unknown_waits: list[str] = field(default_factory=list)
    """The pools of whose queues there is no history."""
    site_error: str = ""
    """Why the batch system could not tell its queues."""


def forecast(planner: Planner, explanations: Iterable[Explanation]) -> Forecast:
    """For a plan whose branches have been previewed. It takes every branch that may be outdated to be so."""
    stages = RemainingWork(planner, _ComputedRequests().at).stages()
    if not any(stage.tasks for stage in stages):
        return Forecast()
    config = planner.context.config
    provider, routes, site_error = _routes_of(config)
    stages = _autosized(stages, planner, routes)
    waits = QueueWaits(config)
    found = estimate(stages, supply_of(config, provider, routes, waits))
    explained = {each.name: each for each in explanations}
    used = {name: usage for name, usage in found.pools.items() if usage.tasks}
    return Forecast(
        found.seconds,
        [PoolForecast.of(name, usage) for name, usage in used.items()],
        {stage.name: _of_target(stage, found, explained[stage.name]) for stage in stages if stage.tasks},
        found.unplaceable,
        [name for name, usage in used.items() if usage.jobs and waits.typical(name) is None],
        site_error,
    )


def _autosized(stages: list[Stage], planner: Planner, routes: Routes) -> list[Stage]:
    pools = planner.context.config.pools
    rules = PoolRules(routes, pools, is_fixed=lambda name: name in pools and pools[name].min_jobs > 0)
    requests_for = functools.cache(lambda asked: GuessedRequests(asked, rules))
    return [as_guessed(stage, requests_for) for stage in StageGuesses(planner).added_to(stages)]


def _of_target(stage: Stage, found: RunEstimate, explanation: Explanation) -> TargetForecast:
    if explanation.branches is None:
        certain = 0 if explanation.state == "waiting" else stage.number
    elif explanation.waiting_branches == explanation.certain_branches and explanation.state != "waiting":
        certain = stage.number
    else:
        certain = min(explanation.outdated_branches + explanation.certain_branches, stage.number)
    guessed = [name for name, known in (("branches", stage.is_counted), ("resources", stage.has_request)) if not known]
    span = found.stages[stage.name]
    pools = [PoolForecast.of(name, usage) for name, usage in found.shares_of(stage.name).items()]
    return TargetForecast(stage.number, certain, stage.basis, guessed, span.end, not span.is_known, pools)


def _routes_of(config: Config) -> tuple[Provider, Routes, str]:
    """As a cluster would have them; or, with the reason, as at a site that sets no bounds."""
    pools = dict(config.pools) or {DEFAULT_POOL: Pool()}
    backend = open_backend(config)
    if "command_timeout" in backend.site_checks:
        backend = open_backend(replace(config, site={"command_timeout": _COMMAND_TIMEOUT, **config.site}))
    main, *others = providers_of(backend)
    error = ""
    try:
        router = main.router(pools, backend.describe())
    except (NoAnswer, ConfigError) as reason:
        main, error = Provider(backend), str(reason)
        router = main.router(pools, Site())
    driver = others[0].router(pools, others[0].backend.describe()) if others else None
    assert driver is None or isinstance(driver, MachineRouter)
    return main, Routes(router, driver, config.limits), error


class _ComputedRequests:
    def __init__(self) -> None:
        self._requests: dict[str, BranchResources] = {}
        self._asked = Counter[str]()

    def at(self, target: TargetState, position: int) -> Resources | None:
        if target.states[position] != State.OUTDATED:
            return None
        self._asked[target.name] += 1
        step = math.ceil(min(len(target.todo), MAX_LOOKED_AT) / _REQUESTS_COMPUTED) or 1
        if (self._asked[target.name] - 1) % step:
            return None
        try:
            if target.name not in self._requests:
                self._requests[target.name] = BranchResources(target)
            return self._requests[target.name].asked_by(position)
        except Exception:  # the run will meet the error too, and report it
            return None
