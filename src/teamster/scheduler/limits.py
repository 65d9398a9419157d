"""How many tasks may run at once over the whole cluster: `max_parallel`, and the tags of `[limits]`."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from teamster.model.errors import NoPoolFits
from teamster.model.resources import Resources
from teamster.scheduler.chunks import TaskChunk

_TOLERANCE = 1e-9


class LimitClaim(NamedTuple):
    """What one running task takes of one limit."""

    counter: tuple[str, Hashable]
    """Its kind ("tag", "view" or "group"), and which one of that kind."""
    amount: float
    limit: float


class Limits:
    """Owns the counts of what is in use. It runs on the scheduler's thread.

    A batch runs one call at a time, so it counts as one task.
    """

    def __init__(self, tags: Mapping[str, float]) -> None:
        self._tags = tags
        self._in_use: dict[Hashable, float] = {}
        self._held: dict[Hashable, tuple[LimitClaim, ...]] = {}

    def check(self, task: Resources, what: str) -> None:
        """Raises `NoPoolFits` if such a task could never start."""
        for (_, tag), amount, limit in self._tag_claims(task):
            if amount > limit + _TOLERANCE:
                raise NoPoolFits(
                    f"{what} asks for {tag}={amount:g} in all, and [limits] allows {limit:g}. "
                    "Ask for less, or raise that limit"
                )

    def claims_of(self, chunk: TaskChunk) -> tuple[LimitClaim, ...]:
        task = chunk.resources
        claims = self._tag_claims(task)
        if task.max_parallel is not None:
            counter = ("view", task.view) if task.view else ("group", chunk.info.group)
            claims.append(LimitClaim(counter, 1, task.max_parallel))
        return tuple(claims)

    def _tag_claims(self, task: Resources) -> list[LimitClaim]:
        ranks = task.ranks or 1
        return [
            LimitClaim(("tag", tag), amount * ranks, self._tags[tag]) for tag, amount in task.tags if tag in self._tags
        ]

    def allows(self, claims: tuple[LimitClaim, ...]) -> bool:
        return not claims or all(_room(claim, self._in_use) for claim in claims)

    def acquire(self, holder: Hashable, claims: tuple[LimitClaim, ...]) -> None:
        if claims:
            self._held[holder] = claims
            for claim in claims:
                self._in_use[claim.counter] = self._in_use.get(claim.counter, 0) + claim.amount

    def release(self, holder: Hashable) -> bool:
        """Whether it held anything."""
        claims = self._held.pop(holder, ())
        for claim in claims:
            left = self._in_use.pop(claim.counter, 0) - claim.amount
            if left > _TOLERANCE:
                self._in_use[claim.counter] = left
        return bool(claims)

    def share_out(self, waiting: Iterable[tuple[tuple[LimitClaim, ...], int]]) -> list[tuple[int, str]]:
        """For each number of similar tasks, in order: how many could start now, and what holds back the others."""
        in_use = defaultdict(float, self._in_use)
        shares = []
        for claims, count in waiting:
            tightest = min(claims, key=lambda claim: _room(claim, in_use))
            allowed = min(count, _room(tightest, in_use))
            for claim in claims:
                in_use[claim.counter] += allowed * claim.amount
            shares.append((allowed, self._describe(tightest)))
        return shares

    def _describe(self, claim: LimitClaim) -> str:
        (kind, tag), in_use = claim.counter, round(self._in_use.get(claim.counter, 0), 6)
        if kind == "tag":
            return f"[limits] has {tag} = {claim.limit:g} for the whole cluster, and {in_use:g} in use"
        return f"max_parallel is {claim.limit:.0f}, with {in_use:.0f} running"


def _room(claim: LimitClaim, in_use: Mapping[Hashable, float]) -> int:
    return max(math.floor((claim.limit - in_use.get(claim.counter, 0)) / claim.amount + _TOLERANCE), 0)
