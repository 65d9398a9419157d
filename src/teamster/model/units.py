"""Sizes and times, as people write them."""

import math
import re
from datetime import timedelta

from teamster.model.errors import ConfigError

MIB = 2**20
GIB = 2**30

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(?:i?b)?|b|bytes?)", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", re.ASCII)
_TIME_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*", re.ASCII)
_SECONDS_IN = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_LONGEST_TEXT = 64


class Bytes(int):
    """A size whose unit is settled, so that it may be passed where a bare number is refused."""

    __slots__ = ()


class Seconds(float):
    """A time whose unit is settled, so that it may be passed where a bare number is refused."""

    __slots__ = ()


def parse_memory(value: object) -> Bytes:
    """Read a size such as `"16GB"`. Every suffix is binary, as the batch systems have it."""
    if isinstance(value, Bytes):
        return value
    text = _spelled(value)
    if re.fullmatch(_NUMBER, text):
        raise ConfigError(f'{value!r} has no unit; write "{text}MB" or "{text}GB"')
    match = _SIZE.fullmatch(text)
    if not match:
        raise ConfigError(f'{value!r} is not a size; write a number and KB, MB, GB or TB, such as "16GB" or "1.5GB"')
    size = math.ceil(float(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))
    if size == 0:
        raise ConfigError(f'{value!r} is zero; write a size such as "100MB", or leave it out')
    return Bytes(size)


def parse_time(value: object) -> Seconds:
    """Read a time such as `"1h30m"`, `"2-12:00:00"` or a `timedelta`."""
    if isinstance(value, Seconds):
        return value
    if isinstance(value, timedelta) and value >= timedelta():
        return Seconds(value.total_seconds())
    text = _spelled(value)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return Seconds(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if re.fullmatch(_NUMBER, text):
        raise ConfigError(f'{value!r} has no unit; write "{text}s", "{text}m" or "{text}h"')
    if two := re.fullmatch(r"(\d+):(\d+)", text, re.ASCII):
        first, second = int(two[1]), int(two[2])
        raise ConfigError(f'{value!r} is ambiguous; write "{first}h{second}m" or "{first}m{second}s"')
    parts = _TIME_PART.findall(text)
    if not parts or _TIME_PART.sub("", text) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ConfigError(f'{value!r} is not a time; write it like "90s", "1h30m", "3d", "04:00:00" or "2-12:00:00"')
    return Seconds(sum(float(number) * _SECONDS_IN[unit] for number, unit in parts))


def parse_timeout(value: object) -> float | None:
    """How long to block. As in the standard library, a number is seconds and None is for ever."""
    return value if value is None or isinstance(value, int | float) else parse_time(value)


def format_memory(size: float) -> str:
    """Write a size so that `parse_memory` reads it back, to a tenth of its unit."""
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "KB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f}".removesuffix(".0") + unit
    return f"{size:.0f}B"


def format_time(seconds: float) -> str:
    """Write a time in its two largest units, so that `parse_time` reads it back."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms" if seconds > 0 else "0s"
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    largest = next(place for place, (amount, _) in enumerate(parts) if amount)
    return "".join(f"{amount}{unit}" for amount, unit in parts[largest : largest + 2] if amount)


def counted(number: float, noun: str) -> str:
    """`counted(2, "core")` is "2 cores"."""
    plural = "" if number == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{round(number, 3):,} {noun}{plural}"


def _spelled(value: object) -> str:
    text = " ".join(str(value).lower().split())
    if len(text) > _LONGEST_TEXT:
        raise ConfigError(f"{text[:20]!r}... is longer than a size or a time can be ({_LONGEST_TEXT} characters)")
    return text
