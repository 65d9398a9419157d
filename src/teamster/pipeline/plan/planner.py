"""One pass over the graph, which decides for each branch whether it is up to date. It runs nothing.

A run settles the outdated branches as they end, and the walk goes on from there. When something is learnt that may
change earlier decisions (a large file's digest, that a deleted temporary file is needed, that a value is damaged), the
run starts a new walk, which picks up the branches that are running.
"""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.expansion import open_call, open_listing
from teamster.pipeline.plan.file_cache import Postponed, Unhashed
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.targets import BranchAxis, Target
from teamster.store.records import Result, State, branch_of, inputs_of, recipe_of
from teamster.store.tracking import shown_as

# Plain numbers, since looking up an enum's member is slow in the innermost loop.
_WAITING, _OUTDATED, _DONE, _FAILED, _BLOCKED, _LEFT_OUT = map(int, State)


class Planner:
    def __init__(
        self, session: PlanContext, targets: Iterable[Target], accept: Callable[[TargetState, int], bool] | None = None
    ) -> None:
        """`targets` come after those they depend on. Branches that `accept` chooses keep their last result."""
        self.session = session
        self.nodes: dict[str, TargetState] = {}
        self.outdated: dict[str, TargetState] = {}
        """Nodes that have something in their `todo`."""
        self.touched: dict[str, TargetState] = {}
        self.failures: list[tuple[TargetState, int]] = []
        self.accepted: list[tuple[TargetState, int]] = []
        self._accept = accept
        self._to_open: deque[TargetState] = deque()
        self._to_follow: deque[tuple[TargetState, int]] = deque()
        self._gone: dict[bytes, bytes] = {}
        """The key of the result that each deleted temporary file belongs to."""
        self._strays: dict[str, dict[bytes, list[Result]]] = {}
        session.walk_again = False
        for target in targets:
            self._add(target)

    def advance(self) -> None:
        """Decide all that can be decided now."""
        while self._to_open or self._to_follow:
            while self._to_follow:
                upstream, element = self._to_follow.popleft()
                for node, stream in upstream.followers:
                    for position in stream.positions_for(element, len(node.states)):
                        if node.states[position] == _WAITING:
                            self._check(node, position)
            if self._to_open:
                self._open(self._to_open.popleft())

    def succeed(self, node: TargetState, position: int, key: bytes) -> None:
        node.keys[position] = key
        node.built += key in self.session.built
        self._settle(node, position, _DONE)

    def fail(self, node: TargetState, position: int, error: BaseException) -> None:
        node.errors[position] = error
        self.failures.append((node, position))
        self._settle(node, position, _LEFT_OUT if node.branched and node.options["errors"] == "omit" else _FAILED)

    def _add(self, target: Target) -> None:
        node = self.nodes[target.name] = TargetState(
            target, self.session, [self.nodes[up.name] for up in target._upstream()]
        )
        whole = _needed_whole(target)
        for upstream in node.upstream:
            streamed = upstream.branched and upstream.name not in whole
            (upstream.await_opening if streamed else upstream.await_finish).append(node)
        node.unmet = len(node.upstream)
        if not node.unmet or (node.options["rerun"] == "never" and not node.branched):
            self._to_open.append(node)

    def _open(self, node: TargetState) -> None:
        if node.opened or node.verdict is not None or self._keeps_its_result(node) or node.unmet:
            return
        self.touched[node.name] = node
        whole = _needed_whole(node.target)
        if any(up.verdict or ((up.name in whole or not up.branched) and not up.usable) for up in node.upstream):
            return self._close(node, State.BLOCKED)
        listed = None
        try:
            if node.target._function is None:
                listed = open_listing(node)
            else:
                open_call(node, self.nodes)
        except Postponed as reason:
            node.postponed = str(reason)
            return None
        except Exception as error:
            node.errors[0] = error
            self.failures.append((node, 0))
            return self._close(node, State.FAILED)

        node.open(1 if node.shape is None else len(node.shape))
        self._release(node.await_opening)
        if listed:
            if node.last_manifest is None or node.last_manifest.keys != [listed.key]:
                self.session.built.add(listed.key)
            return self.succeed(node, 0, listed.key)
        for stream in node.streams:
            stream.node.followers.append((node, stream))
        if not node.states:
            self._release(node.await_finish)
        for position in range(len(node.states)):
            self._check(node, position)

    def _keeps_its_result(self, node: TargetState) -> bool:
        """An unbranched target with `rerun="never"` does not wait for what is upstream."""
        if node.options["rerun"] != "never" or node.branched or node.target._function is None:
            return False
        try:
            if (result := node.earlier.get(b"")) is None or self._fault(result):
                return False
        except Exception:  # the ordinary way will meet it again, and deal with it
            return False
        node.open(1)
        self.succeed(node, 0, result.key)
        return True

    def _close(self, node: TargetState, verdict: State) -> None:
        node.verdict = verdict
        self._release(node.await_opening)
        self._release(node.await_finish)

    def _release(self, waiting: list[TargetState]) -> None:
        for node in waiting:
            node.unmet -= 1
            self.touched[node.name] = node
            if not node.unmet:
                self._to_open.append(node)

    def _settle(self, node: TargetState, position: int, state: int) -> None:
        node.states[position] = state
        node.unsettled -= 1
        self.touched[node.name] = node
        if node.followers:
            self._to_follow.append((node, position))
        if not node.unsettled:
            self._release(node.await_finish)

    def _check(self, node: TargetState, position: int) -> None:
        if node.streams:
            states = [stream.node.states[stream.element_for(position)] for stream in node.streams]
            if min(states) < _DONE:
                return None
            if max(states) != _DONE:
                return self._settle(node, position, _BLOCKED if {_FAILED, _BLOCKED} & {*states} else _LEFT_OUT)
        key = node.recipe_id + node.branch_at(position)
        try:
            for source in node.sources:
                key += source.identity(source.element_for(position))
        except Exception as error:
            return self._cannot_decide(node, position, error)
        node.keys[position] = key

        session = self.session
        if key in session.built:
            return self.succeed(node, position, key)
        if key in session.failed:
            return self.fail(node, position, session.failed[key])
        if ticket := session.running.get(key):
            ticket.node, ticket.position = node, position
            node.states[position] = _OUTDATED
            node.in_flight += 1
            return None
        try:
            result = self._usable_result(node, position, key)
            if result is None and self._gone:
                self._ask_for_temporary_files(node, position)
        except Exception as error:
            return self._cannot_decide(node, position, error)
        if result is not None:
            return self.succeed(node, position, result.key)
        node.states[position] = _OUTDATED
        node.todo.append(position)
        self.outdated[node.name] = self.touched[node.name] = node

    def _cannot_decide(self, node: TargetState, position: int, error: Exception) -> None:
        if isinstance(error, Postponed):
            node.notes[position] = str(error)
        else:
            self.fail(node, position, error)

    def _usable_result(self, node: TargetState, position: int, key: bytes) -> Result | None:
        rerun = node.options["rerun"]
        if rerun == "always":
            node.notes[position] = 'it has rerun="always"'
            return None
        result = node.results.get(key)
        accepting = False
        if rerun == "never":
            result = node.earlier.get(branch_of(key))
        elif result is None and node.results:
            accepting = self._accept is not None and self._accept(node, position)
            result = node.earlier.get(branch_of(key)) if accepting else self._stray_for(node, key)
        if result is None:
            return None
        if fault := self._fault(result):
            node.notes[position] = fault
            return None
        if doubted := result.assumes and rerun != "never" and self._broken_assumption(result):
            if not (accepting := self._accept is not None and self._accept(node, position)):
                node.notes[position] = f"its job may have read another {shown_as(doubted)}, edited during that run"
                return None
            result = replace(result, assumes=())
        if doubted or (result.key != key and rerun != "never"):
            sources = tuple([(file.path, file.digest) for file in node.element_files(position)])
            result = replace(result, key=key, origin=result.origin or result.key, sources=sources)
            self.session.store.add(node.name, result)
            self.accepted += [(node, position)] * accepting
        return result

    def _broken_assumption(self, result: Result) -> bytes | None:
        return next((path for path, digest in result.assumes if self.session.digest_at(path) != digest), None)

    def _stray_for(self, node: TargetState, key: bytes) -> Result | None:
        """The result of a branch that is gone, if it had the same inputs and its seed made no difference.

        A branch goes by its key, or by the element at the head of its chain. That may change while its inputs do not.
        """
        if node.shape is None or node.last_manifest is None:
            return None
        if node.name not in self._strays:
            present = set(node.shape.ids)
            self._strays[node.name] = {}
            for old in node.last_manifest.keys:
                result = node.results.get(old)
                if result and recipe_of(old) == node.recipe_id and branch_of(old) not in present:
                    self._strays[node.name].setdefault(inputs_of(old), []).extend([result] * (not result.used_seed))
        strays = self._strays[node.name].get(inputs_of(key))
        return strays.pop() if strays else None

    def _fault(self, result: Result) -> str | None:
        """Why a result cannot be used as it is."""
        session = self.session
        if result.spoiled:
            return result.spoiled
        for value in result.values():
            if value.place and not session.store.holds(value.place):
                return "its stored value is missing"
        unhashed = None
        for output in result.value.files:
            found = session.files.current(output.path, output)
            if found is None:
                unhashed = output.path
            elif found.digest == output.digest:
                continue
            elif found.digest:
                return f"{shown_as(output.path)}, which it returned, was altered"
            elif not output.temporary:
                return f"{shown_as(output.path)}, which it returned, is missing"
            elif result.key in session.needed:
                return f"its temporary file {shown_as(output.path)} was deleted, and outdated work needs it"
            else:
                self._gone.setdefault(output.path, result.key)
        if unhashed:
            raise Unhashed(unhashed)
        return None

    def _ask_for_temporary_files(self, node: TargetState, position: int) -> None:
        gone = [file.path for file in (*node.files, *node.element_files(position)) if file.path in self._gone]
        if owners := {self._gone[path] for path in gone} - {node.keys[position]}:
            self.session.walk_again |= not owners <= self.session.needed
            self.session.needed |= owners
            raise Postponed(f"it needs the temporary file {shown_as(gone[0])}, which was deleted")


def _needed_whole(target: Target) -> set[str]:
    """The upstream targets that are arguments as they are, and not only branched over."""
    holes = [
        inner for hole in target._holes for inner in (hole.source._holes if type(hole.source) is BranchAxis else [hole])
    ]
    return {hole.source.name for hole in holes}
