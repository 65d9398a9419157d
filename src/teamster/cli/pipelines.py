"""Commands that run a pipeline and manage its store."""

import json
import math
import shlex
import sys
import warnings
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from teamster.cli.app import DEFAULT_FILE, EXIT_FAILED, AsJson, BackendName, Directory, PipelineFile, app
from teamster.cli.completion import complete_name
from teamster.cli.output import remark
from teamster.cli.parameters import Assignments, GivenParameters, ParameterFiles
from teamster.display.text import a_few, harmless
from teamster.model.errors import ConfigError, PipelineFailed, TeamsterError
from teamster.model.units import counted, format_memory

if TYPE_CHECKING:
    from teamster.pipeline.cleaning import CleanSummary
    from teamster.pipeline.definition import Pipeline
    from teamster.store.layout import Layout

_HELP = "A target, a branch such as 'align[S017]', or a pattern such as 'call[A,*]'."
Name = Annotated[str, typer.Argument(metavar="NAME", help=_HELP, autocompletion=complete_name)]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help=_HELP, autocompletion=complete_name)]


@app.command()
def run(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="Targets, or branches such as 'call[A,*]'. All, unless named.",
            autocompletion=complete_name,
        ),
    ] = None,
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    backend: BackendName = None,
    errors: Annotated[
        str | None, typer.Option(metavar="stop|continue|omit", help="What a failure does to the rest of the run.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="TIME", help="Leave idle jobs for so long, for the next run to adopt.")
    ] = None,
    first: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Build only the first N branches, and what they need.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, and return once it has started.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Say what would be built, why, and at what cost.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the dry run as JSON.")] = False,
) -> None:
    """Build what is outdated."""
    from teamster.model.fields import checked_value
    from teamster.pipeline.definition import graph_of
    from teamster.pipeline.options import check_errors

    errors = checked_value("--errors", errors, check_errors, "teamster run")
    if as_json and not dry_run:
        raise ConfigError("--json goes with --dry-run. For a run's outcome as JSON, use `teamster status --json`")
    graph = graph_of(GivenParameters(assignments, parameter_files).load(file))
    config = graph.config({"backend": backend, "keep": keep}, "teamster run")
    if dry_run:
        from teamster.pipeline.dry_run import dry_run_table, forecast_text
        from teamster.pipeline.explain import explain_plan, preview_run
        from teamster.pipeline.forecast import forecast
        from teamster.pipeline.run.destinations import files_to_publish

        planner = preview_run(graph, targets or (), config, first)
        explanations = explain_plan(planner)
        expected = forecast(planner, explanations)
        if as_json:
            by_target = {name: asdict(each) for name, each in expected.targets.items()}
            print(
                json.dumps([asdict(each) | {"forecast": by_target.get(each.name)} for each in explanations], indent=2)
            )
        else:
            print(harmless(dry_run_table(explanations, files_to_publish(planner.targets.values()))))
            if expected.targets:
                print("\n" + harmless(forecast_text(expected)))
        return
    from teamster.pipeline.plan.selection import select
    from teamster.pipeline.run.loop import run_pipeline
    from teamster.pipeline.run.progress import traceback_of, without_command_output

    selection = select(graph, targets or (), first)
    try:
        if detach:
            from teamster.cli.attach import announce
            from teamster.pipeline.detach.launch import launch

            announce(launch(graph, selection, config, errors))
        else:
            run_pipeline(graph, selection, config, errors=errors, quiet=quiet)
    except PipelineFailed as failed:
        name, error = next(iter(failed.failures.items()))
        if trace := traceback_of(error):
            print(harmless(f"In `{name}`:\n{without_command_output(trace, error)}"), file=sys.stderr)
        raise


@app.command()
def attach(
    name: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run that `teamster history` lists.")] = None,
    file: PipelineFile = DEFAULT_FILE,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Follow a run to its end, and exit as it does. Ctrl-C leaves it going."""
    from teamster.cli.attach import attach_to
    from teamster.cli.runs import Runs

    raise typer.Exit(attach_to(Runs(file, directory), name, as_json))


@app.command()
def read(
    name: Name,
    file: PipelineFile = DEFAULT_FILE,
    partial: Annotated[bool, typer.Option("--partial", help="Print the branches that are finished.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the value of a target or branch."""
    import pprint

    from teamster.store.reading import read_stored
    from teamster.values.files import File

    with warnings.catch_warnings(record=True) as caught:
        value, unfinished = read_stored(_store_of(file), name, {}, partial)
    for warning in caught:
        remark(str(warning.message))
    if unfinished:
        remark(f"this leaves out {counted(len(unfinished), 'branch')} without a value: {a_few(unfinished)}")
    if not as_json:
        print(value if isinstance(value, str | File) else pprint.pformat(value, width=120, sort_dicts=False))
        return
    try:
        print(json.dumps(_jsonable(value), indent=2))
    except (TypeError, RecursionError) as error:
        raise TeamsterError(f"`{name}` cannot be printed as JSON: {error}. Use tm.read in Python") from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)  # JSON has no such numbers
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        keys = [",".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in value]
        if len(set(keys)) < len(keys):  # such as 1 and "1"
            keys = [repr(key) for key in value]
        if len(set(keys)) < len(keys):
            raise TypeError("two of its keys have the same text")
        return dict(zip(keys, map(_jsonable, value.values()), strict=True))
    if isinstance(value, list | tuple | set | frozenset):
        return [_jsonable(part) for part in value]
    if is_dataclass(value) and not isinstance(value, type):
        return _jsonable(asdict(value))
    for method in ("__fspath__", "isoformat", "tolist", "to_dict"):
        if hasattr(value, method):
            return _jsonable(getattr(value, method)())
    raise TypeError(f"it holds a {type(value).__name__}")


