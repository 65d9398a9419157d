"""Keeps the results of release 0.1.0 current, though today's fingerprints cover more than its did.

The first time that a recipe of that release is met, it is taken to stand for the target as it is then. From then on it
stands for nothing else, so an edit which only today's fingerprints see does rebuild the target.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from teamster.pipeline import spellings
from teamster.pipeline.digests import combine, digest_of
from teamster.pipeline.plan.state import TargetState
from teamster.store.records import Recipe, recipe_of

_ITSELF = b""


def note_recipe(target: TargetState, recipe_id: bytes, recipe: Recipe, released_id: Callable[[], bytes]) -> bool:
    """Set the id that the target's results are stored under. Returns whether that is one of the release's."""
    stored = _stored_recipes(target)
    target.recipe_id, is_released = _stored_id(target, stored, recipe_id, recipe, released_id)
    if target.recipe_id not in stored:
        target.context.store.set_recipe(target.recipe_id, replace(recipe, stands_for=_ITSELF))
    return is_released


def former_id(target: TargetState, recipe_id: bytes, recipe: Recipe, released_id: Callable[[], bytes]) -> bytes:
    """The id that results are stored under, where both ids are made from a name that the target used to have."""
    return _stored_id(target, _stored_recipes(target), recipe_id, recipe, released_id)[0]


def _stored_recipes(target: TargetState) -> dict[bytes, Recipe]:
    store = target.context.store
    return {key: found for key in set(map(recipe_of, target.results)) if (found := store.recipe(key))}


def _stored_id(
    target: TargetState, stored: dict[bytes, Recipe], recipe_id: bytes, recipe: Recipe, released_id: Callable[[], bytes]
) -> tuple[bytes, bool]:
    released = {key: found for key, found in stored.items() if found.stands_for != _ITSELF}

    meaning = recipe_id + _unseen_in_elements(target) if released else recipe_id
    claimed = next((key for key, found in released.items() if found.stands_for == meaning), None)
    if claimed is None and any(found.stands_for is None for found in released.values()):
        candidate = released_id()
        is_unclaimed = candidate in released and released[candidate].stands_for is None
        if is_unclaimed and (candidate == recipe_id or not _code_may_have_changed(recipe, stored.values())):
            claimed = candidate
            target.context.store.set_recipe(claimed, replace(recipe, stands_for=meaning))
    if claimed is not None:
        return claimed, True

    # The release may have given this id to code which has since lost something that it did not see.
    successor = combine(spellings.SUCCESSOR_TAG, recipe_id)
    return successor if recipe_id in released or successor in stored else recipe_id, False


def _unseen_in_elements(target: TargetState) -> bytes:
    """The branches of a released recipe keep the release's keys, so the recipe stands for what those leave out."""
    unseen: set[tuple[str, bytes]] = set()

    def on_code(code: object) -> bytes:
        parts = target.context.fingerprinter.of(code).parts
        unseen.update(parts.items() - target.context.released_fingerprinter.of(code).parts.items())
        return b""

    for axis in target.definition.axes():
        if isinstance(axis.over, list | dict):
            digest_of(axis.over, target.context.project, on_code=on_code)
    return combine(sorted(unseen)) if unseen else b""


def _code_may_have_changed(recipe: Recipe, stored: Iterable[Recipe]) -> bool:
    """Whether the target has had other code since the upgrade."""
    return any(found.stands_for is not None and found.code != recipe.code for found in stored)
