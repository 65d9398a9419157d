"""Starting a detached run: its folder, what its drivers load, and the first of them."""

import os
import pickle
import subprocess
import sys
from contextlib import closing, suppress

from teamster.backends import open_backend
from teamster.fleet.cancelling import note_access
from teamster.journal.events import RunStarted
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.pipeline.detach.frozen import freeze
from teamster.pipeline.detach.launch_file import MODULE, UNDER_WAY, Launch, save_launch
from teamster.pipeline.graph import Graph
from teamster.pipeline.plan.selection import Selection
from teamster.runs.claim import DriverClaim, cancel_file
from teamster.runs.ending import end_of_driver_log
from teamster.runs.handle import Run, run_in
from teamster.runs.liveness import refuse_beside_detached_run
from teamster.store.projects import leased_store
from teamster.tasks.record import command_line, logger, unused_batch_system_notice
from teamster.values.wire import unpickle_failure


def launch(graph: Graph, selection: Selection, config: Config, errors: str | None = None) -> Run:
    """Returns once the run is planned and has its driver, or a job for one. Raises what went wrong until then."""
    open_backend(config)
    refuse_beside_detached_run(config)
    with leased_store(config):  # a run that another one would refuse leaves no folder
        pass
    initializer = [config.initializer.partition(":")[0]] if isinstance(config.initializer, str) else []
    frozen = freeze(graph, selection.definitions, initializer)

    folder = RunFolder.create(config.directory, config.base)
    folder.jobs.mkdir(mode=0o700)
    folder.logs.mkdir()
    note_access(folder, config)
    umask = 0o777 & ~folder.logs.stat().st_mode
    targets = [target.name for target in selection.definitions]
    save_launch(folder, Launch(config, pickle.dumps(frozen), targets, selection.labels, selection.first, errors, umask))
    claim = DriverClaim(folder)
    claim.take_new()
    try:
        with closing(Journal(folder.journal)) as journal:
            host = os.uname().nodename
            journal.write(RunStarted(backend=config.backend, host=host, pid=os.getpid(), command=command_line()))
        answer = _start_driver(folder)
    except BaseException:  # also Ctrl-C: the user has not been told of a run, so none may go on
        with suppress(OSError):
            cancel_file(folder).touch()
            claim.end()
        raise
    if not answer:
        claim.end()
        raise TeamsterError(f"the detached driver ended before the run was under way. {end_of_driver_log(folder)}")
    if answer != UNDER_WAY:
        error = unpickle_failure(answer)
        if isinstance(error, TeamsterError):
            raise error from None
        raise error
    if text := unused_batch_system_notice(config):  # the driver has no terminal to say it in
        logger.warning("teamster: %s", text)
    return run_in(folder)


def _start_driver(folder: RunFolder) -> bytes:
    """In a session of its own, with none of this process's streams. Returns its answer."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answers:
        try:
            with (folder.logs / "driver.log").open("ab") as log:
                command = [sys.executable, "-P", "-m", MODULE, str(folder.path), "--pipe", str(writing)]
                subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[writing],
                    start_new_session=True,
                    check=False,
                )
        except OSError as error:
            raise ConfigError(f"cannot start a detached driver with {sys.executable}: {error}") from None
        finally:
            os.close(writing)
        return answers.read()
