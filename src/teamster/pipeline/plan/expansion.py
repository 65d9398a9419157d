"""Working out a target's recipe and branches, once what it needs as a whole is there."""

import glob
import os
import time
from functools import partial

from teamster.model.errors import ConfigError
from teamster.pipeline import spellings
from teamster.pipeline.digests import combine
from teamster.pipeline.graph import Placeholder, TargetDefinition, check_flattenable
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import AxisSource, branches_of
from teamster.pipeline.plan.flattening import FlattenSource
from teamster.pipeline.plan.grouping import GroupSource
from teamster.pipeline.plan.joining import GrowingJoin
from teamster.pipeline.plan.released import former_id, note_recipe
from teamster.pipeline.plan.sources import BranchSource, ElementSource, LiteralSource, elements_of
from teamster.pipeline.plan.state import TargetState, first_skip
from teamster.store.records import Recipe, Result, TrackedFile, Value
from teamster.store.tracking import shown_as
from teamster.values.files import File
from teamster.values.hashing import UnhashableValue


def own_parts(target: TargetState, hasher: ArgumentHasher) -> Recipe:
    """The part of a recipe that is known whatever is upstream: code and options."""
    context, definition, options = target.context, target.definition, target.options
    parts: dict[str, bytes] = {}
    code = b""
    if options["version"] is None:
        parts[spellings.CODE] = hasher.on_code(definition.function)
        code = context.fingerprinter.of(definition.function).digest
        context.store.note_recipe(code, Recipe(_definition_parts(hasher.code.pop(code))))
    else:
        parts[spellings.VERSION] = combine(options["version"])
    format = options["format"]
    parts[spellings.FORMAT] = hasher.digest(format if isinstance(format, str) else (format.write, format.read))
    request = context.full_request(definition)
    if ranks := request.get("ranks"):
        parts[spellings.RANKS] = hasher.digest(ranks)
    if (initializer := request.get("initializer")) and definition.picked_from is None:
        with context.in_project():
            parts[spellings.INITIALIZER] = hasher.digest(initializer.imported())
        if hasher.placeholders:
            raise UnhashableValue("its `initializer` takes a target. Pass that to the target's function instead")
    return Recipe(parts | context.software.parts(definition), code)


def _recipe_of(
    target: TargetState, targets: dict[str, TargetState], hasher: ArgumentHasher
) -> tuple[Recipe, list[tuple[str, Placeholder]], list[TargetState]]:
    """Also returns the arguments that it branches over, and the targets that it takes whole."""
    context = target.context
    recipe = own_parts(target, hasher)
    if (watch := target.options["watch"]) is not None:
        if target.name not in context.watched:
            with context.in_project():
                context.watched[target.name] = watch()
        recipe.parts[spellings.WATCH] = hasher.digest(context.watched[target.name])
        hasher.code_files += hasher.files
        hasher.files = []

    arguments = target.arguments()
    axes: list[tuple[str, Placeholder]] = []
    whole: list[TargetState] = []
    for name in sorted(arguments):
        try:
            recipe.parts[spellings.argument_label(name)] = hasher.digest(arguments[name])
        except UnhashableValue as error:
            raise UnhashableValue(f"argument `{name}`: {error}") from None
        for placeholder in hasher.placeholders:
            if isinstance(placeholder.source, TargetDefinition):
                whole.append(targets[placeholder.source.name])
            else:
                axes.append((name, placeholder))
        hasher.placeholders = []
    return recipe, axes, whole


def _released_id(name: str, target: TargetState, targets: dict[str, TargetState]) -> bytes:
    hasher = ArgumentHasher(target.context, as_released=True)
    recipe, _, whole = _recipe_of(target, targets, hasher)
    hasher.check_complete()
    return combine(name, recipe.parts, [upstream.identity_by(hasher) for upstream in whole])


