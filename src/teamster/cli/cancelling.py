"""`teamster cancel`."""

import json
import shutil
from typing import Annotated

import typer

from teamster.cli.app import DEFAULT_FILE, AsJson, Directory, PipelineFile, app
from teamster.model.errors import ConfigError, TeamsterError


@app.command()
def cancel(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs that `teamster history` lists, live ones too.")
    ] = None,
    file: PipelineFile = DEFAULT_FILE,
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Cancel a run, or the jobs that ended runs have left.

    A run that is still going is cancelled only if you name it.
    """
    from teamster.backends.base import NoAnswer
    from teamster.cli.runs import Runs
    from teamster.fleet import cancelling, leases
    from teamster.journal.folder import CONFORMANCE, DOCTOR, RunFolder
    from teamster.model.units import counted
    from teamster.runs.claim import claimed_runs
    from teamster.runs.ending import cancel_detached
    from teamster.runs.liveness import detached_run_lives

    runs = Runs(file, directory)
    check_directories = [runs.directory / DOCTOR, runs.directory / CONFORMANCE]
    checks = [folder for place in check_directories for folder in RunFolder.all_in(place)]
    named = {runs.named(name, checks) for name in names or ()}

    cancelled: dict[str, list[str]] = {}
    failures: list[str] = []
    spared, of_others = set(), []

    def note_failure(folder: RunFolder, error: Exception) -> None:
        failures.append(f"the jobs of run {folder.name} may still be there: {error}. Try again later")

    detached = [folder for folder in claimed_runs(runs.directory) if folder.is_mine and not folder.is_copy]
    for folder in detached:
        if folder not in named and (named or runs.is_of_another_project(folder)):
            continue
        if not named and detached_run_lives(folder):
            spared.add(folder.name)
            continue
        try:
            cancelled[folder.name] = cancel_detached(folder)
        except (NoAnswer, ConfigError) as error:
            note_failure(folder, error)
    for folder, held in [lease for place in (runs.directory, *check_directories) for lease in leases.leases_in(place)]:
        if not named and (folder.is_copy or runs.is_of_another_project(folder)):
            continue
        if folder in detached or leases.driver_of(folder) in detached:
            continue
        live = leases.is_live(held)
        driver = leases.driver_of(folder) if live else folder
        if named and named.isdisjoint({folder, driver}):
            continue
        if not folder.is_mine:
            of_others.append(folder.name)
            continue
        lease = leases.RunLease(folder)
        may_cancel = bool(named) if live else lease.take_over(held)
        if not may_cancel:
            spared.add(driver.name)
            continue
        try:
            cancelled[folder.name] = cancelling.cancel_run(folder)
        except (NoAnswer, ConfigError) as error:
            note_failure(folder, error)
            lease.hand_on()
        else:
            if not live:
                shutil.rmtree(folder.keys, ignore_errors=True)
                lease.end()

    about_others = [f"Run {name} belongs to another user, and only they can cancel its jobs." for name in of_others]
    if named:
        failures += about_others
    if as_json:
        print(json.dumps({"cancelled": cancelled, "live": sorted(spared)}))
    else:
        lines = [f"Cancelled {counted(len(ids), 'job')} of run {name}." for name, ids in cancelled.items() if ids]
        lines += [f"Run {name} is live, so its jobs stay; `teamster cancel {name}` ends it." for name in sorted(spared)]
        if not named:
            lines += about_others
        if lines or not failures:
            print("\n".join(lines) or "No jobs were left.")
    if failures:
        raise TeamsterError("\n".join(failures))