@app.command()
def invalidate(names: Names, file: PipelineFile = DEFAULT_FILE, as_json: AsJson = False) -> None:
    """Have targets or branches built anew by the next run."""
    from teamster.pipeline import maintenance

    counts = maintenance.invalidate(_store_of(file), names)
    if as_json:
        print(json.dumps(counts, indent=2))
        return
    for name, count in counts.items():
        print(f"`{name}`: {counted(count, 'result')} invalidated.")


@app.command()
def accept(
    names: Names,
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    as_json: AsJson = False,
) -> None:
    """Keep the results of targets or branches after a harmless edit."""
    from teamster.pipeline import maintenance

    outcome = maintenance.accept(GivenParameters(assignments, parameter_files).load_as_last_run(file), names)
    if as_json:
        print(json.dumps({name: {"accepted": a, "outdated": o} for name, (a, o) in outcome.items()}, indent=2))
        return
    for name, (accepted, outdated) in outcome.items():
        if accepted or outdated:
            rest = f"; {outdated:,} with no result to keep will be built" if outdated else ""
            print(f"`{name}`: {counted(accepted, 'result')} accepted{rest}.")
        else:
            print(f"`{name}` is up to date already.")


@app.command()
def rename(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The name that it had.", autocompletion=complete_name)],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its name in the pipeline.", autocompletion=complete_name)],
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    as_json: AsJson = False,
) -> None:
    """Keep the results of a target that was renamed."""
    from teamster.pipeline import maintenance

    pipeline, layout = _pipeline_and_store(file, GivenParameters(assignments, parameter_files))
    summary = maintenance.rename(layout, pipeline, old, new)
    if as_json:
        print(json.dumps(summary._asdict(), indent=2))
        return
    print(harmless(f"`{old}` is now `{new}`: {counted(summary.kept, 'result')} kept."))
    if summary.used_seed:
        print(
            harmless(
                f"{counted(summary.used_seed, 'result')} will be built again, because the target used its random "
                "seed, and the seed depends on its name. To keep what the old seeds gave, run: teamster accept "
                f"{shlex.quote(new)}"
            )
        )


@app.command()
def clean(
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Free it without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only show what would be freed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free the results of earlier code and arguments, and the folders of old runs."""
    from teamster.pipeline import maintenance

    pipeline, layout = _pipeline_and_store(file, GivenParameters(assignments, parameter_files))
    delete = yes and not dry_run
    summary = maintenance.clean(layout, pipeline, delete)
    if as_json:
        print(json.dumps({**asdict(summary), "total_bytes": summary.total_bytes, "freed": delete}, indent=2))
    elif not summary:
        print("There is nothing to free.")
    else:
        _show_cleaning(summary, "Freed" if delete else "Would free")
        if delete or dry_run:
            return
        if not sys.stdin.isatty():
            print("Nothing was deleted. To free it, run `teamster clean --yes`.")
        elif typer.confirm("Free it?"):
            print(f"Freed {format_memory(maintenance.clean(layout, pipeline, delete=True).total_bytes)}.")


def _show_cleaning(summary: "CleanSummary", verb: str) -> None:
    print(f"{verb} {format_memory(summary.total_bytes)}:")
    if summary.results or summary.value_bytes:
        targets = f" of {a_few(list(summary.results))}" if summary.results else ""
        print(
            f"  {counted(sum(summary.results.values()), 'old result')}{targets}: {format_memory(summary.value_bytes)}"
        )
    if summary.work_folders:
        print(f"  {counted(summary.work_folders, 'folder')} of old branches: {format_memory(summary.work_bytes)}")
    if summary.run_folders:
        print(f"  {counted(summary.run_folders, 'folder')} of old runs: {format_memory(summary.run_bytes)}")


@app.command()
def debug(
    name: Name,
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    step: Annotated[bool, typer.Option("--step", help="Stop at the function's first line.")] = False,
) -> None:
    """Replay a target or branch here, with its real inputs, under pdb."""
    from teamster.pipeline.debug import debug as replay

    if not replay(GivenParameters(assignments, parameter_files).load_as_last_run(file), name, step):
        raise typer.Exit(EXIT_FAILED)
    print("It raised nothing here. Its result was not stored.", file=sys.stderr)


def _pipeline_and_store(file: Path, parameters: GivenParameters) -> "tuple[Pipeline | None, Layout]":
    """A notebook's project has no file to load."""
    from teamster.model.config import load_config
    from teamster.pipeline.definition import graph_of
    from teamster.store.projects import layout_for

    if file == DEFAULT_FILE and not file.exists() and not any(parameters):
        return None, layout_for(load_config(Path.cwd()))
    pipeline = parameters.load(file)
    return pipeline, layout_for(graph_of(pipeline).config())


def _store_of(file: Path) -> "Layout":
    """Found without running the file."""
    from teamster.pipeline.definition import find_store

    folder = (file if file.is_dir() else file.parent).absolute()
    return find_store([folder, *(folder.parents if file == DEFAULT_FILE and not file.exists() else ())])
