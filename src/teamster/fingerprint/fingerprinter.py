"""Makes the fingerprints of functions and classes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from teamster.fingerprint.follower import Follower, is_pipeline
from teamster.fingerprint.graph import CodeNode, combine, reach
from teamster.fingerprint.live import LiveHasher, bound_to
from teamster.fingerprint.syntax import Use
from teamster.values import overrides
from teamster.values.expected import EVERY_MODULE, Expectations, ImportValue
from teamster.values.files import File
from teamster.values.hashing import hash_value
from teamster.values.names import SCRIPT, is_script


@dataclass(frozen=True)
class CodeFingerprint:
    """Results are stored under `digest`; `parts` only explain a change. Its dicts and lists are shared: change none."""

    digest: bytes
    parts: dict[str, bytes]
    files: list[File]
    untracked: list[str]
    expectations: Expectations


class Fingerprinter:
    """Owns the fingerprints of one run, in the thread that plans it.

    It looks at each module and value once, so make a new one after any change. With `as_released`, it gives the
    digests of release 0.1.0, which missed some edits. They serve only to recognise what that release stored.
    `named` depends on what was reached before, so it first repeats all that the fingerprinter `beside` it was asked.
    """

    def __init__(
        self, root: Path, track: Sequence[str] = (), as_released: bool = False, beside: Fingerprinter | None = None
    ) -> None:
        self._beside = beside
        self._follower = Follower(root, track, as_released)
        self._fingerprints: dict[int | str, tuple[CodeFingerprint, object]] = {}  # with what keeps the id in use
        self._values: dict[int, tuple[bytes, CodeNode, object]] = {}
        self._reached: dict[frozenset[CodeNode], tuple[bytes, dict[str, bytes], CodeNode, Expectations]] = {}

    def of(self, code: object) -> CodeFingerprint:
        """The fingerprint of any callable or class."""
        if id(code) not in self._fingerprints:
            node = CodeNode()
            self._fingerprints[id(code)] = (self._finish(self._hash_callable(code, node), node), code)
        return self._fingerprints[id(code)][0]

    def named(self, name: str) -> CodeFingerprint:
        """The fingerprint of the class or function that `hash_value` met in a result, by the name that it gave."""
        if name not in self._fingerprints:
            if self._beside:
                for code in self._beside.codes():
                    self.of(code)
            module, _, qualified = name.partition(":")
            top, node = qualified.partition(".")[0], CodeNode()
            if top.isidentifier() and (module == SCRIPT or self._follower.is_pipeline_module(module)):
                for variables in self._scripts():
                    if top in variables:
                        node.edges.add(self._follower.variable(top, variables[top]))
                        break
                else:
                    node.untracked.add(f"{top}, which a result holds, is no longer defined.")
            elif top.isidentifier() and module:
                self._follower.imported.link(node, name, None, [Use((top,), module)], live=False)
                if reach(node.edges).guessed and (live := self._follower.imported.reached_live(module, top)):
                    node.edges = {live}
            self._fingerprints[name] = (self._finish(b"", node), name)
        return self._fingerprints[name][0]

    def codes(self) -> list[object]:
        """All that `of` has been asked about."""
        return [code for key, (_, code) in self._fingerprints.items() if isinstance(key, int)]

    def agrees_with(self, expected: ImportValue) -> bool:
        """Whether this process, which has imported the module, has the value that another one counted."""
        return self._follower.import_value(expected.module, expected.name, expected.steps) == expected.digest

    def changes_other_modules(self, name: str) -> bool:
        """Whether importing a module sets or registers something in another of the project's."""
        return self._follower.imported.changes_other_modules(name)

    def _scripts(self) -> list[dict[str, Any]]:
        """The globals that a script's name may be in, the likeliest first."""
        loaded = [name for name in list(sys.modules) if self._follower.is_pipeline_module(name)]
        found = [*self._follower.scripts.values(), *(vars(sys.modules[name]) for name in [*loaded, SCRIPT])]
        return sorted(found, key=lambda variables: not any(map(is_pipeline, list(variables.values()))))

    def _hash_callable(self, code: Any, node: CodeNode) -> bytes:
        """Hash the values bound to a callable one by one: many closures may share one, and `why` can name it."""
        bound: dict[str, object]
        if type(code) is functools.partial:
            digest, bound = (
                self._hash_callable(code.func, node),
                {str(index): value for index, value in enumerate(code.args)},
            )
            bound |= {f"{name}=": code.keywords[name] for name in sorted(code.keywords)}
            while type(code) is functools.partial:
                code = code.func
        elif type(code) is MethodType:
            digest, bound, code = self._hash_callable(code.__func__, node), {"self": code.__self__}, code.__func__
        elif name := self._follower.by_name(code, node):
            return combine([name])
        elif type(code) is FunctionType and self._follower.is_followed(code):
            digest, bound = self._follower.by_value(code, node), bound_to(code)
        else:
            label = self._follower.label(code)
            node.parts.append((label, self._value(code, label, node)))
            return node.parts[-1][1]
        for name, value in bound.items():
            label = f"{self._follower.label(code)}({name.strip('=.')})"
            node.parts.append((label, self._value(value, label, node)))
            digest = combine([digest, name, node.parts[-1][1]])
        return digest

    def _value(self, value: object, label: str, node: CodeNode) -> bytes:
        if id(value) not in self._values:
            found = CodeNode()
            self._values[id(value)] = (LiveHasher(self._follower, found, label).digest(value), found, value)
        digest, found, _ = self._values[id(value)]
        node.absorb(found)
        return digest

    def _finish(self, own: bytes, node: CodeNode) -> CodeFingerprint:
        edges = frozenset(node.edges)
        if edges not in self._reached:
            whole = reach(edges)
            expectations = self._expectations(whole)
            whole.parts += _overrides_in(expectations.unproven)
            digest = combine(piece for part in whole.parts for piece in part)
            self._reached[edges] = (digest, dict(whole.parts), whole, expectations)
        digest, parts, whole, expectations = self._reached[edges]
        if node.parts:
            parts = dict(parts)
            for name, part in node.parts:
                parts[name] = combine([parts.get(name, b""), part])
        untracked = sorted(whole.untracked | node.untracked)
        if packages := sorted(whole.packages | node.packages):
            untracked.append(
                f"Installed packages are not followed: {', '.join(packages)}. To follow one, name it in "
                "Pipeline(track=[...])."
            )
        root = self._follower.root
        # The order must not depend on where the project is.
        files = sorted(whole.files | node.files, key=lambda file: str(file).removeprefix(f"{root}/"))
        return CodeFingerprint(combine([own, digest]), parts, files, untracked, expectations)

    def _expectations(self, whole: CodeNode) -> Expectations:
        # A value may have been made from what another module read, so the modules that these import count too.
        unproven, waiting = set(whole.unproven), list(whole.unproven)
        while waiting:
            imported = set(self._follower.lookup.imported_by(waiting.pop())) - unproven
            unproven |= imported
            waiting += imported
        names = {EVERY_MODULE} if whole.picks_code_at_run_time else {module.name for module in unproven}
        return Expectations(frozenset(whole.import_values), frozenset(names))


def _overrides_in(modules: frozenset[str]) -> list[tuple[str, bytes]]:
    """Where a module's live values do not count, the files that it read do. So must what `--set` gave it."""
    parts = []
    for module, values in sorted(overrides.state.changed.items()):
        if module in modules or (EVERY_MODULE in modules and not is_script(module)):
            parts += [(f"{module}'s parameter {name}", hash_value(values[name])) for name in sorted(values)]
    return parts
