"""Replaying a target or branch in this process."""

import bdb
import os
import pdb
import sys
import traceback
from collections.abc import Callable
from typing import Any

from teamster.model.errors import ConfigError, Skip, TeamsterError
from teamster.pipeline.definition import Pipeline, graph_of
from teamster.pipeline.explain import plan_only
from teamster.pipeline.plan.state import TargetState, describe_error
from teamster.pipeline.remote.build import Builder
from teamster.pipeline.run.resources import BranchResources
from teamster.pipeline.run.specs import SpecFactory
from teamster.protocol.task_folders import new_attempt_id, output_folder, remove_folder
from teamster.software.activation import active
from teamster.store.reading import no_branches_error, split_name
from teamster.store.records import State
from teamster.worker.context import Context, acting_as


def debug(pipeline: Pipeline, name: str, step: bool) -> bool:
    """Call the function with its real inputs, and open pdb where it raises. Returns whether it succeeded."""
    target, label = split_name(name)
    planner = plan_only(graph_of(pipeline), [target])
    planned = planner.targets[target]
    plan_context, function = planned.context, planned.definition.function
    if function is None:
        raise ConfigError(f"`{target}` is a list of files, and calls no function")
    software = plan_context.software.ready(planned.definition)
    if software and software.python:
        raise ConfigError(
            f"`{target}` has its own `python`, and `debug` calls it in this one. To debug it here, leave that key out"
        )
    position = _position(planned, label)
    if maker := planner.temporary_files.maker_of_deleted([*planned.files, *planned.element_files(position)]):
        raise TeamsterError(
            f"`{planned.name_at(position)}` takes temporary files of `{maker}`, which were deleted. "
            "To make and keep them, run the pipeline without `temporary=True`"
        )
    specs = SpecFactory(planned, split=False)
    spec, call = specs.target_spec, specs.branch_spec(position)
    resources = BranchResources(planned).asked_by(position)
    directory = specs.directory(call.key)
    output = output_folder(directory, new_attempt_id())
    context = Context(
        cores=resources.cores, memory=resources.memory, _seed=call.seed, _directory=directory, _output=output
    )
    succeeded = False

    def watched(*args: Any, **kwargs: Any) -> None:
        nonlocal succeeded
        succeeded = _call_under_pdb(function, args, kwargs, step)

    print(f"Replaying `{planned.name_at(position)}`", file=sys.stderr)
    builder = Builder(plan_context.store.layout, plan_context.project, "", plan_context.lag, watched)
    try:
        with plan_context.in_project(), acting_as(lambda: context), active.applied(software, bool(resources.gpus)):
            if resources.initializer:
                resources.initializer.imported()()
            builder.call_function(spec, call)
    finally:
        if not succeeded:
            remove_folder(output)
    if os.path.isdir(output):
        print(f"Its output is in {output}, until `teamster clean` removes it", file=sys.stderr)
    return succeeded


def _call_under_pdb(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], step: bool) -> bool:
    try:
        if step:
            return _step_through(function, args, kwargs)
        function(*args, **kwargs)
    except Skip as skip:
        print(f"It skips the branch: {skip}", file=sys.stderr)
    except bdb.BdbQuit:
        return False
    except (Exception, SystemExit) as error:
        below = (error.__traceback__ and error.__traceback__.tb_next) or error.__traceback__
        traceback.print_exception(type(error), error, below)
        pdb.post_mortem(below)
        return False
    return True


def _step_through(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """False if the user quit, which `runcall` keeps to itself."""

    class Debugger(pdb.Pdb):
        was_quit = False

        def set_quit(self) -> None:
            self.was_quit = True
            super().set_quit()

    (debugger := Debugger()).runcall(function, *args, **kwargs)
    return not debugger.was_quit


def _position(planned: TargetState, label: str | None) -> int:
    """The named branch, or else the first that failed, or else the first that is outdated."""
    if planned.errors and not planned.expanded:
        raise TeamsterError(
            f"`{planned.name}` fails before its function is called: {describe_error(planned.errors[0])}"
        )
    if label is not None and not planned.branched:
        raise no_branches_error(planned.name, label)
    position = None
    if planned.expanded and planned.recipe_id:
        last = planned.last_manifest
        failed = {last.keys[position] for position in last.errors or ()} if last else set()
        known = [position for position, key in enumerate(planned.result_keys) if key]
        known.sort(
            key=lambda position: (
                planned.result_keys[position] not in failed,
                planned.states[position] != State.OUTDATED,
            )
        )
        position = next(iter(known), None) if label is None else planned.position_of(label)
    if position is None or not planned.result_keys[position]:
        raise TeamsterError(
            f"the inputs of `{planned.name}` are not all up to date, or it has no branches. "
            f"`teamster why {planned.name}` tells more"
        )
    return position
