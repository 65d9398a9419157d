"""Turns a guess into a request that can be met, and that goes only where the user's own request might have gone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from teamster.history.sizing import Guess
from teamster.model.errors import NoPoolFits
from teamster.model.fitting import round_up
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.routing import Route
from teamster.model.units import MIB
from teamster.model.work import Stage
from teamster.scheduler.chunks import Autosized
from teamster.scheduler.routes import Routes

_SURROUNDINGS = ("account", "setup", "env", "python", "options", "skip_options", "template")
"""A guess moves a call to another pool only if these are the same there."""


class PoolRules(NamedTuple):
    routes: Routes
    pools: Mapping[str, Pool]
    is_fixed: Callable[[str], bool]
    """Whether the user has said how many jobs a pool is to have."""


class _Choice(NamedTuple):
    resources: Resources
    autosized: Autosized
    pools: tuple[str, ...] = ()
    """Those whose jobs it changes."""


class GuessedRequests:
    """For one request. Like guesses get the very same objects."""

    def __init__(self, asked: Resources, rules: PoolRules) -> None:
        self.asked, self._rules = asked, rules
        self._as_asked = _Choice(asked, Autosized(asked))
        self._route = self._route_of(asked)
        self._choices: dict[tuple[Guess, bool], _Choice] = {}
        self.pools = tuple(shape.pool for shape in self._route.shapes) if self._route else ()
        """Where the request goes without a guess."""
        self.may_move = True
        """Whether a guess may send it elsewhere."""

    def stop_moving(self) -> None:
        self.may_move, self._choices = False, {}

    def is_moved(self, route: Route) -> bool:
        """Whether it leads to none of the request's own pools."""
        return not any(shape.pool in self.pools for shape in route.shapes)

    def is_moved_in_vain(self, task: Resources) -> bool:
        """For a guess from before `stop_moving`."""
        return not self.may_move and (route := self._route_of(task)) is not None and self.is_moved(route)

    def with_guess(self, guess: Guess, is_midway: bool) -> tuple[Resources, Autosized]:
        """`is_midway` tells that such calls have been given jobs as they were asked for."""
        if (choice := self._choices.get((guess, is_midway))) is None:
            choice = self._choices[guess, is_midway] = self._choose(guess, is_midway)
        if choice.pools and any(map(self._rules.is_fixed, choice.pools)):
            choice = self._as_asked
        return choice.resources, choice.autosized

    def _choose(self, guess: Guess, is_midway: bool) -> _Choice:
        usual = self._route
        if usual is None:
            return self._as_asked
        memory, duration = self._allowed_memory(guess.memory, usual, is_midway), guess.duration
        for amounts in ((memory, duration), (memory, None), (None, duration)):
            if any(amounts) and (choice := self._routed(*amounts, usual, is_midway)):
                return choice
        return self._as_asked

    def _allowed_memory(self, memory: int | None, usual: Route, is_midway: bool) -> int | None:
        asked = self.asked
        if memory is None or asked.ranks:
            return None
        if is_midway and any(shape.memory is None for shape in usual.shapes):
            return None  # the jobs that state no memory could not take calls that do
        if asked.dedicated:  # each amount is a job of another size
            rounded = round_up(memory / MIB) * MIB
            memory = min(rounded, asked.memory) if asked.memory and memory < asked.memory else rounded
        if memory == asked.memory or (not asked.grow and asked.memory and memory > asked.memory):
            return None
        return memory

    def _routed(self, memory: int | None, duration: float | None, usual: Route, is_midway: bool) -> _Choice | None:
        asked, pools = self.asked, self.pools
        has_less = memory is not None and (asked.memory is None or memory < asked.memory)
        task = replace(asked, memory=memory or asked.memory, memory_is_guess=has_less)
        if duration:
            task = replace(task, duration=duration, duration_is_learnt=True)
        route = self._route_of(task)
        if route and not all(self._is_like(shape.pool, pools) for shape in route.shapes):
            task = replace(task, pool=pools)
            route = self._route_of(task)
        elif route and is_midway and (others := [shape.pool for shape in route.shapes if shape.pool not in pools]):
            task = replace(task, pool=(*others, *pools))  # or the jobs that run there now would idle
            route = self._route_of(task)
        if route is None or (route.warning and not usual.warning):
            return None
        if duration and not asked.duration and _walltimes(route) == _walltimes(usual):
            return None  # it would change no job
        new_pools = tuple(shape.pool for shape in route.shapes)
        state = Autosized(asked, is_guess=True, may_cause_errors=has_less or new_pools != pools)
        return _Choice(task, state, () if route.shapes == usual.shapes else (*pools, *new_pools))

    def _is_like(self, name: str, others: tuple[str, ...]) -> bool:
        # A gang that raises is not tried again as asked, and another pool's GPUs may be of another kind.
        if name in others or self.asked.ranks or self.asked.gpus or not self.may_move:
            return name in others
        pools = self._rules.pools
        return any(
            all(getattr(pools[name], key) == getattr(pools[other], key) for key in _SURROUNDINGS)
            for other in others
            if name in pools and other in pools
        )

    def _route_of(self, task: Resources) -> Route | None:
        try:
            return self._rules.routes.route(task, "the task")
        except NoPoolFits:
            return None


def as_guessed(
    stage: Stage,
    requests_for: Callable[[Resources], GuessedRequests],
    is_midway: bool = False,
    guesses_memory: bool = True,
) -> Stage:
    """The stage with the requests that its guesses come to."""
    if not stage.guesses:
        return stage
    tasks = []
    for each, (memory, duration) in zip(stage.tasks, stage.guesses, strict=True):
        guess = Guess(memory if guesses_memory else None, duration)
        tasks.append(each._replace(request=requests_for(each.request).with_guess(guess, is_midway)[0]))
    return stage._replace(tasks=tuple(tasks), guesses=())


def _walltimes(route: Route) -> list[float | None]:
    return [shape.walltime for shape in route.shapes]
