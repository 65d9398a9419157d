"""Leaving out of a text the values that look secret. They are recognised by their names, so this is a guess."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

HIDDEN = "<secret>"
_SHORTEST = 4
"""Hiding a shorter value wherever it occurs would garble the text. Beside its name it is still hidden."""
_MAX_DEPTH = 4
_MAX_SEARCHED = 1000
_SWITCHES = frozenset({"true", "false", "none"})
_SECRET_NAME = re.compile(
    r"(?i:password|passwd|passphrase|(?<![a-z])secrets?(?![a-z])|token(?![a-z])|credential|authorization"
    r"|(api|access|private|license|licence|auth)[-_.]?key)"
    # In lower case these are ordinary words of a program.
    r"|_(KEY|PASS|PWD|PAT|AUTH)$"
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
    """The values under names that look secret, in nested mappings and lists."""
    found: set[str] = set()
    if depth > _MAX_DEPTH:
        return found
    if isinstance(value, Mapping) and len(value) <= _MAX_SEARCHED * (1 if depth else 100):
        for name, inner in value.items():
            if isinstance(name, str) and type(inner) in (str, int) and looks_secret(name):
                found.add(str(inner))
            elif isinstance(inner, dict | list | tuple):
                found |= secrets_in(inner, depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value[:_MAX_SEARCHED]:
            if isinstance(inner, dict | list | tuple):
                found |= secrets_in(inner, depth + 1)
    return found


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
