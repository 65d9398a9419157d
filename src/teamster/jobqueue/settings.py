"""Arguments, with Dask's configuration and dask-jobqueue's defaults behind them."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeVar

import dask
from dask.utils import parse_bytes, parse_timedelta

from teamster.model import fields
from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.units import Bytes

Value = TypeVar("Value")

JOB_DEFAULTS: dict[str, Any] = {
    "job_name": "dask-worker",
    **dict.fromkeys(["cores", "memory", "processes", "python", "nanny", "death_timeout", "local_directory", "shebang"]),
    **dict.fromkeys(["worker_command", "worker_extra_args", "job_script_prologue", "log_directory"]),
    **dict.fromkeys(["job_extra_directives", "job_directives_skip", "gpus", "tags"]),
}
RENAMED = {
    "extra": "worker_extra_args",
    "env_extra": "job_script_prologue",
    "job_extra": "job_extra_directives",
    "header_skip": "job_directives_skip",
}
_IN_CONFIGURATION = {"job_name": "name"}


class BadArgument(ConfigError, ValueError):
    """Also a `ValueError`, which is what dask-jobqueue raises."""


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn a `ConfigError` of the block into a `BadArgument` whose message starts with `where`."""
    try:
        yield
    except ConfigError as error:
        raise BadArgument(f"{where}: {error}") from None


def warn(text: str, category: type[Warning] = TeamsterWarning) -> None:
    """Point at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("teamster."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)


class Settings:
    """The values for one pool. An argument of None counts as not given."""

    def __init__(
        self, section: str, given: Mapping[str, Any], defaults: Mapping[str, Any], renamed: Mapping[str, str]
    ) -> None:
        for name in given.keys() - defaults.keys() - renamed.keys():
            raise ConfigError(f"unexpected keyword argument {name!r}; {fields.suggest(name, defaults)}")
        self._section, self.given = section, given
        self._values = {name: self._look_up(name, default) for name, default in defaults.items()}
        for old, new in renamed.items():
            if (value := self._look_up(old, None)) is not None:
                text = f"{old} has been renamed to {new}, and counts only while that is unset (see your YAML files too)"
                warn(text, FutureWarning)
                self._values[new] = self._values[new] or value

    def _look_up(self, name: str, default: Any) -> Any:
        if self.given.get(name) is not None:
            return self.given[name]
        key = _IN_CONFIGURATION.get(name, name).replace("_", "-")
        return dask.config.get(f"jobqueue.{self._section}.{key}", default)

    def is_argument(self, name: str) -> bool:
        return self.given.get(name) is not None

    def get(self, name: str, check: Callable[[Any], Value]) -> Value | None:
        if (value := self._values.get(name)) is None:
            return None
        with blaming(name if self.is_argument(name) else f"{name} (from jobqueue.{self._section} in Dask's config)"):
            return check(value)

    def texts(self, name: str) -> list[str]:
        """A single one, or whatever can be iterated, without those that are empty."""

        def check(value: object) -> list[str]:
            if isinstance(value, Mapping) and (lost := [each for each in value.values() if each not in (None, True)]):
                warn(f"{name}: as in dask-jobqueue, only the keys of a dict count, not {lost[0]!r}; write a list")
            is_single = isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable)
            entries: Any = [value] if is_single else value
            return [word(entry) for entry in entries if entry is not None and entry is not False and entry != ""]

        return self.get(name, check) or []


def word(value: object) -> str:
    """YAML reads an account such as 4711 as a number."""
    return str(value) if isinstance(value, Real) and not isinstance(value, bool) else fields.text(value)


def whole(least: int) -> Callable[[object], int]:
    """A check that also takes 8.0, which is what a division gives."""

    def check(value: object) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return fields.at_least(least)(value)

    return check


def line(value: object) -> str:
    return fields.line(word(value)) if value != "" else ""


def size(value: Any) -> Bytes:
    """As Dask reads sizes: `GB` is 10^9 and `GiB` 2^30, and a number is bytes."""
    try:
        if (number := parse_bytes(value)) > 0:
            return Bytes(number)
    except (ValueError, TypeError, AttributeError, OverflowError):
        pass
    raise ConfigError(f'{value!r} is not a size; write it like "24GB" or "24GiB"')


def size_or_zero(value: Any) -> int:
    """To Dask, no memory means no limit."""
    return 0 if re.fullmatch(r"0+(\.0*)? *[a-zA-Z]*", str(value)) else size(value)


def seconds(value: Any) -> float:
    """As Dask reads times: a number is seconds."""
    try:
        if (number := float(parse_timedelta(value))) >= 0:
            return number
    except (ValueError, TypeError, KeyError, IndexError, StopIteration):
        pass
    raise ConfigError(f'{value!r} is not a time; write it like "90s", "25m" or "2h"')
