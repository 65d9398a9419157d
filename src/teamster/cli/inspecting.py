"""Commands that look at runs. They change nothing, so they are safe from another terminal while a run goes on."""

from pathlib import Path
from typing import Annotated

import typer

from teamster.cli.app import DEFAULT_FILE, AsJson, Directory, PipelineFile, app
from teamster.cli.completion import complete_name
from teamster.cli.parameters import Assignments, GivenParameters, ParameterFiles

RunName = Annotated[str | None, typer.Option("--run", metavar="ID", help="A run that `teamster history` lists.")]
_NAME_HELP = "A target, a branch such as 'align[S017]', or a function."


@app.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date until the run ends.")] = False,
    run: RunName = None,
    file: PipelineFile = DEFAULT_FILE,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Show the run that is going on, or else the last one."""
    from teamster.cli.runs import Runs
    from teamster.cli.status import show_status

    show_status(Runs(file, directory), run, watch, as_json)


@app.command()
def why(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help=f"{_NAME_HELP} Or a file's path.", autocompletion=complete_name),
    ] = None,
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Say why something waits, or why it is outdated."""
    from teamster.cli.runs import Runs
    from teamster.cli.why import show_why

    show_why(Runs(file, directory, GivenParameters(assignments, parameter_files)), name, as_json)


@app.command()
def provenance(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME_OR_FILE",
            help="A target, a branch such as 'align[S017]', or a file that was returned or published.",
            autocompletion=complete_name,
        ),
    ],
    everything: Annotated[bool, typer.Option("--all", help="Show long lists in full.")] = False,
    file: PipelineFile = DEFAULT_FILE,
    as_json: AsJson = False,
) -> None:
    """Say how a result was made, back to the raw inputs."""
    from teamster.cli.output import print_json
    from teamster.cli.runs import Runs
    from teamster.display.text import harmless
    from teamster.pipeline.definition import find_store
    from teamster.pipeline.provenance.lookup import ResultFinder
    from teamster.pipeline.provenance.report import as_text
    from teamster.pipeline.provenance.tracing import trace
    from teamster.store.index import Store

    found = trace(ResultFinder(Store(find_store([Runs(file, None).project]))), name)
    if as_json:
        print_json(found)
    else:
        print(harmless(as_text(found, everything)))


@app.command()
def logs(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP, autocompletion=complete_name)],
    follow: Annotated[bool, typer.Option("--follow", "-F", help="Go on printing until it has finished.")] = False,
    run: RunName = None,
    file: PipelineFile = DEFAULT_FILE,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Print what a task wrote, in the last run that ran it."""
    from teamster.cli.logs import show_logs
    from teamster.cli.runs import Runs

    if ":" in name:
        from teamster.pipeline.command_file import branch_named

        name = branch_named(name)
    show_logs(Runs(file, directory), name, run, follow, as_json)


@app.command()
def history(
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many runs to list.")] = 20,
    file: PipelineFile = DEFAULT_FILE,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """List the latest runs."""
    from teamster.cli.runs import Runs
    from teamster.cli.status import show_history

    show_history(Runs(file, directory), limit, as_json)


@app.command()
def graph(
    format: Annotated[str, typer.Option(metavar="mermaid|dot", help="The language to write it in.")] = "mermaid",
    run: RunName = None,
    file: PipelineFile = DEFAULT_FILE,
    assignments: Assignments = None,
    parameter_files: ParameterFiles = None,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Print the graph of targets, coloured by state."""
    from teamster.cli.reports import show_graph
    from teamster.cli.runs import Runs

    show_graph(Runs(file, directory, GivenParameters(assignments, parameter_files)), run, format, as_json)


@app.command()
def report(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write it. [default: report.html]")
    ] = None,
    run: RunName = None,
    file: PipelineFile = DEFAULT_FILE,
    directory: Directory = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print its figures as JSON.")] = False,
) -> None:
    """Write a web page about a run. It shows the timeline, the failures, and what to ask for next time."""
    from teamster.cli.reports import write_report
    from teamster.cli.runs import Runs

    write_report(Runs(file, directory), run, output, as_json)
