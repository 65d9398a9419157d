"""A run: walk the graph, have what is outdated built, and record what comes back."""

from __future__ import annotations

import functools
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from teamster.model.config import Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.units import format_time
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.context import InFlightBranch, PlanContext
from teamster.pipeline.plan.expansion import CODE, own_parts
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.run.progress import Reporter, failure_of
from teamster.pipeline.run.resources import need_of
from teamster.pipeline.run.results import REPAIRABLE, ResultRecorder
from teamster.pipeline.run.submit import BranchSubmitter
from teamster.pipeline.targets import Target
from teamster.store.compaction import close_run
from teamster.store.index import Store
from teamster.store.lag import LAG_VARIABLE, refresh
from teamster.store.layout import Layout
from teamster.store.records import Result, State, StoreError, recipe_of
from teamster.tasks import garbage_collection

if TYPE_CHECKING:
    from teamster.pipeline.definition import Pipeline
    from teamster.tasks.cluster import Cluster
    from teamster.tasks.driver import Driver

_TICK_SECONDS = 0.25
_MAX_IN_FLIGHT = 30_000
_ALWAYS_IN_FLIGHT = 500
"""So many branches of each target are submitted whatever the others have, since they may wait for other pools."""
_REST_BETWEEN_WALKS = 5
"""As a multiple of the time that a walk takes."""


def run_pipeline(
    pipeline: Pipeline,
    names: Iterable[str | Target],
    config: Config,
    *,
    cluster: Cluster | None = None,
    errors: str | None = None,
    quiet: bool = False,
) -> None:
    from teamster.display import progress
    from teamster.tasks.cluster import Cluster, cluster_for, driver_of

    if cluster is not None and not isinstance(cluster, Cluster):
        raise ConfigError(f"run(): cluster: a {type(cluster).__name__} is not a tm.Cluster")
    targets = pipeline._select(names)
    with Store.leased(Layout.under(config.directory)) as store, ExitStack() as stack:
        driver = driver_of(stack.enter_context(cluster_for(config)) if cluster is None else cluster)
        if driver.refusal:
            raise driver.refusal.with_traceback(None)
        with progress(driver.journal, quiet=quiet):
            run_on(driver, pipeline, targets, store, errors, borrowed=cluster is not None)


def run_on(
    driver: Driver, pipeline: Pipeline, targets: list[Target], store: Store, errors: str | None, borrowed: bool = False
) -> None:
    run = PipelineRun(PlanContext(pipeline, driver.config, store, errors), targets, driver)
    # Each full collection reads every table of branches, so at the usual rate a run's time would be quadratic.
    garbage_collection.relax(run)
    try:
        run.to_the_end()
    except (Exception, KeyboardInterrupt, SystemExit):
        # A cluster of the run's own is about to be closed, which ends its calls or keeps them as it should.
        run.abandon(abort=borrowed and not driver.config.keep)
        raise
    finally:
        garbage_collection.restore(run)
    if run.failures:
        raise failure_of(run.walk.nodes.values(), run.failures) from next(iter(run.failures.values()))


