"""The packages that a parent may import ahead.

Any other might keep a random seed, the time or its process id as it is imported, or change another module. No
inspection finds all of that, and each child of the parent would get the same.
"""

import sys
from collections.abc import Iterable
from importlib.machinery import ExtensionFileLoader
from typing import Any

from teamster.worker.warm.plan import package_of

KNOWN = frozenset(
    {
        *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "xarray"),
        *("charset_normalizer", "cloudpickle", "dateutil", "joblib", "markupsafe", "narwhals", "packaging", "psutil"),
        *("pytz", "rich", "six", "threadpoolctl", "typing_extensions", "tzdata", "yaml"),
    }
)
"""Those of the first line, and what they import. They keep nothing random but NumPy's generators."""
_STANDARD_PREFIXES = ("teamster.", "_sysconfigdata", "__mp_main__", "_cython_", "cython_runtime")


def is_compiled(module: object) -> bool:
    return isinstance(_members(module).get("__loader__"), ExtensionFileLoader)


def is_standard(name: str) -> bool:
    """Whether it is Python's or Teamster's, or holds what all Cython modules of a process share."""
    return package_of(name) in sys.stdlib_module_names or name.startswith(_STANDARD_PREFIXES)


def file_of_module(module: object) -> str | None:
    path = _members(module).get("__file__")
    return path if isinstance(path, str) else None


def unknown(names: Iterable[str]) -> list[str]:
    """Those of the loaded modules that are neither Python's, Teamster's nor known. Some have a second name."""
    found = []
    for name in names:
        names_of_it = name, str(_members(sys.modules.get(name)).get("__name__", name))
        if not any(package_of(each) in KNOWN or is_standard(each) for each in names_of_it):
            found.append(name)
    return found


def _members(value: object) -> dict[str, Any]:
    """This runs none of the object's own code, which could wake a lazy module."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
