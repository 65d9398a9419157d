"""Tells joblib of the backend "teamster", whichever of the two is imported first.

joblib has no entry point for backends, and importing it takes far longer than `import teamster`, which loads this file.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def install() -> None:
    if "joblib" in sys.modules:
        _register(sys.modules["joblib"])
    else:
        sys.meta_path.insert(0, _JoblibFinder)


def _register(joblib: ModuleType) -> None:
    if hasattr(joblib, "register_parallel_backend"):  # a user's own joblib.py has none
        joblib.register_parallel_backend("teamster", _make_backend)


def _make_backend(**settings: Any) -> object:
    from teamster.integrations.joblib_backend import TeamsterBackend

    return TeamsterBackend(**settings)


class _JoblibFinder:
    """Finds joblib as the finders after it do, and registers the backend when its import ends."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "joblib":
            return None
        for finder in sys.meta_path[sys.meta_path.index(_JoblibFinder) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
