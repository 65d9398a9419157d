"""One pass over the graph, which decides for each branch whether it is up to date. It runs nothing.

A run settles the outdated branches as they end, and the plan goes on from there. When something is learnt that may
change earlier decisions (a large file's digest, that a deleted temporary file is needed, that a value is damaged), the
run starts a new planner, which picks up the branches that are running.
"""

from collections import deque
from collections.abc import Iterable, Mapping

from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.expansion import expand_call, expand_listing
from teamster.pipeline.plan.file_cache import Postponed
from teamster.pipeline.plan.reuse import Accept, ResultChecker
from teamster.pipeline.plan.state import InFlightBranch, TargetState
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
        definitions: Iterable[TargetDefinition],
        running: Mapping[bytes, InFlightBranch] | None = None,
        accept: Accept | None = None,
    ) -> None:
        """`definitions` come after those they depend on. Branches that `accept` chooses keep their last result."""
        self.context = context
        self.checker = ResultChecker(context, accept)
        self.targets: dict[str, TargetState] = {}
        self.outdated: dict[str, TargetState] = {}
        """Targets that have something in their `todo`."""
        self.touched: dict[str, TargetState] = {}
        self.failures: list[tuple[TargetState, int]] = []
        self._running = {} if running is None else running
        self._to_expand: deque[TargetState] = deque()
        self._to_follow: deque[tuple[TargetState, int]] = deque()
        context.plan_again = False
        for definition in definitions:
            self._add(definition)

    def advance(self) -> None:
        """Decide all that can be decided now."""
        while self._to_expand or self._to_follow:
            while self._to_follow:
                upstream, element = self._to_follow.popleft()
                for target, stream in upstream.followers:
                    for position in stream.positions_for(element, len(target.states)):
                        if target.states[position] == _WAITING:
                            self._check(target, position)
            if self._to_expand:
                self._expand(self._to_expand.popleft())

    def succeed(self, target: TargetState, position: int, key: bytes) -> None:
        target.result_keys[position] = key
        if key in self.context.built:
            target.built += 1
        self._settle(target, position, _DONE)

    def fail(self, target: TargetState, position: int, error: BaseException) -> None:
        target.errors[position] = error
        self.failures.append((target, position))
        self._settle(target, position, _LEFT_OUT if target.branched and target.options["errors"] == "omit" else _FAILED)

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

    def _expand(self, target: TargetState) -> None:
        if target.expanded or target.outcome is not None or self._keeps_its_result(target) or target.unmet:
            return
        self.touched[target.name] = target
        whole = target.definition.needed_whole()
        if any(up.outcome or ((up.name in whole or not up.branched) and not up.usable) for up in target.upstream):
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

        target.expand(1 if target.branches is None else len(target.branches))
        self._release(target.await_expansion)
        if listed:
            if target.last_manifest is None or target.last_manifest.keys != [listed.key]:
                self.context.built.add(listed.key)
            return self.succeed(target, 0, listed.key)
        for stream in target.streams:
            assert stream.streams_from is not None
            self.targets[stream.streams_from].followers.append((target, stream))
        if not target.states:
            self._release(target.await_finish)
        for position in range(len(target.states)):
            self._check(target, position)

    def _keeps_its_result(self, target: TargetState) -> bool:
        """An unbranched target with `rerun="never"` does not wait for what is upstream."""
        if target.options["rerun"] != "never" or target.branched or target.definition.function is None:
            return False
        try:
            if (result := target.earlier.get(b"")) is None or self.checker.fault_of(result):
                return False
        except Exception:  # the ordinary way will meet it again, and deal with it
            return False
        target.expand(1)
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

    def _check(self, target: TargetState, position: int) -> None:
        if target.streams:
            states = [stream.state(stream.element_for(position)) for stream in target.streams]
            if min(states) < _DONE:
                return None
            if max(states) != _DONE:
                return self._settle(target, position, _BLOCKED if {_FAILED, _BLOCKED} & {*states} else _LEFT_OUT)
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
            result = self.checker.usable_result(target, position, key)
            if result is None:
                self.checker.ask_for_temporary_files(target, position)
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
