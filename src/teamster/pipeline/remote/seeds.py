"""Seeding `random` and NumPy for one call, and telling afterwards whether the seed can have mattered."""

import itertools
import random
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Self

from xxhash import xxh3_64_digest, xxh32_intdigest

from teamster.pipeline import spellings
from teamster.values import preloading
from teamster.worker import context

_NUMPY_RANDOM = "numpy.random"
_SEED_SIZE = 4


def seed_of(target: str, branch: bytes) -> int:
    """It has 32 bits, which is all that NumPy's legacy generator and scikit-learn accept."""
    return xxh32_intdigest(target.encode() + b"\0") ^ int.from_bytes(branch[:_SEED_SIZE])


def with_distinct_seeds(ids: Sequence[bytes]) -> Sequence[bytes]:
    """Of branches that would share a seed, all but the least id get a new one, whatever their order.

    The id changes, and not just the seed, so that no stored result stands for a call with another seed.
    """
    taken: set[bytes] = set()
    shared: set[bytes] = set()
    for branch in ids:
        start = branch[:_SEED_SIZE]
        if start in taken:
            shared.add(start)
        taken.add(start)
    if not shared:
        return ids
    renamed = {}
    for before, branch in itertools.pairwise(sorted(branch for branch in ids if branch[:_SEED_SIZE] in shared)):
        if before[:_SEED_SIZE] == branch[:_SEED_SIZE]:
            tries = (xxh3_64_digest(spellings.SEED_TAG + branch, attempt) for attempt in itertools.count())
            renamed[branch] = next(new for new in tries if new[:_SEED_SIZE] not in taken)
            taken.add(renamed[branch][:_SEED_SIZE])
    return [renamed.get(branch, branch) for branch in ids]


class Seeded:
    """NumPy is slow to import, so if the call is the first to use it, it is seeded as it is imported."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._numpy_start: object = None
        self.used = False

    def __enter__(self) -> Self:
        self._reads = context.seed_reads
        random.seed(self._seed)
        if module := sys.modules.get(_NUMPY_RANDOM):
            self._seed_numpy(module)
        else:
            sys.meta_path.insert(0, self)
            preloading.listeners.append(self._seed_if_among)
        return self

    def __exit__(self, *_: object) -> None:
        if self._seed_if_among in preloading.listeners:
            preloading.listeners.remove(self._seed_if_among)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        # Seeding again is quicker than copying the generator's state before and after the call.
        next_bits = random.getrandbits(128)
        random.seed(self._seed)
        drawn = next_bits != random.getrandbits(128) or _numpy_state() != self._numpy_start
        self.used = drawn or context.seed_reads != self._reads

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _NUMPY_RANDOM else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._seed_numpy(module)

            loader.exec_module = execute_and_seed
        return spec

    def _seed_if_among(self, modules: Mapping[str, ModuleType]) -> None:
        if _NUMPY_RANDOM in modules:
            self._seed_numpy(modules[_NUMPY_RANDOM])

    def _seed_numpy(self, module: ModuleType) -> None:
        module.seed(self._seed)
        self._numpy_start = _numpy_state()


def _numpy_state() -> object:
    if (module := sys.modules.get(_NUMPY_RANDOM)) is None:
        return None
    state = module.get_state(legacy=False)["state"]
    return [getattr(part, "tobytes", part.__str__)() for part in state.values()]
