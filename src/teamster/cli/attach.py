"""`teamster attach`, and what `teamster run --detach` prints."""

from teamster.cli.app import EXIT_FAILED
from teamster.cli.logs import show_failures
from teamster.cli.output import remark
from teamster.cli.runs import Runs
from teamster.cli.status import follow_run
from teamster.display.text import harmless
from teamster.journal.folder import RunFolder, key_of
from teamster.model.errors import TeamsterError
from teamster.runs.ending import end_of_driver_log, wait_for_driver_jobs
from teamster.runs.handle import Run


def attach_to(runs: Runs, name: str | None, as_json: bool) -> int:
    """Returns the exit code, or raises what ended the run."""
    run = runs.current(name)
    if run is None:
        raise TeamsterError(f"there is nothing to attach to: {runs.none_yet}")
    folder = RunFolder(run.journal.parent)
    try:
        follow_run(run, watch=True, as_json=as_json)
        wait_for_driver_jobs(folder)
    except KeyboardInterrupt:
        if run.is_live:
            remark(f"the run goes on; `teamster cancel {folder.key}` ends it")
        raise
    if run.outcome == "finished":
        return 0
    show_failures([failure for failure in run.failures.values() if failure.traceback][:1])
    if run.outcome == "died":
        raise TeamsterError(f"the run's driver is gone, and no other will follow. {end_of_driver_log(folder)}".strip())
    if errors := [notice.text for notice in run.notices if notice.level == "error"]:
        raise TeamsterError(errors[-1])
    return EXIT_FAILED


def announce(run: Run) -> None:
    key = key_of(run.id)
    if (state := run.state) == "running":
        print(harmless(f"Run {key} is under way. `teamster attach` follows it, and `teamster cancel {key}` ends it."))
    else:
        print(harmless(f"Run {key} has {'ended' if state != 'finished' else 'finished'} already."))
