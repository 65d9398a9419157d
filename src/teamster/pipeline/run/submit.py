"""Handing branches, and the chores that deciding about them takes, to the cluster."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from msgspec import structs

from teamster.model.errors import NoPoolFits, TeamsterError
from teamster.model.resources import Request, Resources, name_of
from teamster.pipeline.digests import combine
from teamster.pipeline.plan.context import InFlightBranch, PlanContext
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.build import Builder, hash_file
from teamster.pipeline.run.progress import Reporter
from teamster.pipeline.run.resources import BranchResources, head_start
from teamster.pipeline.run.specs import SpecFactory
from teamster.pipeline.targets import BranchAxis, Target
from teamster.protocol.messages import CallInfo
from teamster.store.pickling import Project, classes_reached_by
from teamster.store.records import encode

if TYPE_CHECKING:
    from teamster.tasks.driver import Driver

OnDone = Callable[[Any], None]


@dataclass
class _PreparedTarget:
    """What is worked out once for all branches of a target."""

    node: TargetState
    orders: SpecFactory
    requests: BranchResources
    code: Any


class BranchSubmitter:
    def __init__(self, session: PlanContext, driver: Driver, reporter: Reporter) -> None:
        self._session = session
        self._driver = driver
        self._reporter = reporter
        self._plans: dict[str, _PreparedTarget | tuple[TargetState, Exception]] = {}
        self._builders: dict[tuple[int, object], Builder] = {}
        self._fitting: set[Resources] = set()
        self._codes: dict[int, Any] = {}
        fans = (
            h.source for t in session.pipeline._targets.values() for h in t._holes if isinstance(h.source, BranchAxis)
        )
        self._branched_over = {fan._over.name for fan in fans if isinstance(fan._over, Target)}

    def misfit(self, node: TargetState) -> NoPoolFits | None:
        """For a target whose request does not depend on its arguments."""
        request = {**self._driver.config.defaults, **self._session.request(node.target)}
        return None if any(map(callable, request.values())) else self._misfit(Resources(**request), node.name)

    def build(self, ticket: InFlightBranch, on_done: OnDone) -> Any:
        node, position, key = ticket.node, ticket.position, ticket.key
        plan = self._plan_for(node)
        call = plan.orders.call(position)
        if not node.branched:
            call.order = plan.orders.order
        name = node.name_at(position)
        ticket.asked = plan.requests.asked_by(position)
        resources = plan.requests.remembered(position, ticket.asked)
        if resources is not ticket.asked:
            if self._misfit(resources, name):
                resources = ticket.asked
            else:
                self._reporter.say(node.name, head_start(name, ticket.asked, resources))
        call.in_gang = resources.ranks is not None
        # A call that replaces a result must not be mistaken for the one that made it.
        replaced = node.results.get(key)
        durable = combine(key, replaced and replaced.built).hex()
        info = CallInfo(node.name, name, durable, call.seed, plan.orders.directory(key), node.depth)
        return self._driver.submit(plan.code, (encode(call),), {}, resources, info, on_done=on_done)

    def forget(self, node: TargetState) -> None:
        self._plans.pop(node.name, None)

    def hash(self, path: bytes, on_done: OnDone) -> Any:
        resources = _for_chore(self._driver.config.defaults, "pool", "memory")
        return self._driver.submit(self._hash_code, (path,), {}, resources, CallInfo("hashing files"), on_done=on_done)

    def split(self, node: TargetState, on_done: OnDone) -> Any:
        orders, result = SpecFactory(node, split=True), node.result_at(0)
        if orders.by_driver:
            result = structs.replace(result, value=orders.carried(result.value))
        request = {**self._driver.config.defaults, **self._session.request(node.target)}
        resources = _for_chore(request, "memory", *["pool"] * (not request.get("gpus")))
        if (need := self._session.store.needs(node.name).get(b"")) and (need.memory or 0) > (resources.memory or 0):
            resources = replace(resources, memory=need.memory)
        code = self._driver.prepare(self._builder(node).split)
        arguments = (encode(result), orders.by_driver)
        return self._driver.submit(code, arguments, {}, resources, CallInfo(f"{node.name} elements"), on_done=on_done)

    @functools.cached_property
    def _hash_code(self) -> Any:
        return self._driver.prepare(functools.partial(hash_file, Project(self._session.project.root)))

    def _misfit(self, resources: Resources, name: str) -> NoPoolFits | None:
        if resources not in self._fitting:
            try:
                self._driver.check(resources, f"`{name}`")
            except NoPoolFits as error:
                return error
            self._fitting.add(resources)
        return None

    def _plan_for(self, node: TargetState) -> _PreparedTarget:
        plan = self._plans.get(node.name)
        if plan is None or (plan.node if isinstance(plan, _PreparedTarget) else plan[0]) is not node:
            try:
                plan = self._make_plan(node)
            except Exception as error:
                plan = node, error
            self._plans[node.name] = plan
        if not isinstance(plan, _PreparedTarget):
            raise plan[1].with_traceback(None)
        return plan

    def _make_plan(self, node: TargetState) -> _PreparedTarget:
        orders = SpecFactory(node, split=node.name in self._branched_over and not node.branched)
        requests = BranchResources(node, self._driver.config.defaults)
        builder = self._builder(node)
        if b"" not in node.keys:
            self._session.store.set_intent(node.name, node.as_it_stands())
        if node.branched or node.functions:
            own = replace(builder, order=encode(orders.order) if node.branched else b"", companions=node.functions)
            return _PreparedTarget(node, orders, requests, self._driver.prepare(own))
        if id(builder) not in self._codes:
            self._codes[id(builder)] = self._driver.prepare(builder)
        return _PreparedTarget(node, orders, requests, self._codes[id(builder)])

    def _builder(self, node: TargetState) -> Builder:
        session, function, format = self._session, node.target._function, node.options["format"]
        assert function is not None
        if (id(function), format) not in self._builders:
            try:
                project = Project(session.project.root, classes_reached_by((function, format)), session.project.home)
            except Exception as error:
                raise TeamsterError(
                    f"{name_of(function)}() cannot be sent to a job: {error}. Make what it uses inside the function"
                ) from error
            builder = Builder(session.store.layout, project, session.store.token, session.lag, function, format)
            self._builders[id(function), format] = builder
        return self._builders[id(function), format]


def _for_chore(request: Request, *kept: str) -> Resources:
    return Resources(**{key: request[key] for key in kept if key in request and not callable(request[key])})
