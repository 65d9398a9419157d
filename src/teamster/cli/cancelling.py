"""`teamster cancel`."""

import json
import shutil
from typing import Annotated

import typer

from teamster.cli.app import DEFAULT_FILE, AsJson, PipelineFile, app
from teamster.model.errors import ConfigError, TeamsterError


@app.command()
def cancel(
    runs: Annotated[list[str] | None, typer.Argument(help="Runs to cancel, live ones too, by name or its end.")] = None,
    file: PipelineFile = DEFAULT_FILE,
    as_json: AsJson = False,
) -> None:
    """Cancel the jobs that ended or killed runs have left. A live run's are cancelled only if it is named."""
    from teamster.backends.base import NoAnswer
    from teamster.fleet import adoption, leases
    from teamster.journal.folder import RunFolder
    from teamster.model.config import load_config
    from teamster.model.fields import suggest
    from teamster.model.units import counted

    directory = load_config(file.absolute().parent).directory
    known = {name: folder for folder in RunFolder.all_in(directory) for name in (folder.name, folder.key)}
    for name in runs or ():
        if name not in known:
            raise ConfigError(f"there is no run {name!r} in {directory}; {suggest(name, known)}")
    named = {known[name] for name in runs or ()}

    cancelled: dict[str, list[str]] = {}
    spared, failures = set(), []
    for folder, held in leases.leases_in(directory):
        live = leases.is_live(held)
        driver = leases.driver_of(folder) if live else folder
        if named and named.isdisjoint({folder, driver}):
            continue
        lease = leases.Lease(folder)
        if not (named if live else lease.take_over(held)):
            spared.add(driver.name)
            continue
        try:
            cancelled[folder.name] = adoption.cancel_run(folder)
        except (NoAnswer, ConfigError) as error:
            failures.append(f"the jobs of run {folder.name} may still be there: {error}. Try again later")
            lease.hand_on()
        else:
            if not live:
                shutil.rmtree(folder.keys, ignore_errors=True)
                lease.end()

    if as_json:
        print(json.dumps({"cancelled": cancelled, "live": sorted(spared)}))
    else:
        lines = [f"Cancelled {counted(len(ids), 'job')} of run {name}." for name, ids in cancelled.items() if ids]
        lines += [f"Run {name} is live, so its jobs stay; `teamster cancel {name}` ends it." for name in sorted(spared)]
        print("\n".join(lines) or "No jobs were left." * (not failures))
    if failures:
        raise TeamsterError("\n".join(failures))
