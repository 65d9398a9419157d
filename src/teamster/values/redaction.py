"""Leaving out of a text the values that look secret. They are recognised by their names, so this is a guess."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import islice, zip_longest
from types import ModuleType
from typing import Any

HIDDEN = "<secret>"
_SHORTEST = 4
"""Hiding a shorter value wherever it occurs would garble the text. Beside its name it is still hidden."""
_MAX_SEARCHED = (200, 200, 50, 20)
"""How many parts of a value are searched, at each depth."""
_SWITCHES = frozenset({"true", "false", "none"})
_SECRET_NAME = re.compile(
    r"(?i:password|passwd|passphrase|(?<![a-z])secrets?(?![a-z])|token(?![a-z])|credential|authorization|cookie"
    r"|(api|access|private|license|licence|auth)[-_.]?key)"
    # In lower case these are ordinary words of a program.
    r"|(^|_)(KEY|PASS|PW|PAT|AUTH)(_|$)|[A-Z]KEY$|_PWD$"
)
_NAME_OF_A_PLACE = re.compile(r"(?i)[-_.](file|path|dir|sock|url)$")
_WORD = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s;&|()'"\\])+"""
_NAME_BEFORE_VALUE = re.compile(r"(?<![\w.-])(?:([\w.-]+)=|(--[\w-]+)[ \t]+(?!-))")
_VALUE = re.compile(_WORD)
_IN_URL_OR_HEADER = re.compile(
    r"(://[^\s/:@]*:)[^\s/@]+(?=@)|(\b(?:Bearer|Authorization: (?:Basic|token)) )[\w.~+/=-]+"
)


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    """Whether a variable, parameter or option of this name probably holds a password or a key."""
    return _SECRET_NAME.search(name) is not None and not _NAME_OF_A_PLACE.search(name)


def secrets_in(value: object, depth: int = 0) -> set[str]:
    """The values under names that look secret, in a mapping and the dicts, lists and objects that it holds."""
    found: set[str] = set()
    for name, inner in _parts_of(value, depth):
        if type(inner) in (str, int):
            if isinstance(name, str) and looks_secret(name):
                found.add(str(inner))
        elif depth + 1 < len(_MAX_SEARCHED) and type(inner) is not float:
            found |= secrets_in(inner, depth + 1)
    return found


def _parts_of(value: Any, depth: int) -> Iterable[tuple[object, object]]:
    """With their names. Deep inside a large value there is data rather than settings, so less is searched there."""
    if depth == 0 and isinstance(value, Mapping):
        return value.items()
    parts: Iterable[tuple[object, object]] = ()
    if isinstance(value, dict):
        parts = dict.items(value)
    elif isinstance(value, list | tuple):
        parts = zip_longest(getattr(type(value), "_fields", ()), value)
    elif is_dataclass(type(value)):
        parts = ((field.name, getattr(value, field.name, None)) for field in fields(value))
    elif not isinstance(value, type | ModuleType):
        with suppress(AttributeError):
            parts = object.__getattribute__(value, "__dict__").items()
    return islice(parts, _MAX_SEARCHED[depth])


class Redactor:
    """Hides some known values, and whatever a text itself marks as secret, such as `--password x`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.secrets = {secret for secret in secrets if len(secret) >= _SHORTEST and secret.lower() not in _SWITCHES}
        longest_first = sorted(self.secrets, key=len, reverse=True)  # one may be a part of another
        self._known = re.compile("|".join(map(_however_quoted, longest_first))) if self.secrets else None

    def text(self, text: str) -> str:
        if self._known:
            text = self._known.sub(HIDDEN, text)
        if "=" in text or "--" in text:
            text = _hide_after_names(text)
        return _IN_URL_OR_HEADER.sub(lambda match: (match[1] or match[2]) + HIDDEN, text)

    def words(self, argv: Sequence[str]) -> list[str]:
        """Of a command line, where an option's value may be a word of its own."""
        shown = []
        for before, word in zip(["", *argv], argv, strict=False):
            is_option = before.startswith("--") and "=" not in before
            shown.append(HIDDEN if is_option and looks_secret(before) and word[:1] != "-" else self.text(word))
        return shown

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: HIDDEN if looks_secret(name) else self.text(value) for name, value in variables.items()}


def _however_quoted(secret: str) -> str:
    """A pattern. A shell's quoting puts quotes and backslashes around the characters that are special to it."""
    parts = []
    for plain, special in re.findall(r"([^'\"\\$`]+)|(['\"\\$`]+)", secret):
        parts.append(re.escape(plain) if plain else rf"['\"\\$`]{{1,{5 * len(special)}}}")
    return "".join(parts)


def _hide_after_names(text: str) -> str:
    parts, copied = [], 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        if name.start() < copied or not looks_secret(name[1] or name[2]):
            continue
        value = _VALUE.match(text, name.end())
        # A variable's name tells where the secret came from, and gives nothing away.
        if value and not re.fullmatch(r'"?\$\{?\w+\}?"?', value[0]):
            parts += [text[copied : value.start()], HIDDEN]
            copied = value.end()
    return "".join(parts) + text[copied:]
