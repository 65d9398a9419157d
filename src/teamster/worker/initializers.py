"""Runs the initializers of a slot."""

import pkgutil
from collections.abc import Callable
from typing import Any

from teamster.values import wire
from teamster.worker.history import history


def run_initializer(load: Callable[[], Any], earlier: dict[str, Any], whose: str) -> dict[str, Any]:
    """Run what `load` unpickles. Returns what it, and those before it, have assigned to the script's globals.

    A script's functions each bring their own globals, so the slot copies these into each of them.
    """
    try:
        initializer = load()
        if isinstance(initializer, str):
            initializer = pkgutil.resolve_name(initializer)
        for names in wire.script_namespaces:
            names.update(earlier)
        namespaces = [(names, dict(names)) for names in wire.script_namespaces]
        wire.script_namespaces.clear()
        with history.initializing():
            initializer()
    except BaseException as error:
        error.add_note(f"This was raised by {whose} initializer.")
        raise
    assigned = dict(earlier)
    for names, before in namespaces:
        for name, value in names.items():
            may_have_changed = before.get(name) is not value or isinstance(value, dict | list | set)
            if may_have_changed and not name.startswith("__"):
                assigned[name] = value
    return assigned
