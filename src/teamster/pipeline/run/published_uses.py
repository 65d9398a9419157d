"""The paths that a plan's targets use, so that a run can tell when one of them is a published file."""

import os
from collections.abc import Iterator
from contextlib import suppress

from teamster.pipeline.plan.state import TargetState
from teamster.store.value_files import DamagedValue


def paths_taken_by(target: TargetState) -> Iterator[bytes]:
    """Those that it was given by name, and those that its tasks were seen to read."""
    for file in target.named_files():
        yield os.path.normpath(file.path)
    lists = {value.digest: value for result in target.stored_results() for value in result.reads}
    for value in lists.values():
        with suppress(DamagedValue):
            for file in target.context.reads_in(value).files:
                yield file.path


def paths_returned_by(target: TargetState) -> Iterator[bytes]:
    for result in target.stored_results():
        for file in result.value.files:
            yield os.path.normpath(file.path)
