"""The function that a view's or a target's slots run before their first task."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from teamster.model import fields
from teamster.model.errors import ConfigError


@dataclass(frozen=True)
class Initializer:
    """A request holds this in place of the function, since a function there stands for a value that it computes."""

    function: Callable[[], object] | str = field(compare=False)
    key: str = ""
    """The key of its pickle, once it has one. Tasks with the same key may use the same slots."""
    blobs: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """The blob with that key, and those that it refers to."""

    def imported(self) -> Callable[[], object]:
        """The function itself, also if it was given by name."""
        if not isinstance(self.function, str):
            return self.function
        try:
            function: Callable[[], object] = pkgutil.resolve_name(self.function)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"the initializer {self.function!r} cannot be imported ({error}). A target's results depend on its "
                "code, so name a function that the driver can import"
            ) from error
        return function


def check_initializer(value: object) -> Initializer:
    if callable(value):
        return Initializer(value)
    if not isinstance(value, str) or not re.fullmatch(r"[\w.]+:[\w.]+", fields.line(value)):
        raise ConfigError(f'{value!r} is not a function; pass the function without calling it, or "module:function"')
    return Initializer(value.strip())
