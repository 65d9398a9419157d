"""Working out `Target.pick` on the driver, so that a small value needs no job. Other picks run as tasks."""

import time

from teamster.pipeline.picks import pick_entry
from teamster.pipeline.plan.sources import StoredSource
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.build import ValueEncoder
from teamster.store.records import Result, Value

LARGEST_LOADED = 2**20
_LARGEST_KEPT = 2**14
"""The picked value goes into the store's index, which every command reads."""


def pick_on_driver(target: TargetState, position: int, key: bytes) -> None:
    """Give the store a result under `key`, unless it has a good one or a task must make it."""
    context, whole = target.context, _picked_from(target, position)
    split = target.name in context.split_targets
    files = {file.path: file for file in whole.files}
    stored = target.results.get(key)
    is_complete = stored and not stored.spoiled and (stored.elements or not split)
    # The same content may have been built again in another folder.
    if stored and is_complete and all(file.path in files for file in stored.value.files):
        return
    if whole.ranks or (whole.place and whole.place.size > LARGEST_LOADED):
        return
    encoder = ValueEncoder(context.project, None)
    encoder.files = files
    try:
        with context.in_project():
            picked = pick_entry(context.loader.load(whole), target.definition.args[1])
            value, _ = encoder.keep(picked)
            if len(value.data) > _LARGEST_KEPT:
                return
            elements = encoder.take_apart(picked) if split else None
    except Exception:  # a task will meet it too, and report it; or succeed, with the software of its job
        return
    context.store.add(target.name, Result(key, value, time.time(), elements=elements))


def _picked_from(target: TargetState, position: int) -> Value:
    if not target.branched:
        return target.upstream[0].result_at(0).value
    source = target.sources[0]
    assert isinstance(source, StoredSource)
    return source.value(source.element_for(position))
