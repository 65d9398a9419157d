"""What a run has built and what has failed in it, carried from one driver to the next."""

import pickle
from contextlib import suppress
from pathlib import Path

import msgspec

from teamster.journal.folder import RunFolder, write_atomically
from teamster.pipeline.graph import TargetDefinition
from teamster.pipeline.plan.context import PlanContext
from teamster.values.wire import pickle_failure, unpickle_failure


def carry_over(folder: RunFolder, context: PlanContext, targets: list[TargetDefinition]) -> None:
    """Have this driver count the results of earlier ones as its own, and not try their failures again.

    Otherwise each driver would repeat the targets with `rerun="always"`, and a long one would never end.
    """
    file = folder.jobs / "newest.json"
    results = {target.name: context.store.results(target.name).values() for target in targets}
    if not file.exists():
        newest = {name: max((result.built for result in its), default=0.0) for name, its in results.items()}
        write_atomically(file, msgspec.json.encode(newest))
    newest = msgspec.json.decode(file.read_bytes(), type=dict[str, float])
    for target in targets:
        if context.options(target).get("temporary"):  # its files may have been deleted, which the planner must see
            continue
        for result in results[target.name]:
            if result.built > newest[target.name] and not any(each.temporary for each in result.value.files):
                context.built.add(result.key)
    context.failed = _SavedFailures(folder.jobs / "failures.pickle")


class _SavedFailures(dict[bytes, BaseException]):
    """Each one that is added is also appended to a file."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file
        with suppress(FileNotFoundError), file.open("r+b") as saved:
            end = 0
            with suppress(EOFError, pickle.UnpicklingError):
                while True:
                    key, error = pickle.load(saved)
                    super().__setitem__(key, unpickle_failure(error))
                    end = saved.tell()
            saved.truncate(end)  # a driver may have been killed in the middle of one

    def __setitem__(self, key: bytes, error: BaseException) -> None:
        super().__setitem__(key, error)
        with suppress(OSError), self._file.open("ab") as saved:
            saved.write(pickle.dumps((key, pickle_failure(error))))