def expand_call(target: TargetState, targets: dict[str, TargetState]) -> None:
    context, definition = target.context, target.definition
    context.software.check_known(definition)
    hasher = ArgumentHasher(context)
    recipe, axes, whole = _recipe_of(target, targets, hasher)
    identities = [upstream.identity for upstream in whole]
    recipe_id = combine(target.name, recipe.parts, identities)
    former_ids = {name: combine(name, recipe.parts, identities) for name in context.store.former_names(target.name)}

    # The id is made. The parts that follow serve only to explain a change.
    recipe.parts.update(_file_parts(hasher.files + hasher.code_files))
    recipe.parts.update({spellings.upstream_label(upstream.name): upstream.identity for upstream in whole})
    for parts in hasher.code.values():
        recipe.parts.update(_definition_parts(parts))
    target.recipe, target.untracked = recipe, list(hasher.untracked)
    target.own_files = files = [*hasher.files, *(file for file in hasher.code_files if file.digest)]
    target.files = list(dict.fromkeys(files + [file for upstream in whole for file in upstream.outputs]))

    as_released = False
    if not hasher.unhashed:
        as_released = note_recipe(target, recipe_id, recipe, partial(_released_id, target.name, target, targets))
        target.former_recipe_ids = [
            former_id(target, id_, recipe, partial(_released_id, name, target, targets))
            for name, id_ in former_ids.items()
        ]
    sources = [make_source(target, name, placeholder, targets, hasher, as_released) for name, placeholder in axes]
    hasher.check_complete()
    target.expectations = hasher.expectations
    target.functions = [code for code in hasher.from_script if code is not definition.function]
    target.skipped_input = first_skip(whole)
    set_sources(target, sources)


def set_sources(target: TargetState, sources: list[AxisSource]) -> None:
    if any(source.branches.grows for source in sources):
        target.join = GrowingJoin(sources)
        target.branches = target.join.branches
    elif sources:
        target.branches = branches_of(sources)
    target.sources = sources
    target.streams = [source for source in sources if not source.always_ready]


def expand_listing(target: TargetState) -> Result:
    """Find and hash the files of `pipeline.files`."""
    context = target.context
    root = context.project.root
    paths: set[str] = set()
    for pattern in target.definition.patterns:
        exists = os.path.exists(root / pattern)
        if not exists and not glob.has_magic(pattern):
            raise ConfigError(f"{shown_as(os.fsencode(pattern))} does not exist; relative paths start from {root}")
        pattern = context.project.relative(pattern)  # the project's own path may hold brackets
        paths.update([pattern] if exists else glob.glob(pattern, root_dir=root, recursive=True))
    target.listing = sorted(File(path) for path in {os.path.normpath(path) for path in paths})
    hasher = ArgumentHasher(context)
    digest = hasher.digest(target.listing)
    hasher.check_complete()
    target.files, target.recipe = hasher.files, Recipe(_file_parts(hasher.files))
    target.recipe_id = key = combine(target.name, digest)
    context.store.note_recipe(key, target.recipe)
    known = target.results.get(key)
    if known is None or known.spoiled:
        context.store.add(target.name, Result(key, Value(digest, context.project.dumps(target.listing)), time.time()))
    return target.results[key]


def make_source(
    target: TargetState,
    argument: str,
    placeholder: Placeholder,
    targets: dict[str, TargetState],
    hasher: ArgumentHasher,
    as_released: bool,
) -> AxisSource:
    context, axis = target.context, placeholder.source
    over = axis.over
    upstream = targets[over.name] if isinstance(over, TargetDefinition) else None
    source: AxisSource
    if upstream is not None and axis.flattened:
        check_flattenable(upstream.definition)  # a notebook may have redefined it
        source = FlattenSource(upstream, context)
    elif upstream is None or upstream.listing is not None:
        own = ArgumentHasher(context, as_released)
        source = LiteralSource(
            over if upstream is None else upstream.listing or [], context, own, targets, axis.crossed
        )
        hasher.unhashed += own.unhashed
        hasher.from_script += own.from_script
        hasher.expectations |= own.expectations
        target.untracked += [sentence for sentence in own.untracked if sentence not in target.untracked]
    elif upstream.branched:
        source = BranchSource(upstream, context)
    else:
        source = ElementSource(upstream, context, elements_of(upstream, 0, repr(axis)))
    if axis.by is not None:
        source = GroupSource(source, axis.by, context)
    source.placeholder, source.argument = placeholder, argument
    return source


def _definition_parts(parts: dict[str, bytes]) -> dict[str, bytes]:
    return {spellings.definition_label(name): digest for name, digest in parts.items()}


def _file_parts(files: list[TrackedFile]) -> dict[str, bytes]:
    return {spellings.file_label(file.path): file.digest for file in files}
