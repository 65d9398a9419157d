"""What has changed around stored results without outdating them: installed packages, and the setup of pools."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from teamster.display.text import a_few
from teamster.model.pool import Pool
from teamster.pipeline.provenance.describing import known_secrets, setup_of
from teamster.store.index import Store
from teamster.store.provenance import Placement, PoolSetup, RunProvenance
from teamster.store.records import SHARED_ID_SIZE, Result
from teamster.values.packages import packages_in
from teamster.values.redaction import Redactor

# Every slot imports these, whatever its task.
_OUR_OWN = frozenset({"teamster", "cloudpickle", "msgspec", "xxhash", "psutil", "tblib"})


class ChangeFinder:
    """Owns the listings of the folders of packages, for one command."""

    def __init__(self, store: Store, pools: Mapping[str, Pool]) -> None:
        self._store = store
        self._pools = pools
        self._installed = cache(packages_in)

    def changes_since(self, results: Iterable[Result], named_pools: Iterable[str]) -> list[str]:
        """A sentence about each change. `named_pools` are those that the target asks for."""
        sentences: dict[str, None] = {}
        compared = set()
        for identity in dict.fromkeys(result.provenance[:SHARED_ID_SIZE] for result in results):
            placement = self._store.shared(identity, Placement)
            if placement is None or (placement.run, placement.pool, placement.packages) in compared:
                continue
            compared.add((placement.run, placement.pool, placement.packages))
            if run := self._store.shared(placement.run, RunProvenance):
                sentences |= dict.fromkeys(self._of_pools(run, placement.pool, list(named_pools)))
                sentences |= dict.fromkeys(self._of_packages(run, placement))
        return list(sentences)

    def _of_packages(self, run: RunProvenance, placement: Placement) -> Iterator[str]:
        for folder, versions in (self._store.shared(placement.packages, dict[str, dict[str, str]]) or {}).items():
            # What a job shared with its driver, the next job would share with this process.
            is_drivers = folder in run.search_path
            installed = self._installed(tuple(map(str, sys.path)) if is_drivers else (folder,))
            if not installed:  # only the nodes may have that folder
                continue
            for name, version in versions.items():
                now = installed[name].version if name in installed else "not installed"
                if now != version and name not in _OUR_OWN:
                    yield f"the package {name} was {version}, and is now {now}"

    def _of_pools(self, run: RunProvenance, used: str, named: list[str]) -> Iterator[str]:
        redactor = Redactor(known_secrets(self._pools.values()))
        if run.applies_pools:
            if used in self._pools:
                then, now = run.pools.get(used, PoolSetup()), setup_of(self._pools[used], redactor)
                yield from _differences(used, then, now)
            elif used in run.pools and self._pools:
                yield f"it was built under the `setup` and `env` of pool `{used}`, which is no longer declared"
            return
        candidates = [name for name in named or self._pools if name in self._pools]
        if candidates and all(self._pools[name].setup or self._pools[name].env for name in candidates):
            names = a_few([f"`{name}`" for name in candidates])
            yield f"it was built on `{run.backend}`, without the `setup` and `env` of pool {names}"


def _differences(pool: str, then: PoolSetup, now: PoolSetup) -> Iterator[str]:
    if then.setup != now.setup:
        before, after = (f"`{'; '.join(each.setup)}`" if each.setup else "empty" for each in (then, now))
        yield f"the `setup` of pool `{pool}` was {before}, and is now {after}"
    old, new = then.env or {}, now.env or {}
    for name in sorted({*old, *new}):
        if old.get(name) != new.get(name):
            before, after = (repr(each[name]) if name in each else "unset" for each in (old, new))
            yield f"{name} in the `env` of pool `{pool}` was {before}, and is now {after}"
