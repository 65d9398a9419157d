"""Arguments, parameters and pools as short texts without secrets."""

import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from teamster.model.pool import Pool
from teamster.pipeline.graph import Placeholder, TargetDefinition
from teamster.store.provenance import PoolSetup
from teamster.store.records import storable
from teamster.values import overrides
from teamster.values.names import SCRIPT, code_name
from teamster.values.redaction import HIDDEN, Redactor, looks_secret, secrets_in

_MAX_PARTS = 200
"""Of one value, counted over all its nested lists and dicts."""
_MAX_DEPTH = 10
_MAX_PARAMETERS = 1000
_LARGEST_WRITTEN_OUT = 100_000
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}


def known_secrets(pools: Iterable[Pool]) -> set[str]:
    """Those of this process's variables, of the pools' variables and of the parameters."""
    secrets = secrets_in(os.environ) | secrets_in(overrides.state.values)
    for pool in pools:
        secrets |= secrets_in(pool.env)
    return secrets


def setup_of(pool: Pool, redactor: Redactor) -> PoolSetup:
    env = {name: storable(value) for name, value in redactor.variables(pool.env).items()}
    return PoolSetup(tuple([storable(redactor.text(line), 20_000) for line in pool.setup]), env or None)


def describe_parameters(redactor: Redactor) -> dict[str, str]:
    """The values of all calls of `tm.params`, by dotted name."""
    describer, values = Describer(redactor), itertools.islice(overrides.state.values.items(), _MAX_PARAMETERS)
    return {storable(name): describer.text(value, name) for name, value in values}


def mark_of(placeholder: Placeholder) -> str:
    source = placeholder.source
    return f"<{source.name}>" if isinstance(source, TargetDefinition) else f"<element {placeholder.index}>"


class Describer:
    """Writes values much as `repr` does, with each target as `<name>`."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._room = 0

    def text(self, value: object, name: str = "") -> str:
        if type(value) is float or (type(value) is int and abs(value) < 2**64 and not looks_secret(name)):
            return repr(value)
        self._room = _MAX_PARTS
        try:
            return storable(self._named(name, value, 0))
        except Exception:  # a value that cannot be described can still be used
            return f"<{type(value).__name__}>"

    def _named(self, name: object, value: object, depth: int) -> str:
        if isinstance(name, str) and type(value) in (str, bytes, int) and looks_secret(name):
            return HIDDEN
        return self._any(value, depth + 1)

    def _any(self, value: Any, depth: int) -> str:
        self._room -= 1
        if isinstance(value, str):
            return repr(self._redactor.text(value[:_LARGEST_WRITTEN_OUT]))
        if type(value) is Placeholder:
            return mark_of(value)
        if depth > _MAX_DEPTH:
            return "..."
        if isinstance(value, dict):
            items = (f"{self._any(key, depth + 1)}: {self._named(key, value[key], depth)}" for key in value)
            return f"{{{self._joined(items, len(value))}}}"
        if brackets := _BRACKETS.get(type(value)):
            parts = (self._any(part, depth + 1) for part in value)
            return brackets[0] + self._joined(parts, len(value)) + brackets[1]
        if (fields := _fields_of(value)) is not None:
            items = (f"{name}={self._named(name, part, depth)}" for name, part in fields.items())
            return f"{type(value).__name__}({self._joined(items, len(fields))})"
        if isinstance(value, functools.partial):
            bound = [self._any(part, depth + 1) for part in (value.func, *value.args)]
            bound += [f"{name}={self._named(name, part, depth)}" for name, part in value.keywords.items()]
            return f"partial({', '.join(bound)})"
        if inspect.isroutine(value) or inspect.isclass(value):
            return code_name(value).removeprefix(f"{SCRIPT}:").replace(":", ".")
        if isinstance(value, bytes | bytearray) and len(value) > _LARGEST_WRITTEN_OUT:
            return f"<{len(value):,} bytes>"
        try:
            return self._redactor.text(repr(value)[:_LARGEST_WRITTEN_OUT])
        except Exception:
            return f"<{type(value).__name__}>"

    def _joined(self, texts: Iterable[str], total: int) -> str:
        kept = list(itertools.takewhile(lambda _: self._room >= 0, texts))
        return ", ".join(kept if len(kept) == total else [*kept, f"... ({total:,} in all)"])


def _fields_of(value: Any) -> Mapping[str, object] | None:
    """For the objects whose own `repr` would show a secret field, or only an address."""
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind) if field.repr}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=False))
    if kind.__repr__ is object.__repr__:
        return {name: part for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return None
