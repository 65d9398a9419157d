"""What `Target.pick` does to one value, on the driver or in a slot."""

from collections.abc import Mapping
from typing import Any

from teamster.model.errors import TeamsterError
from teamster.model.fields import suggest

_MAX_SUGGESTED_FROM = 2000


def pick_entry(value: Any, entry: Any) -> Any:
    """`value[entry]`, or else the attribute of that name."""
    if hasattr(type(value), "__getitem__"):
        try:
            return value[entry]
        except (LookupError, TypeError, ValueError):
            pass
    # A dict that lacks the key "items" must not give its method.
    is_attribute = isinstance(entry, str) and hasattr(value, entry)
    if is_attribute and not (isinstance(value, Mapping | list | tuple | str) and callable(getattr(value, entry))):
        return getattr(value, entry)
    names = value if isinstance(value, Mapping) else [name for name in dir(value) if not name.startswith("_")]
    known = [name for name in names if isinstance(name, str)][:_MAX_SUGGESTED_FROM]
    hint = f"; {suggest(entry, known)}" if isinstance(entry, str) and known else ""
    raise TeamsterError(f"the value, a {type(value).__name__}, has no entry or attribute {entry!r}{hint}")
