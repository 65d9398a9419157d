"""One pass over the graph, which decides for each branch whether it is up to date. It runs nothing.

A run settles the outdated branches as they end, and the plan goes on from there. When something is learnt that may
change earlier decisions (a large file's digest, that a deleted temporary file is needed, that a value is damaged), the
run starts a new planner, which picks up the branches that are running.
"""

from collections import deque
from collections.abc import Mapping

from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.branching import SkipCause, joint_state
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.expansion import expand_call, expand_listing
from teamster.pipeline.plan.file_cache import Postponed
from teamster.pipeline.plan.observed import depends_on, names_read_by
from teamster.pipeline.plan.output_paths import OutputPaths
from teamster.pipeline.plan.picking import pick_on_driver
from teamster.pipeline.plan.reuse import Accept, ResultChecker
from teamster.pipeline.plan.selection import Demand, Selection
from teamster.pipeline.plan.state import InFlightBranch, TargetState, first_skip
from teamster.pipeline.plan.temporary_files import TemporaryFiles
from teamster.store.records import State

# Plain numbers, since looking up an enum's member is slow in the innermost loop.
_WAITING, _OUTDATED, _DONE, _FAILED, _BLOCKED, _LEFT_OUT, _SKIPPED, _REPLACED = map(int, State)


class Planner:
    """Owns a `TargetState` for each target, and passes what becomes of a branch on to those that need it.

    It runs in the thread that called `run`.
    """

    def __init__(
        self,
        context: PlanContext,
        selection: Selection,
        running: Mapping[bytes, InFlightBranch] | None = None,
        accept: Accept | None = None,
    ) -> None:
        """Branches that `accept` chooses keep their last result."""
        self.context = context
        self.targets: dict[str, TargetState] = {}
        self.temporary_files = TemporaryFiles(context, self.targets)
        self.checker = ResultChecker(context, self.targets, self.temporary_files, accept)
        self.outdated: dict[str, TargetState] = {}
        """Targets that have something in their `todo`."""
        self.touched: dict[str, TargetState] = {}
        self.failures: list[tuple[TargetState, int]] = []
        self.noted: list[tuple[TargetState, int]] = []
        """Branches that raised `tm.Skip`, or whose groups lack members. The run reports them and clears the list."""
        self._output_paths = OutputPaths()
        self._running = {} if running is None else running
        self._to_expand: deque[TargetState] = deque()
        self._to_follow: deque[tuple[TargetState, int]] = deque()
        context.plan_again = False
        for definition in selection.definitions:
            self._add(definition)
        if not selection.is_partial:
            self._wait_for_targets_read()
        self.demand = Demand(selection, self.targets) if selection.is_partial else None

    def advance(self) -> None:
        """Decide all that can be decided now."""
        released = self.demand.released if self.demand else deque()
        while self._to_expand or self._to_follow or released:
            # A new source reads the states as they are, so all news must have been passed on before it is made.
            if self._to_follow:
                self._follow(*self._to_follow.popleft())
            elif released:
                target, position = released.popleft()
                target.states[position] = _WAITING
                self._check(target, position)
            else:
                self._expand(self._to_expand.popleft())

    def succeed(self, target: TargetState, position: int, key: bytes) -> None:
        target.result_keys[position] = key
        result = target.results[key]
        if result.value.files and (conflict := self._output_paths.claim(target, position, result)):
            # Never left out: what takes the other branches would get the overwritten file.
            target.errors[position] = conflict.error
            self.failures.append((target, position))
            self._take_back(conflict.target, conflict.position, conflict.error)
            return self._settle(target, position, _FAILED)
        if result.value.files:
            self.temporary_files.note_result(target, position, result)
        reason = result.skipped
        if reason or position in target.gaps:
            self.noted.append((target, position))
        if reason:
            return self._skip(target, position, SkipCause(target.name_at(position), reason))
        if key in self.context.built:
            target.built += 1
        self._settle(target, position, _DONE)

    def fail(self, target: TargetState, position: int, error: BaseException) -> None:
        target.errors[position] = error
        self.failures.append((target, position))
        self._settle(target, position, _LEFT_OUT if target.branched and target.options["errors"] == "omit" else _FAILED)

    def _take_back(self, target: TargetState, position: int, error: BaseException) -> None:
        """Fail a branch that was done, so that it is neither read, published nor passed on any more."""
        if target.states[position] != _DONE:
            return
        target.states[position] = _FAILED
        target.errors[position] = error
        if target.result_keys[position] in self.context.built:
            target.built -= 1
        self.failures.append((target, position))
        self.touched[target.name] = target

    def _skip(self, target: TargetState, position: int, cause: SkipCause) -> None:
        target.skips[position] = cause
        self._settle(target, position, _SKIPPED)

    def _follow(self, upstream: TargetState, upstream_position: int) -> None:
        for target, source in upstream.followers:
            for element in source.update(upstream_position):
                for position in source.element_map.positions_for(element):
                    if target.states[position] == _WAITING:
                        self._check(target, position)

    def _add(self, definition: TargetDefinition) -> None:
        target = TargetState(definition, self.context, [self.targets[up.name] for up in definition.upstream()])
        self.targets[target.name] = target
        whole = definition.needed_whole()
        for upstream in target.upstream:
            if upstream.branched and upstream.name not in whole:
                upstream.await_expansion.append(target)
            else:
                upstream.await_finish.append(target)
        target.unmet = len(target.upstream)
        if not target.unmet or (target.options["rerun"] == "never" and not target.branched):
            self._to_expand.append(target)

    def _wait_for_targets_read(self) -> None:
        """A target that called `tm.read` last time waits for what it read, unless that would make a cycle."""
        for target in self.targets.values():
            for name in sorted(names_read_by(target) & self.targets.keys()):
                if not depends_on(other := self.targets[name], target, or_waits=True):
                    target.read_before.append(other)
                    other.await_finish.append(target)
                    target.unmet += 1

    def _expand(self, target: TargetState) -> None:
        if target.expanded or target.outcome is not None or self._keeps_its_result(target) or target.unmet:
            return
        self.touched[target.name] = target
        if cause := self._skip_of_whole(target):
            target.skips[0] = cause
            return self._close(target, State.SKIPPED)
        whole = target.definition.needed_whole()
        for upstream in target.upstream:
            needs_its_value = upstream.name in whole or not upstream.branched or upstream.outcome is not None
            if needs_its_value and not upstream.usable:
                return self._close(target, State.BLOCKED)
        listed = None
        try:
            if target.definition.function is None:
                listed = expand_listing(target)
            else:
                expand_call(target, self.targets)
        except Postponed as reason:
            target.postponed = str(reason)
            return None
        except Exception as error:
            target.errors[0] = error
            self.failures.append((target, 0))
            return self._close(target, State.FAILED)

        target.add_branches(1 if target.branches is None else len(target.branches))
        self._release(target.await_expansion)
        if self.demand:
            self.demand.expanded(target)
        if listed:
            if target.last_manifest is None or target.last_manifest.keys != [listed.key]:
                self.context.built.add(listed.key)
            return self.succeed(target, 0, listed.key)
        for stream in target.streams:
            if stream.streams_from is not None:
                self.targets[stream.streams_from].followers.append((target, stream))
        if not target.states:
            self._release(target.await_finish)
        for position in range(len(target.states)):
            self._check(target, position)

    def _skip_of_whole(self, target: TargetState) -> SkipCause | None:
        """If only an argument that all branches share is skipped, the branches are still known, and each is skipped."""
        if not target.branched:
            return first_skip(target.upstream)
        over = [axis.over for axis in target.definition.axes()]
        return first_skip(self.targets[each.name] for each in over if isinstance(each, TargetDefinition))

    def _keeps_its_result(self, target: TargetState) -> bool:
        """An unbranched target with `rerun="never"` does not wait for what is upstream."""
        if target.options["rerun"] != "never" or target.branched or target.definition.function is None:
            return False
        try:
            if (result := target.earlier.get(b"")) is None or self.checker.fault_of(target, 0, result):
                return False
        except Exception:  # the ordinary way will meet it again, and deal with it
            return False
        target.add_branches(1)
        self.succeed(target, 0, result.key)
        return True

    def _close(self, target: TargetState, outcome: State) -> None:
        target.outcome = outcome
        self._release(target.await_expansion)
        self._release(target.await_finish)

    def _release(self, waiting: list[TargetState]) -> None:
        for target in waiting:
            target.unmet -= 1
            self.touched[target.name] = target
            if not target.unmet:
                self._to_expand.append(target)

    def _settle(self, target: TargetState, position: int, state: int) -> None:
        target.states[position] = state
        target.unsettled -= 1
        self.touched[target.name] = target
        if target.followers:
            self._to_follow.append((target, position))
        if not target.unsettled:
            self._release(target.await_finish)
        if self.demand and state != _REPLACED and target.is_stand_in(position):
            self.demand.resolved(target, position, ())

    def _replace(self, target: TargetState, stand_in: int, added: range) -> None:
        target.add_branches(len(added))
        self._settle(target, stand_in, _REPLACED)
        if self.demand:
            self.demand.resolved(target, stand_in, added)
        for position in added:
            self._check(target, position)

    def _inputs_are_ready(self, target: TargetState, position: int) -> bool:
        """If they never will be, this settles the branch."""
        if target.skipped_input is not None:
            self._skip(target, position, target.skipped_input)
            return False
        if target.join is not None:
            try:
                added = target.join.replace(position) if target.is_stand_in(position) else None
                if not target.is_stand_in(position) and target.join.match(position) and self.demand:
                    self.demand.rematched(target, position)
            except Exception as error:
                self.fail(target, position, error)
                return False
            if added is not None:
                self._replace(target, position, added)
                return False
            if self.demand and target.join.waits_for_a_peer(position):
                self.demand.rematched(target, position)

        inputs = [(source, source.element_for(position)) for source in target.sources_awaited_by(position)]
        states = [source.state(element) for source, element in inputs]
        if states.count(_DONE) == len(states):
            for source, element in inputs:
                if gap := source.gap(element):
                    target.gaps[position] = "; ".join(filter(None, [target.gaps.get(position), gap]))
            return True
        state = joint_state(states)
        if state is State.SKIPPED:
            source, element = inputs[states.index(_SKIPPED)]
            self._skip(target, position, source.skip_cause(element))
        elif state is not State.WAITING:
            errors = [source.error(element) for source, element in inputs]
            if own_error := next(filter(None, errors), None):
                self.fail(target, position, own_error)
            else:
                self._settle(target, position, state)
        return False

    def _check(self, target: TargetState, position: int) -> None:
        if target.streams or target.skipped_input:
            target.gaps.pop(position, None)
            target.notes.pop(position, None)
            if not self._inputs_are_ready(target, position):
                is_wanted = self.demand is None or position in self.demand.needed(target)
                if is_wanted and target.states[position] == _WAITING:
                    self.temporary_files.look_ahead(target, position)
                return None
        key = target.recipe_id + target.branch_at(position)
        try:
            for source in target.sources:
                key += source.identity(source.element_for(position))
        except Exception as error:
            return self._cannot_decide(target, position, error)
        target.result_keys[position] = key

        context = self.context
        if key in context.built:
            return self.succeed(target, position, key)
        if key in context.failed:
            return self.fail(target, position, context.failed[key])
        if branch := self._running.get(key):
            branch.target, branch.position = target, position
            target.states[position] = _OUTDATED
            target.in_flight += 1
            return None
        try:
            if target.definition.picked_from is not None:
                pick_on_driver(target, position, key)
            result = self.checker.usable_result(target, position, key)
            if result is None:
                if self.demand and self.demand.park_unless_needed(target, position):
                    target.states[position] = _OUTDATED
                    return None
                self.temporary_files.ask_for_inputs(target, position)
        except Exception as error:
            return self._cannot_decide(target, position, error)
        if result is not None:
            return self.succeed(target, position, result.key)
        target.states[position] = _OUTDATED
        target.todo.append(position)
        self.outdated[target.name] = self.touched[target.name] = target

    def _cannot_decide(self, target: TargetState, position: int, error: Exception) -> None:
        if isinstance(error, Postponed):
            target.notes[position] = str(error)
        else:
            self.fail(target, position, error)
