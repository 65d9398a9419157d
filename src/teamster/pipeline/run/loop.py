"""A run: plan the graph, have what is outdated built, and record what comes back."""

from __future__ import annotations

import functools
import os
import queue
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from teamster.display import progress
from teamster.journal.events import Notice
from teamster.model.config import Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.units import format_time
from teamster.pipeline import spellings
from teamster.pipeline.graph import Graph
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.context import PlanContext, SplitRequest
from teamster.pipeline.plan.expansion import own_parts
from teamster.pipeline.plan.observed import undeclared_reads
from teamster.pipeline.plan.planner import Planner
from teamster.pipeline.plan.selection import Selection
from teamster.pipeline.plan.state import InFlightBranch, TargetState
from teamster.pipeline.remote.build import MissingInput
from teamster.pipeline.run.destinations import check_known_destinations
from teamster.pipeline.run.intents import IntentWriter, record_outcome
from teamster.pipeline.run.outlook import WorkAnnouncer
from teamster.pipeline.run.parameters import record_parameters
from teamster.pipeline.run.progress import Reporter, failure_of
from teamster.pipeline.run.publish import Publisher
from teamster.pipeline.run.resources import need_of
from teamster.pipeline.run.results import REPAIRABLE, ResultRecorder
from teamster.pipeline.run.submit import BranchSubmitter
from teamster.pipeline.run.temporary_files import TemporaryFileRemover
from teamster.runs.liveness import refuse_beside_detached_run
from teamster.store.compaction import close_run
from teamster.store.index import Store
from teamster.store.lag import LAG_VARIABLE, refresh
from teamster.store.projects import leased_store
from teamster.store.records import Result, State, StoreError, recipe_of
from teamster.tasks import garbage_collection
from teamster.tasks.client import TaskClient, TaskHandle
from teamster.tasks.cluster import Cluster, client_of, cluster_for
from teamster.values.project import unchanging

_TICK_SECONDS = 0.25
_HISTORY_SECONDS = 30.0
"""How often the history is saved during a run, since its driver may be killed."""
_MAX_IN_FLIGHT = 30_000
_ALWAYS_IN_FLIGHT = 500
"""So many branches of each target are submitted whatever the others have, since they may wait for other pools."""
_REST_BETWEEN_PLANS = 5
"""As a multiple of the time that a plan takes."""


class RunObserver(Protocol):
    """What a detached driver does at two points of a run."""

    is_launching: bool
    """The user is about to leave, so a target that cannot be built stops the run, whatever its `errors`."""

    def before_planning(self, context: PlanContext) -> None:
        """The store has taken in what jobs built after their driver had gone."""

    def before_building(self) -> None:
        """The plan has passed its checks, and has work for the cluster. It may be called again."""


def run_pipeline(
    graph: Graph,
    selection: Selection,
    config: Config,
    *,
    cluster: Cluster | None = None,
    errors: str | None = None,
    quiet: bool = False,
) -> None:
    if cluster is not None and not isinstance(cluster, Cluster):
        raise ConfigError(f"run(): cluster: a {type(cluster).__name__} is not a tm.Cluster")
    refuse_beside_detached_run(config)
    with garbage_collection.relaxed(), leased_store(config) as store, ExitStack() as stack:
        client = client_of(stack.enter_context(cluster_for(config)) if cluster is None else cluster)
        client.raise_if_closed()
        with progress(client.journal, quiet=quiet):
            run_on(client, graph, selection, store, errors, borrowed=cluster is not None)


def run_on(
    client: TaskClient,
    graph: Graph,
    selection: Selection,
    store: Store,
    errors: str | None,
    borrowed: bool = False,
    observer: RunObserver | None = None,
) -> None:
    context = PlanContext(graph, client.config, store, errors)
    # Each full collection reads every table of branches, so at the usual rate a run's time would be quadratic.
    with garbage_collection.relaxed():
        run = PipelineRun(context, selection, client, borrowed)
        try:
            with unchanging():
                run.run(observer)
        except (Exception, KeyboardInterrupt, SystemExit):
            # A cluster of the run's own is about to be closed, which ends its calls or keeps them as it should.
            run.abandon(abort=borrowed and not client.config.keep)
            raise
        finally:
            run.announcer.close()
            context.history.save()
    if run.failures:
        run.publisher.report_errors()
        failure = failure_of(run.planner.targets.values(), run.failures, run.planner.demand)
        raise failure from next(iter(run.failures.values()))
    run.publisher.raise_errors()


