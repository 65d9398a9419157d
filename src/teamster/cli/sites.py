"""Commands that set up and check a site."""

from pathlib import Path
from typing import Annotated

import typer

from teamster.cli.app import EXIT_FAILED, AsJson, BackendName, app


@app.command()
def init(
    backend: Annotated[str | None, typer.Option(help="Which batch system to use, if there are several.")] = None,
    submit_via: Annotated[
        str | None, typer.Option(metavar="PREFIX", help='Run its commands through this, such as "ssh login1".')
    ] = None,
) -> None:
    """Find the batch system, and write a teamster.toml for it."""
    from teamster.sites.first_config import write_config

    text = write_config(Path.cwd(), backend, submit_via)
    print(f"{text}\nWrote this to teamster.toml. Next: teamster doctor")


@app.command()
def doctor(
    pools: Annotated[list[str] | None, typer.Argument(metavar="[POOL]...", help="All, unless named.")] = None,
    backend: BackendName = None,
    wait: Annotated[str, typer.Option(metavar="TIME", help="How long the jobs may take to start.")] = "10m",
    as_json: AsJson = False,
) -> None:
    """Send one small job through each pool, and report every step."""
    from teamster.cli.output import print_json
    from teamster.model.config import load_config
    from teamster.model.fields import checked_value, positive_time
    from teamster.sites.doctor import examine

    timeout = checked_value("--wait", wait, positive_time, "teamster doctor")
    config = load_config(Path.cwd(), {"backend": backend}, "teamster doctor")
    found = examine(config, pools or (), timeout, lambda text: None if as_json else print(text, flush=True))
    if as_json:
        print_json(found)
    if not found.ok:
        raise typer.Exit(EXIT_FAILED)


@app.command()
def script(
    pool: Annotated[str | None, typer.Argument(metavar="POOL", help="Needed where there are several.")] = None,
    backend: BackendName = None,
) -> None:
    """Print the job script that a pool would submit."""
    from teamster.model.config import load_config
    from teamster.model.errors import ConfigError
    from teamster.tasks.cluster import cluster_for

    config = load_config(Path.cwd(), {"backend": backend}, "teamster script")
    if pool is None and len(config.pools) > 1:
        raise ConfigError(f"there are several pools; name one of {', '.join(config.pools)}")
    print(cluster_for(config).script(pool), end="")