class PipelineRun:
    """Everything happens in the calling thread, save `_heard`."""

    def __init__(self, session: PlanContext, targets: list[Target], driver: Driver) -> None:
        self._session = session
        self._store = session.store
        self._targets = targets
        self._reporter = Reporter(driver.journal)
        self._dispatcher = BranchSubmitter(session, driver, self._reporter)
        self._intake = ResultRecorder(session, self._reporter)
        self.walk = Planner(session, targets)
        self.failures: dict[str, BaseException] = {}
        self._inbox: queue.SimpleQueue[tuple[Callable[[Any, Any], None], Any, Any]] = queue.SimpleQueue()
        self._chores: dict[bytes, Any] = {}
        self._unseen: list[tuple[InFlightBranch, Result, float]] = []
        """Results whose files do not show here yet, each with its deadline."""
        self._stopping = False
        self._recorded: set[str] = set()
        self._next_tick = self._next_walk = 0.0

    def to_the_end(self) -> None:
        session = self._session
        self._reporter.planned(self.walk.nodes.values())
        self._intake.take_in()
        self._first_steps()
        self._refuse_misfits()
        while True:
            self._dispatch()
            busy = session.running or self._chores
            if session.walk_again and not self._stopping and (not busy or time.monotonic() >= self._next_walk):
                self.walk = Planner(session, self._targets)
                self._first_steps()
            elif busy:
                self._listen()
            else:
                break
        self._record_the_rest()
        self._intake.warn_of_hidden_dependencies(self.walk.nodes.values())
        close_run(self._store, self._intake.segments)

    def abandon(self, abort: bool) -> None:
        """Keep what has been built. What is still running stores itself, for the next run to take in."""
        self._stop()
        for future in self._futures() if abort else ():
            future.abort()
        with suppress(StoreError):
            self._record_the_rest()
            self._store.flush()

    def _first_steps(self) -> None:
        start = time.monotonic()
        self._recorded.clear()
        self.walk.touched.update(self.walk.nodes)
        self._advance()
        self._next_walk = time.monotonic() + _REST_BETWEEN_WALKS * (time.monotonic() - start)

    def _refuse_misfits(self) -> None:
        """Before any job: a target that is sure to be built, fits no pool and would stop the run, stops it now."""
        for node in self.walk.nodes.values() if self.walk.outdated else ():
            if node.finished or node.options["errors"] != "stop" or node.target._function is None:
                continue
            if (error := self._dispatcher.misfit(node)) and (node.todo or _has_new_code(node)):
                self._fail_whole(node, error)

    def _fail_whole(self, node: TargetState, error: BaseException) -> None:
        self.failures[node.name] = node.errors[0] = error
        node.verdict = State.FAILED
        self._reporter.failed(node.name, node.name, error)
        self._stop()

    def _advance(self) -> None:
        walk = self.walk
        walk.advance()
        for node, position in walk.failures:
            name, error = node.name if node.verdict else node.name_at(position), node.errors[position]
            self.failures[name] = error
            self._reporter.failed(node.name, name, error)
            if node.options["errors"] == "stop" and not self._stopping:
                self._stop()
        walk.failures.clear()

    def _dispatch(self) -> None:
        walk, running = self.walk, self._session.running
        while True:
            self._advance()
            if self._stopping:
                return
            for node in list(walk.outdated.values()):
                while node.todo and (len(running) < _MAX_IN_FLIGHT or node.in_flight < _ALWAYS_IN_FLIGHT):
                    if self._stopping or walk.failures:
                        break
                    self._submit(node, node.todo.popleft())
                if not node.todo:
                    del walk.outdated[node.name]
            if not walk.failures:
                break
        self._start_chores()

    def _submit(self, node: TargetState, position: int) -> None:
        ticket = InFlightBranch(node, position, node.keys[position])
        try:
            ticket.future = self._dispatcher.build(ticket, functools.partial(self._heard, self._branch_ended, ticket))
        except Exception as error:
            return self._branch_failed(ticket, error)
        self._session.running[ticket.key] = ticket
        node.in_flight += 1
        if self._stopping:
            ticket.future._withdraw()

    def _start_chores(self) -> None:
        session = self._session
        for path in [path for path in session.files.wanted if path not in self._chores]:
            self._start_chore(path, session.files.hashed, functools.partial(self._dispatcher.hash, path))
        for key, node in list(session.splits.items()):
            if isinstance(node, TargetState) and key not in self._chores:
                self._start_chore(key, self._value_split, functools.partial(self._dispatcher.split, node))

    def _start_chore(self, name: bytes, then: Callable[[bytes, Any], None], submit: Callable[[Any], Any]) -> None:
        def ended(name: bytes, future: Any) -> None:
            del self._chores[name]
            if not future.cancelled():
                then(name, future.exception() or future.result())
                self._session.walk_again = True

        try:
            self._chores[name] = submit(functools.partial(self._heard, ended, name))
        except Exception as error:
            then(name, error)
            self._session.walk_again = True

    def _heard(self, then: Callable[[Any, Any], None], about: object, future: Any) -> None:
        """On the driver's event loop, before it starts anything else."""
        self._inbox.put((then, about, future))
        if isinstance(about, InFlightBranch) and not self._stopping and not future.cancelled():
            error = future.exception()
            if error is not None and not isinstance(error, REPAIRABLE) and about.node.options["errors"] == "stop":
                self._stop()

    def _stop(self) -> None:
        self._stopping = True
        for future in self._futures():
            future._withdraw()

    def _futures(self) -> list[Any]:
        return [ticket.future for ticket in list(self._session.running.values())] + list(self._chores.values())

    def _listen(self) -> None:
        with suppress(queue.Empty):
            messages = deque([self._inbox.get(timeout=max(0.0, self._next_tick - time.monotonic()))])
            messages += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
            self._session.files.look_again()
            while messages:
                then, about, future = messages.popleft()
                then(about, future)
        if time.monotonic() >= self._next_tick:
            unseen, self._unseen = self._unseen, []
            for ticket, result, deadline in unseen:
                self._confirm(ticket, result, deadline)
            self._advance()
            self._record_progress()
            self._store.flush()
            self._next_tick = time.monotonic() + _TICK_SECONDS

    def _branch_ended(self, ticket: InFlightBranch, future: Any) -> None:
        node = ticket.node
        if future.cancelled():
            self._retire(ticket)
            if not self._stopping:
                self._branch_failed(ticket, TeamsterError("it was cancelled, since its cluster was closed"))
            return
        used = future._resources
        if used is not ticket.asked and (need := need_of(node.branch_at(ticket.position), ticket.asked, used)):
            self._store.note_need(node.name, need)
        try:
            if (error := future.exception()) is None:
                result = self._intake.keep(node, future.result())
        except StoreError as unstored:
            error = unstored
        if error is not None:
            self._retire(ticket)
            return self._branch_failed(ticket, error)
        for warning in result.warnings:
            self._reporter.warned(node.name, node.name_at(ticket.position), warning)
        if result.spoiled:
            warning = f"{result.spoiled}, so the next run will build it again"
            self._reporter.warned(node.name, node.name_at(ticket.position), warning)
        self._confirm(ticket, result, time.monotonic() + self._session.lag)

    def _confirm(self, ticket: InFlightBranch, result: Result, deadline: float) -> None:
        """A branch is done once this machine sees its files. From then on, a missing one was really deleted."""
        try:
            unseen = self._intake.first_unseen(ticket.node, ticket.position, result)
            if unseen and time.monotonic() > deadline:
                raise TeamsterError(
                    f"it wrote {unseen}, which does not show on {os.uname().nodename} even after "
                    f"{format_time(self._session.lag)}. Outputs must be on a file system that the driver shares. "
                    f"If that file system is only slow, raise {LAG_VARIABLE}"
                )
        except TeamsterError as error:
            self._retire(ticket)
            return self._branch_failed(ticket, error)
        if unseen:
            refresh(unseen)
            self._unseen.append((ticket, result, deadline))
            return
        self._retire(ticket)
        self._session.built.add(result.key)
        if self._is_current(ticket):
            self.walk.succeed(ticket.node, ticket.position, result.key)

    def _retire(self, ticket: InFlightBranch) -> None:
        del self._session.running[ticket.key]
        ticket.node.in_flight -= 1
        ticket.future = None

    def _is_current(self, ticket: InFlightBranch) -> bool:
        """If not, the present walk has yet to reach the branch, and will find its outcome then."""
        return self.walk.nodes[ticket.node.name] is ticket.node

    def _branch_failed(self, ticket: InFlightBranch, error: BaseException) -> None:
        if self._intake.repair(ticket.key, ticket.node.upstream, error):
            return
        self._session.failed[ticket.key] = error
        if self._is_current(ticket):
            self.walk.fail(ticket.node, ticket.position, error)
        else:
            self.failures[ticket.node.name_at(ticket.position)] = error

    def _value_split(self, key: bytes, outcome: bytes | BaseException) -> None:
        node = self._session.splits.pop(key)
        assert isinstance(node, TargetState)
        if not isinstance(outcome, BaseException):
            self._intake.keep(node, outcome)
            self._store.look_again()
        elif not self._intake.repair(key, [node], outcome):
            self._session.splits[key] = outcome

    def _record_progress(self) -> None:
        touched, self.walk.touched = self.walk.touched, {}
        for node in touched.values():
            self._reporter.progress(node)
            if node.finished:
                self._record(node)

    def _record_the_rest(self) -> None:
        self._record_progress()
        for node in self.walk.nodes.values():
            self._record(node)

    def _record(self, node: TargetState) -> None:
        if node.name in self._recorded:
            return
        self._recorded.add(node.name)
        self._dispatcher.forget(node)
        if node.listing == []:
            patterns = ", ".join(node.target._patterns)
            self._reporter.warned(node.name, node.name, f"no file matches {patterns} in {self._session.project.root}")
        if manifest := node.manifest():
            self._store.set_manifest(node.name, manifest)


def _has_new_code(node: TargetState) -> bool:
    """Whether no stored result of a target that has not opened can be of use, whatever comes from upstream."""
    if node.opened or node.options["rerun"] == "always" or not node.results:
        return not node.opened
    if node.options["rerun"] == "never" or node.options["version"] is not None:
        return False
    code = own_parts(node, ArgumentHasher(node.session)).parts[CODE]
    recipes = map(node.session.store.recipe, {recipe_of(key) for key in node.results})
    return all(recipe is not None and recipe.parts.get(CODE) != code for recipe in recipes)
