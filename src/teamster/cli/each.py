"""`teamster each`."""

from typing import Annotated

import typer

from teamster.cli.app import BackendName, app


@app.command()
def each(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A shell command on each line. - is standard input.")],
    cores: Annotated[int | None, typer.Option(metavar="N", help="The cores of each command.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory of each, such as 4GB.")] = None,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="The GPUs of each, such as 1 or a100:2.")] = None,
    duration: Annotated[str | None, typer.Option(metavar="TIME", help="How long each may need, such as 2h.")] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="The pool to run in.")] = None,
    retries: Annotated[int | None, typer.Option(metavar="N", help="Further attempts after a failure.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, and return once it has started.")
    ] = False,
    backend: BackendName = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Run each line of a file as a shell command. A line that has succeeded before is not run again."""
    from teamster.model.resources import check_request
    from teamster.pipeline.command_file import CommandFile
    from teamster.pipeline.plan.selection import select
    from teamster.pipeline.run.loop import run_pipeline

    asked = {"cores": cores, "memory": memory, "gpus": gpus, "duration": duration, "pool": pool, "retries": retries}
    request = check_request(asked, "teamster each")
    graph = CommandFile.read(file).graph(request)
    config = graph.config({"backend": backend}, "teamster each")
    selection = select(graph, (), None)
    if detach:
        from teamster.cli.attach import announce
        from teamster.pipeline.detach.launch import launch

        announce(launch(graph, selection, config))
    else:
        run_pipeline(graph, selection, config, quiet=quiet)
