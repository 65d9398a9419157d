"""How a target stands while a run builds it, or after that run was killed.

A run writes an *intent* when it starts on a target: a manifest with the keys that it knows so far. It adds `Progress`
rows as more keys become known. A branch is finished once a new result has its key.
"""

from msgspec.structs import replace

from teamster.store.index import Store
from teamster.store.pickling import Project
from teamster.store.records import UNFINISHED, Manifest, State


def manifest_so_far(store: Store, target: str, intent: Manifest, project: Project) -> Manifest:
    """The intent, with the states that the stored results give its branches."""
    store.take_in()
    results = store.results(target)
    keys, states = list(intent.keys), bytearray(intent.states)
    labels = None if intent.labels is None else list(intent.labels)
    replaces, skips = dict(intent.replaces or {}), dict(intent.skips or {})
    added: dict[str, int] = {}
    added_keys = []
    for row in store.progress(target):
        position = added.get(row.label) if row.position is None else row.position
        if position is None:
            position = added[row.label] = len(keys)
            keys.append(b"")
            states.append(State.WAITING)
            if labels is not None:
                labels.append(row.label)
            if row.dict_key is not None:
                added_keys.append(project.loads(row.dict_key))
        keys[position], states[position], replaces[position] = row.key, State.OUTDATED, row.replaces

    for position, key in enumerate(keys):
        result = results.get(key)
        if states[position] not in UNFINISHED or result is None:
            continue
        if not result.spoiled and result.built != replaces.get(position):
            states[position] = State.DONE
            if result.skipped:
                states[position], skips[position] = State.SKIPPED, result.skipped
    dict_keys = intent.dict_keys
    if added_keys and dict_keys is not None:
        dict_keys = project.dumps([*project.loads(dict_keys), *added_keys])
    return replace(intent, keys=keys, states=bytes(states), labels=labels, dict_keys=dict_keys, skips=skips)


def is_settled(manifest: Manifest, positions: list[int]) -> bool:
    return all(manifest.states[position] not in UNFINISHED for position in positions)
