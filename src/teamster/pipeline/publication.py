"""The pattern of a `Target.publish`, and the path that it gives each file."""

import os
import re
import string
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from teamster.model import fields
from teamster.model.config import expand_path
from teamster.model.errors import ConfigError
from teamster.store.pickling import Project
from teamster.values.files import File

PublishMode = Literal["link", "copy", "symlink"]
"""STORED SPELLINGS, in `Published.mode`."""

_FIELD = re.compile(r"key|key\[(-?\d{1,9})\]|target|name", re.ASCII)
_VARIABLE_IN_BRACES = re.compile(r"(\$\$|\$\{\w+\})")


class _Field(NamedTuple):
    name: str
    position: int | None
    specification: str


@dataclass(frozen=True)
class Publication:
    pattern: str
    mode: str
    parts: tuple[str | _Field, ...]

    @property
    def folder(self) -> str:
        """The part of the pattern that no key can lead out of."""
        return os.path.dirname(self.parts[0]) if isinstance(self.parts[0], str) else ""

    def uses(self, field: str) -> bool:
        return any(isinstance(part, _Field) and part.name == field for part in self.parts)

    def path_for(self, target: str, key: Any, name: str, project: Project) -> str:
        """Absolute. Each value becomes part of one name in it."""
        pieces = [
            part if isinstance(part, str) else _FILLED + self._fill(part, target, key, name, project)
            for part in self.parts
        ]
        names = []
        for piece in "".join(pieces).split("/"):
            text = piece.replace(_FILLED, "")
            names.append(f"_{text}" if text != piece and text in ("", ".", "..") else text)
        return os.path.normpath(project.absolute("/".join(names)))

    def _fill(self, field: _Field, target: str, key: Any, name: str, project: Project) -> str:
        value = {"target": target, "name": name, "key": key}[field.name]
        try:
            if field.position is not None:
                value = (value if isinstance(value, tuple) else (value,))[field.position]
            if isinstance(value, tuple | File | PurePath) or not field.specification:
                value = _as_text(value, project)
            return re.sub(r"[/\0]", "_", format(value, field.specification))
        except (IndexError, TypeError, ValueError) as error:
            problem = f"it has no part {field.position}" if isinstance(error, IndexError) else error
            raise ConfigError(
                f"`{target}`: publish({self.pattern!r}) does not suit the key {key!r}: {problem}"
            ) from None


_FILLED = "\0"
"""Marks where a value was put in. No path can hold it."""


def _as_text(value: object, project: Project) -> str:
    if isinstance(value, tuple):
        return ",".join(_as_text(part, project) for part in value)
    return project.relative(os.path.normpath(value)) if isinstance(value, File | PurePath) else str(value)


def parse_publication(pattern: object, mode: object, where: str) -> Publication:
    checks = {"pattern": fields.line, "mode": fields.one_of("link", "copy", "symlink")}
    given = fields.checked({"pattern": pattern or "", "mode": mode or "link"}, checks, where)
    text = given["pattern"] + "{name}" if given["pattern"].endswith("/") else given["pattern"]
    # The braces of `${NAME}` are no field.
    escaped = _VARIABLE_IN_BRACES.sub(lambda match: match[0].replace("{", "{{").replace("}", "}}"), text)
    try:
        parsed = list(string.Formatter().parse(escaped))
    except ValueError as error:
        raise ConfigError(f"{where}: {text!r}: {error}; write {{{{ or }}}} for a brace") from None

    parts: list[str | _Field] = []
    literal = ""
    for before, field, specification, conversion in parsed:
        literal += before
        if field is None:
            continue
        match = _FIELD.fullmatch(field)
        if match is None or conversion or "{" in (specification or ""):
            raise ConfigError(f"{where}: {text!r} can hold only {{key}}, {{key[0]}}, {{target}} and {{name}}")
        parts += _literal(literal, not parts, where)
        parts.append(_Field(field.partition("[")[0], int(match[1]) if match[1] else None, specification or ""))
        literal = ""
    parts += _literal(literal, not parts, where)
    return Publication(given["pattern"], given["mode"], tuple(parts))


def _literal(text: str, is_start: bool, where: str) -> list[str]:
    if not text:
        return []
    if text.startswith("~") and not is_start:
        return ["~", *_literal(text[1:], False, where)]
    return [expand_path(text, where)]
