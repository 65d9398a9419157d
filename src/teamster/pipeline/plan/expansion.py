"""Working out a target's recipe and branches, once what it needs as a whole is there."""

import glob
import os
import time

from teamster.model.errors import ConfigError, TeamsterError
from teamster.pipeline.digests import combine, id_of
from teamster.pipeline.plan.argument_hashing import ArgumentHasher
from teamster.pipeline.plan.branching import AxisSource, BranchSource, ElementSource, LiteralSource, shape_of
from teamster.pipeline.plan.file_cache import Postponed
from teamster.pipeline.plan.state import TargetState
from teamster.pipeline.remote.calls import Placeholder
from teamster.pipeline.targets import Target
from teamster.store.records import Elements, Recipe, Result, TrackedFile, Value, storable
from teamster.store.tracking import path_of, shown_as
from teamster.values.files import File
from teamster.values.hashing import UnhashableValue

ARGUMENT = "argument "
CODE = "its code"


def own_parts(node: TargetState, found: ArgumentHasher) -> Recipe:
    """The part of a recipe that is known whatever is upstream: code and options."""
    session, target, options = node.session, node.target, node.options
    parts: dict[str, bytes] = {}
    code = b""
    if options["version"] is None:
        parts[CODE] = found.on_code(target._function)
        code = session.fingerprinter.of(target._function).digest
        session.store.note_recipe(code, Recipe(_quoted(found.code.pop(code))))
    else:
        parts["its `version`"] = combine(options["version"])
    format = options["format"]
    parts["its `format`"] = found.digest(format if isinstance(format, str) else (format.write, format.read))
    if ranks := {**session.config.defaults, **session.request(target)}.get("ranks"):
        parts["its `ranks`"] = found.digest(ranks)
    return Recipe(parts, code)


def open_call(node: TargetState, nodes: dict[str, TargetState]) -> None:
    session, target = node.session, node.target
    found = ArgumentHasher(session)
    recipe = own_parts(node, found)
    if (watch := node.options["watch"]) is not None:
        if node.name not in session.watched:
            with session.in_project():
                session.watched[node.name] = watch()
        recipe.parts["the value of its `watch`"] = found.digest(session.watched[node.name])
        found.code_files += found.files
        found.files = []

    # A `version` stands in for all of the code, the names of its parameters too.
    arguments = target._named_arguments() if node.options["version"] is None else target._written_arguments()
    fans: list[tuple[str, Placeholder]] = []
    whole: list[TargetState] = []
    for name in sorted(arguments):
        try:
            recipe.parts[f"{ARGUMENT}`{name}`"] = found.digest(arguments[name])
        except UnhashableValue as error:
            raise UnhashableValue(f"argument `{name}`: {error}") from None
        whole += [nodes[hole.source.name] for hole in found.holes if isinstance(hole.source, Target)]
        fans += [(name, hole) for hole in found.holes if not isinstance(hole.source, Target)]
        found.holes = []
    node.recipe_id = combine(node.name, recipe.parts, [upstream.identity for upstream in whole])

    # The rest only explains.
    recipe.parts.update(_file_parts(found.files + found.code_files))
    recipe.parts.update({f"the value of `{upstream.name}`": upstream.identity for upstream in whole})
    for parts in found.code.values():
        recipe.parts.update(_quoted(parts))
    node.recipe, node.untracked = recipe, list(found.untracked)
    node.own_files = files = [*found.files, *(file for file in found.code_files if file.digest)]
    node.files = list(dict.fromkeys(files + [file for upstream in whole for file in upstream.outputs]))

    sources = [_source(node, name, hole, nodes, found) for name, hole in fans]
    found.check_complete()
    node.read_on_import = sorted({path_of(file, session.project) for file in found.read_on_import})
    node.functions = [code for code in found.from_script if code is not target._function]
    if sources:
        node.shape, node.sources = shape_of(sources), sources
        node.streams = [source for source in sources if isinstance(source, BranchSource)]
    session.store.note_recipe(node.recipe_id, recipe)


def open_listing(node: TargetState) -> Result:
    """Find and hash the files of `pipeline.files`."""
    session = node.session
    root = session.project.root
    paths: set[str] = set()
    for pattern in node.target._patterns:
        exists = os.path.exists(root / pattern)
        if not exists and not glob.has_magic(pattern):
            raise ConfigError(f"{shown_as(os.fsencode(pattern))} does not exist; relative paths start from {root}")
        pattern = session.project.relative(pattern)  # the project's own path may hold brackets
        paths.update([pattern] if exists else glob.glob(pattern, root_dir=root, recursive=True))
    node.listing = sorted(File(path) for path in {os.path.normpath(path) for path in paths})
    found = ArgumentHasher(session)
    digest = found.digest(node.listing)
    found.check_complete()
    node.files, node.recipe = found.files, Recipe(_file_parts(found.files))
    node.recipe_id = key = combine(node.name, digest)
    session.store.note_recipe(key, node.recipe)
    known = node.results.get(key)
    if known is None or known.spoiled:
        session.store.add(node.name, Result(key, Value(digest, session.project.dumps(node.listing)), time.time()))
    return node.results[key]


def _source(
    node: TargetState, argument: str, hole: Placeholder, nodes: dict[str, TargetState], found: ArgumentHasher
) -> AxisSource:
    session, over = node.session, hole.source._over
    upstream = nodes[over.name] if isinstance(over, Target) else None
    source: AxisSource
    if upstream is None or upstream.listing is not None:
        own = ArgumentHasher(session)
        source = LiteralSource(over if upstream is None else upstream.listing or [], session, own, nodes)
        found.unhashed += own.unhashed
        found.from_script += own.from_script
        found.read_on_import |= own.read_on_import
        node.untracked += [sentence for sentence in own.untracked if sentence not in node.untracked]
    elif upstream.branched:
        source = BranchSource(upstream, session)
    elif ranks := upstream.result_at(0).value.ranks:
        source = ElementSource(
            upstream, session, Elements(ranks, tuple([id_of(n, session.project) for n in range(len(ranks))]))
        )
    elif (elements := upstream.result_at(0).elements) is None:
        if isinstance(error := session.splits.setdefault(upstream.keys[0], upstream), BaseException):
            raise error
        raise Postponed(f"a job will have to take `{upstream.name}` apart into its elements")
    elif elements.refusal:
        raise TeamsterError(f"{hole.source!r} over the value of `{upstream.name}`: {elements.refusal}")
    else:
        source = ElementSource(upstream, session, elements)
    source.hole, source.argument = hole, argument
    return source


def _quoted(parts: dict[str, bytes]) -> dict[str, bytes]:
    return {f"`{storable(name)}`": digest for name, digest in parts.items()}


def _file_parts(files: list[TrackedFile]) -> dict[str, bytes]:
    return {shown_as(file.path): file.digest for file in files}
