"""Targets that have been renamed: finding their results, and telling that one may have been."""

from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.spellings import PartKind, decode_label
from teamster.store.records import DIGEST_SIZE, Recipe, Result, branch_of, recipe_of


def under_former_name(target: TargetState, key: bytes) -> Result | None:
    """The result that the branch had before `teamster rename`. Its key starts with a digest of the old name."""
    for recipe_id in target.former_recipe_ids:
        if result := target.results.get(recipe_id + key[DIGEST_SIZE:]):
            return result
    return None


def likely_former_name(target: TargetState) -> str | None:
    """For a target without results: one that has left the pipeline, and had the same recipe."""
    context, store = target.context, target.context.store
    if target.results or target.definition.function is None or target.definition.picked_from is not None:
        return None
    parts = _deciding_parts(target.recipe, with_upstream=target.expanded)
    branch_ids = set(target.branches.ids) if target.branches is not None else set()
    candidates = []
    for name in store.names("manifest"):
        if name in context.graph.targets or (manifest := store.manifest(name)) is None:
            continue
        keys = [key for key in manifest.keys if key in store.results(name)]
        recipe = store.recipe(recipe_of(keys[0])) if keys and manifest.file == context.origin[1] else None
        if recipe is None or manifest.branched != target.branched:
            continue
        old = _deciding_parts(recipe, with_upstream=target.expanded)
        if old == parts if target.expanded else parts.items() <= old.items():
            candidates.append((sum(branch_of(key) in branch_ids for key in keys), name))
    return max(candidates)[1] if candidates else None


def _deciding_parts(recipe: Recipe, with_upstream: bool) -> dict[str | bytes, bytes]:
    """An upstream target counts by its value alone, since it may have been renamed too."""
    parts: dict[str | bytes, bytes] = {}
    for label, digest in recipe.parts.items():
        kind = decode_label(label).kind
        if kind is PartKind.UPSTREAM:
            if with_upstream:
                parts[digest] = digest
        elif kind is not PartKind.NAMED:
            parts[label] = digest
    return parts