class PipelineRun:
    """Owns the planner and the tasks in flight. Only `_on_done` and `_stop` run outside the calling thread."""

    def __init__(self, context: PlanContext, selection: Selection, client: TaskClient, borrowed: bool) -> None:
        self._context = context
        self._store = context.store
        self._selection = selection
        self._journal = client.journal
        self._submitting_together = client.submitting_together
        self._interrupt_batches = client.interrupt_batches
        self._reporter = Reporter(client.journal)
        context.software.allow_building(lambda text: client.journal.write(Notice(text=text)))
        self._submitter = BranchSubmitter(context, client, self._reporter)
        self._recorder = ResultRecorder(context, self._reporter)
        self._intents = IntentWriter()
        self.publisher = Publisher(context, client.journal)
        self._remover = TemporaryFileRemover(context, self._reporter)
        self._running: dict[bytes, InFlightBranch] = {}
        self._handles: dict[bytes, TaskHandle[Any]] = {}
        self.planner = Planner(context, selection, self._running)
        self.announcer = WorkAnnouncer(client, self._running, is_alone=not borrowed)
        self.failures: dict[str, BaseException] = {}
        self._inbox: queue.SimpleQueue[tuple[Callable[[Any, Any], None], Any, Any]] = queue.SimpleQueue()
        self._helper_tasks: dict[bytes, TaskHandle[Any]] = {}
        self._unseen: list[tuple[InFlightBranch, Result, float]] = []
        """Results whose files do not show here yet, each with its deadline."""
        self._stopping = False
        self._recorded: set[str] = set()
        self._next_tick = self._next_plan = 0.0
        self._next_history = time.monotonic() + _HISTORY_SECONDS

    def run(self, observer: RunObserver | None = None) -> None:
        context = self._context
        self._reporter.planned(self.planner.targets.values())
        record_parameters(context, self.planner.targets, self._journal)
        self._recorder.take_in()
        if observer:
            observer.before_planning(context)
        self._start_plan()
        check_known_destinations(self.planner.targets.values())
        with self._submitting_together():
            refuse_all = observer is not None and observer.is_launching
            self._refuse_unplaceable(refuse_all)
            self._prepare_software(refuse_all)
            self._build_outdated(observer)
            if self._running:
                self.announcer.update(self.planner, self._stopping)
                self._record_progress()  # importing Dask comes next, and takes long on a slow file system
        while True:
            busy = self._running or self._helper_tasks
            if context.plan_again and not self._stopping and (not busy or time.monotonic() >= self._next_plan):
                self.planner = Planner(context, self._selection, self._running)
                self._start_plan()
            elif busy:
                self.announcer.update(self.planner, self._stopping)
                self._handle_finished()
            else:
                break
            self._build_outdated(observer)
        self._record_the_rest()
        self.publisher.finish(self.planner.targets)
        self._remover.update(self.planner, is_last=True)
        self._recorder.warn_of_hidden_dependencies(self.planner.targets.values())
        for name, warning in undeclared_reads(context, self.planner.targets):
            self._reporter.warned(name, name, warning)
        close_run(self._store, self._recorder.segments)
        if self.planner.demand and not self.failures:
            self.planner.demand.check_matches()
            self._reporter.left_outdated(self.planner.targets.values())

    def _build_outdated(self, observer: RunObserver | None) -> None:
        context = self._context
        if observer and not self._stopping and (self.planner.outdated or context.files.wanted or context.splits):
            observer.before_building()
        self._dispatch()

    def abandon(self, abort: bool) -> None:
        """Keep what has been built. What is still running stores itself, for the next run to take in."""
        self._stop()
        if abort:
            for future in self._futures():
                future.abort()
        with suppress(StoreError):
            self._record_the_rest()
            self._store.flush()

    def _start_plan(self) -> None:
        start = time.monotonic()
        self._recorded.clear()
        self.planner.touched.update(self.planner.targets)
        self._advance()
        self._next_plan = time.monotonic() + _REST_BETWEEN_PLANS * (time.monotonic() - start)

    def _refuse_unplaceable(self, refuse_all: bool) -> None:
        """Before any job: a target that is sure to be built, fits no pool and would stop the run, stops it now."""
        if not self.planner.outdated:
            return
        for target in self.planner.targets.values():
            would_stop = refuse_all or target.options["errors"] == "stop"
            if target.finished or not would_stop or target.definition.function is None:
                continue
            if (error := self._submitter.placement_error(target)) and (target.todo or _has_new_code(target)):
                self._fail_whole(target, error)

    def _prepare_software(self, refuse_all: bool) -> None:
        """Before any job, so that none waits for a build, and a run that lacks something stops at once."""
        for target in self.planner.targets.values():
            if self._stopping or target.finished:
                continue
            try:
                self._context.software.ready(target.definition)
            except ConfigError as error:
                if refuse_all or target.options["errors"] == "stop":
                    self._fail_whole(target, error)

    def _fail_whole(self, target: TargetState, error: BaseException) -> None:
        self.failures[target.name] = target.errors[0] = error
        target.outcome = State.FAILED
        self._reporter.failed(target.name, target.name, error)
        self._stop()

    def _advance(self) -> None:
        planner = self.planner
        planner.advance()
        for target, position in planner.failures:
            name, error = target.name if target.outcome else target.name_at(position), target.errors[position]
            self.failures[name] = error
            self._recorded.discard(target.name)  # a branch that was done fails if another overwrites its file
            self._reporter.failed(target.name, name, error)
            if target.options["errors"] == "stop" and not self._stopping:
                self._stop()
        planner.failures.clear()
        for target, position in planner.noted:
            self._reporter.noted(target, position)
        planner.noted.clear()

    def _dispatch(self) -> None:
        planner, running = self.planner, self._running
        while True:
            self._advance()
            if self._stopping:
                return
            if planner.outdated:
                self.announcer.begin(planner)
            for target in list(planner.outdated.values()):
                if target.read_before:  # its tasks will look for those values in the store
                    self._record_progress()
                    self._store.flush()
                while target.todo and (len(running) < _MAX_IN_FLIGHT or target.in_flight < _ALWAYS_IN_FLIGHT):
                    if self._stopping or planner.failures:
                        break
                    self._submit(target, target.todo.popleft())
                if not target.todo:
                    del planner.outdated[target.name]
            if not planner.failures:
                break
        self._start_helper_tasks()

    def _submit(self, target: TargetState, position: int) -> None:
        branch = InFlightBranch(target, position, target.result_keys[position])
        try:
            self.publisher.before_build(branch.key)
            handle = self._submitter.build(branch, functools.partial(self._on_done, self._branch_ended, branch))
        except Exception as error:
            return self._branch_failed(branch, error)
        self._running[branch.key] = branch
        self._handles[branch.key] = handle
        target.in_flight += 1
        if self._stopping:
            handle.withdraw()

    def _start_helper_tasks(self) -> None:
        context = self._context
        for path in [path for path in context.files.wanted if path not in self._helper_tasks]:
            self._start_helper_task(path, context.files.hashed, functools.partial(self._submitter.hash, path))
        for key, request in list(context.splits.items()):
            if isinstance(request, SplitRequest) and key not in self._helper_tasks:
                split = functools.partial(self._submitter.split, self.planner.targets[request.target], request.result)
                self._start_helper_task(key, self._value_split, split)

    def _start_helper_task(self, name: bytes, then: Callable[[bytes, Any], None], submit: Callable[[Any], Any]) -> None:
        def ended(name: bytes, future: TaskHandle[Any]) -> None:
            del self._helper_tasks[name]
            if not future.cancelled():
                then(name, future.exception() or future.result())
                self._context.plan_again = True

        try:
            self._helper_tasks[name] = submit(functools.partial(self._on_done, ended, name))
        except Exception as error:
            then(name, error)
            self._context.plan_again = True

    def _on_done(self, then: Callable[[Any, Any], None], about: object, future: TaskHandle[Any]) -> None:
        """On the driver's event loop, before it starts anything else."""
        self._inbox.put((then, about, future))
        if isinstance(about, InFlightBranch) and not self._stopping and not future.cancelled():
            error = future.exception()
            if error is not None and not isinstance(error, REPAIRABLE) and about.target.options["errors"] == "stop":
                self._stop()

    def _stop(self) -> None:
        self._stopping = True
        for future in self._futures():
            future.withdraw()
        self._interrupt_batches()

    def _futures(self) -> list[TaskHandle[Any]]:
        return list(self._handles.values()) + list(self._helper_tasks.values())

    def _handle_finished(self) -> None:
        with suppress(queue.Empty):
            messages = deque([self._inbox.get(timeout=max(0.0, self._next_tick - time.monotonic()))])
            messages += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
            self._context.files.look_again()
            while messages:
                then, about, future = messages.popleft()
                then(about, future)
        if time.monotonic() >= self._next_tick:
            unseen, self._unseen = self._unseen, []
            for branch, result, deadline in unseen:
                self._confirm(branch, result, deadline)
            self._advance()
            self._record_progress()
            self.publisher.update()
            if not self._context.plan_again:  # the next plan may find a use for a file
                self._remover.update(self.planner)
            self._store.flush()
            if time.monotonic() >= self._next_history:
                self._context.history.save()
                self._next_history = time.monotonic() + _HISTORY_SECONDS
            self._next_tick = time.monotonic() + _TICK_SECONDS

    def _branch_ended(self, branch: InFlightBranch, future: TaskHandle[Any]) -> None:
        target = branch.target
        if future.cancelled():
            self._retire(branch)
            if not self._stopping:
                self._branch_failed(branch, TeamsterError("it was cancelled, since its cluster was closed"))
            return
        used = future.resources
        assert branch.asked is not None
        if used is not branch.asked and (need := need_of(target.branch_at(branch.position), branch.asked, used)):
            self._store.note_need(target.name, need)
        try:
            if (error := future.exception()) is None:
                result = self._recorder.keep(target, future.result())
        except StoreError as unstored:
            error = unstored
        if error is not None:
            self._retire(branch)
            return self._branch_failed(branch, error)
        for warning in result.warnings:
            self._reporter.warned(target.name, target.name_at(branch.position), warning)
        if result.spoiled:
            warning = f"{result.spoiled}, so the next run will build it again"
            self._reporter.warned(target.name, target.name_at(branch.position), warning)
        self._confirm(branch, result, time.monotonic() + self._context.lag)

    def _confirm(self, branch: InFlightBranch, result: Result, deadline: float) -> None:
        """A branch is done once this machine sees its files. From then on, a missing one was really deleted."""
        try:
            unseen = self._recorder.first_unseen(branch.target, branch.position, result)
            if unseen and time.monotonic() > deadline:
                raise TeamsterError(
                    f"it wrote {unseen}, which does not show on {os.uname().nodename} even after "
                    f"{format_time(self._context.lag)}. Outputs must be on a file system that the driver shares. "
                    f"If that file system is only slow, raise {LAG_VARIABLE}"
                )
        except TeamsterError as error:
            self._retire(branch)
            return self._branch_failed(branch, error)
        if unseen:
            refresh(unseen)
            self._unseen.append((branch, result, deadline))
            return
        self._retire(branch)
        self._context.built.add(result.key)
        if self._is_current(branch):
            self.planner.succeed(branch.target, branch.position, result.key)

    def _retire(self, branch: InFlightBranch) -> None:
        del self._running[branch.key]
        branch.target.in_flight -= 1
        del self._handles[branch.key]

    def _is_current(self, branch: InFlightBranch) -> bool:
        """If not, the present plan has yet to reach the branch, and will find its outcome then."""
        return self.planner.targets[branch.target.name] is branch.target

    def _branch_failed(self, branch: InFlightBranch, error: BaseException) -> None:
        if self._context.absent.pop(branch.key, None) and isinstance(error, MissingInput):
            self._context.using_paths.add(branch.target.name)
            self._context.plan_again = True
            return
        if self._recorder.repair(branch.key, branch.target.upstream, error):
            return
        self._context.failed[branch.key] = error
        if self._is_current(branch):
            self.planner.fail(branch.target, branch.position, error)
        else:
            self.failures[branch.target.name_at(branch.position)] = error

    def _value_split(self, key: bytes, outcome: bytes | BaseException) -> None:
        request = self._context.splits.pop(key)
        assert isinstance(request, SplitRequest)
        target = self.planner.targets[request.target]
        if not isinstance(outcome, BaseException):
            self._recorder.keep(target, outcome)
            self._store.look_again()
        elif not self._recorder.repair(key, [target], outcome):
            self._context.splits[key] = outcome

    def _record_progress(self) -> None:
        touched, self.planner.touched = self.planner.touched, {}
        demand = self.planner.demand
        self._intents.update(touched.values())
        self.publisher.note_changes(touched.values())
        self._reporter.progress(touched.values(), demand)
        for target in touched.values():
            if target.finished:
                self._record(target)

    def _record_the_rest(self) -> None:
        if self.planner.demand:  # what is needed changes without a target being touched
            self.planner.touched.update(self.planner.targets)
        self._record_progress()
        for target in self.planner.targets.values():
            self._record(target)

    def _record(self, target: TargetState) -> None:
        if target.name in self._recorded:
            return
        self._recorded.add(target.name)
        self._submitter.forget(target)
        if target.listing == []:
            patterns = ", ".join(target.definition.patterns)
            self._reporter.warned(
                target.name, target.name, f"no file matches {patterns} in {self._context.project.root}"
            )
        record_outcome(target, self._selection.is_partial)


def _has_new_code(target: TargetState) -> bool:
    """Whether no stored result of a target that is not expanded can be of use, whatever comes from upstream."""
    if target.expanded or target.options["rerun"] == "always" or not target.results:
        return not target.expanded
    if target.options["rerun"] == "never" or target.options["version"] is not None:
        return False
    code = own_parts(target, ArgumentHasher(target.context)).parts[spellings.CODE]
    recipes = map(target.context.store.recipe, {recipe_of(key) for key in target.results})
    return all(recipe is not None and recipe.parts.get(spellings.CODE) != code for recipe in recipes)
