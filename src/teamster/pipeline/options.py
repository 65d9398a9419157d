"""The settings of a target that are not resources: their types, checks and defaults."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from teamster.model import fields
from teamster.model.config import TARGET_DEFAULT_CHECKS
from teamster.model.errors import ConfigError
from teamster.model.keywords import ComputedResourceKeys
from teamster.model.resources import RESOURCE_CHECKS, Request, check_request
from teamster.values.formats import PICKLE, Format, check_format

ErrorPolicy = Literal["stop", "continue", "omit"]
check_errors = fields.one_of("stop", "continue", "omit")


class TargetKeys(ComputedResourceKeys, total=False):
    """What `Pipeline` and `Target.using` take. `Target.using` describes each key."""

    rerun: Literal["changed", "always", "never"] | None
    watch: Callable[[], object] | None
    version: str | float | None
    format: Literal["pickle", "json", "npy", "parquet"] | Format | None
    storage: Literal["worker", "driver"] | None
    errors: ErrorPolicy | None
    temporary: bool | None
    untracked: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


DEFAULT_OPTIONS: dict[str, object] = {
    "rerun": "changed",
    "watch": None,
    "version": None,
    "format": PICKLE,
    "storage": "worker",
    "errors": "stop",
    "temporary": False,
    "untracked": (),
}


def _check_watch(value: Any) -> object:
    try:
        inspect.signature(value).bind()
    except TypeError:
        raise ConfigError(f"{value!r} is not a function without arguments; write watch=lambda: ...") from None
    except ValueError:  # some builtins do not tell
        pass
    return value


def _check_version(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ConfigError(f'{value!r} is not a version; write text or a number, such as "2"')
    return str(value)


OPTION_CHECKS: dict[str, fields.Check] = {
    "rerun": fields.one_of("changed", "always", "never"),
    "watch": _check_watch,
    "version": _check_version,
    "format": check_format,
    "storage": fields.one_of("worker", "driver"),
    "errors": check_errors,
    "temporary": fields.flag,
    **TARGET_DEFAULT_CHECKS,
}


def check_settings(settings: Mapping[str, Any], where: str) -> tuple[Request, dict[str, Any]]:
    """Divide what was passed to `using` into resources and options."""
    resources = {key: value for key, value in settings.items() if key in RESOURCE_CHECKS}
    others = {key: value for key, value in settings.items() if key not in RESOURCE_CHECKS}
    options = fields.checked(others, OPTION_CHECKS | RESOURCE_CHECKS, where)
    return check_request(resources, where, functions=True), options
