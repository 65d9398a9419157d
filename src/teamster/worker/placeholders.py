"""Fills the placeholders of a shell command with values, quoted so that they stay text."""

import inspect
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from teamster.model.errors import ConfigError, TeamsterWarning

_STEP = r"\.(\w+)|\[([^\[\]{}\n]+)\]"
_PLACEHOLDER = r"(?<!\$)\{(?P<name>\w+)(?P<steps>(?:" + _STEP + r")*)\}"
_HERE_DOCUMENT = r"(?<!<)<<(?!<)-?\s*['\"]?(\w+)['\"]?[^\n]*(\n.*?)\n\s*\1\b"


def substitute(command: str, values: Mapping[str, object]) -> str:
    """Replace `{name}`, `{name[key]}` and `{name.attribute}` for each name in `values`. Other braces stay."""
    if not values:
        return command
    _refuse_here_documents(command, values)
    opened = [""]  # the quotes and brackets that are open; quoting starts again inside `$(...)`
    used = set()
    pieces, position = [], 0
    while match := _token_pattern(opened[-1]).search(command, position):
        pieces.append(command[position : match.start()])
        position = match.end()
        if match["name"] in values:
            used.add(match["name"])
            value = _look_up(match, values[match["name"]])
            pieces.append(_quoted(match[0], value, opened[-1]))
        elif match["name"]:  # not ours, so quotes inside its brackets count like any others
            pieces.append("{")
            position = match.start() + 1
        else:
            _track_quotes(opened, match[0])
            pieces.append(match[0])
    if unused := [name for name in values if name not in used]:
        _warn_of_unused(command, unused, values)
    return "".join(pieces) + command[position:]


def unquoted_placeholders(line: str) -> list[str]:
    """Those left in a filled command. Braces in quotes are another program's, as are GNU parallel's `{1}`."""
    bare = re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", " ", line, flags=re.DOTALL)
    return list(dict.fromkeys(match[0] for match in re.finditer(_PLACEHOLDER, bare) if not match["name"].isdigit()))


def _token_pattern(quote: str) -> re.Pattern[str]:
    pattern = _PLACEHOLDER + r"|\$\(|['\"`()]"
    if quote != "'":
        pattern += r"|\\."
    if quote in ("", "("):
        pattern += r"|(?<![^\s;])#[^\n]*"  # an apostrophe in a comment opens nothing
    return re.compile(pattern, re.DOTALL)


def _track_quotes(opened: list[str], token: str) -> None:
    quote = opened[-1]
    if quote == "'":
        if token == "'":
            opened.pop()
    elif token == (")" if quote == "(" else quote):
        opened.pop()
    elif token in ("$(", "`") or (quote != '"' and token in ("'", '"', "(")):
        opened.append(token[-1])


def _look_up(placeholder: re.Match[str], value: Any) -> object:
    for attribute, key in re.findall(_STEP, placeholder["steps"]):
        try:
            if attribute and not isinstance(value, Mapping):
                value = getattr(value, attribute)
            else:
                value = _item(value, attribute or key)
        except (LookupError, AttributeError, TypeError):
            known = f"; its keys are {', '.join(map(repr, value))}" if isinstance(value, Mapping) else ""
            raise ConfigError(
                f"{placeholder[0]} cannot be filled: the {type(value).__name__} has no {attribute or key!r}{known}"
            ) from None
    return value


def _item(container: Any, key: str) -> object:
    if quoted := re.fullmatch(r"(['\"])(.*)\1", key):
        return container[quoted[2]]
    is_text_key = isinstance(container, Mapping) and key in container
    if re.fullmatch(r"-?\d+", key) and not is_text_key:
        return container[int(key)]
    return container[key]


def _quoted(placeholder: str, value: object, quote: str) -> str:
    if quote == "`":
        raise ConfigError(f"{placeholder} stands between backticks, where it cannot be quoted; use $(...)")
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike | Mapping)
    items: Any = value if is_list else [value]
    arguments = [_as_text(placeholder, item) for item in items]
    if quote in ("'", '"'):
        return quote + shlex.quote(" ".join(arguments)) + quote
    return shlex.join(arguments)


def _as_text(placeholder: str, item: object) -> str:
    if item is None:
        raise ConfigError(f'the value of {placeholder} is or holds None; pass [] for no word, or "" for an empty one')
    if isinstance(item, Mapping):
        raise ConfigError(
            f"the value of {placeholder} is or holds a dict; write {placeholder[:-1]}[key]}} for one entry, "
            "or pass a list of its values"
        )
    if inspect.isroutine(item):
        raise ConfigError(f"the value of {placeholder} is a function; call it, and pass what it returns")
    text = os.fsdecode(item) if isinstance(item, str | bytes | os.PathLike) else str(item)
    if "\0" in text:
        raise ConfigError(f"the value of {placeholder} holds a NUL character, which no command can take; remove it")
    return text


def _refuse_here_documents(command: str, values: Mapping[str, object]) -> None:
    for document in re.finditer(_HERE_DOCUMENT, command, re.DOTALL):
        for match in re.finditer(_PLACEHOLDER, document[2]):
            if match["name"] in values:
                raise ConfigError(
                    f"{match[0]} stands in a here-document, where it cannot be quoted; "
                    f"set a variable first (x={match[0]}) and write $x there"
                )


def _warn_of_unused(command: str, unused: list[str], values: Mapping[str, object]) -> None:
    names = ", ".join(f"`{name}`" for name in unused)
    message = f"the command {command!r} has no placeholder for {names}; write {{{unused[0]}}} where its value belongs"
    if unfilled := [match[0] for match in re.finditer(_PLACEHOLDER, command) if match["name"] not in values]:
        message += f". Nothing was passed for {', '.join(unfilled)}"
    warnings.warn(message, TeamsterWarning, stacklevel=4)
