"""The process that drives a detached run.

The first driver runs where the run was launched. With `[driver]` it only plans, so that errors come back at once, and
then leaves the run to a chain of jobs. A driver hands over by exiting on the spot, exactly as if it had been killed:
tasks store their own results, and the next driver adopts the jobs and what runs in them.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from teamster.backends.base import NoAnswer
from teamster.journal.events import BatchEnded, DriverChanged, Event, Notice, RunEnded, StandingWarnings
from teamster.journal.folder import RunFolder
from teamster.journal.lease import Holder
from teamster.journal.log import Journal
from teamster.model.errors import ConfigError, TeamsterError
from teamster.pipeline.detach.launch_file import UNDER_WAY, Launch, load_launch
from teamster.pipeline.detach.successors import (
    CANNOT_SUBMIT,
    TOP_UP_INTERVAL,
    DriverChain,
    end_leases_of,
    for_this_node,
)
from teamster.runs import claim as claims
from teamster.runs.claim import DriverClaim, Ending
from teamster.runs.ending import CANCELLED, cancel_workers, end_of_driver_log
from teamster.runs.liveness import has_ended
from teamster.runs.notify import Notifier
from teamster.store.records import storable

MAX_DEATHS = 3
_HOLDERS_KEPT = 20
_LONGEST_ERROR = 20_000


def drive_in_background(folder: RunFolder, pipe: int) -> NoReturn:
    os.set_inheritable(pipe, False)
    signal.signal(signal.SIGHUP, lambda *_: None)  # not SIG_IGN, which jobs would inherit
    launch, held, claim = load_launch(folder), claims.claim_in(folder), DriverClaim(folder)
    if launch and held and claim.take_over(held):
        DetachedDriver(folder, launch, claim, pipe=pipe).drive()
    _exit(0)


def drive_in_job(folder: RunFolder, tag: str, early_signals: Sequence[int]) -> NoReturn:
    """`early_signals` grows by each SIGTERM, until the driver has a handler of its own."""
    if not folder.jobs.is_dir():
        sys.exit(f"teamster: {folder.path} is not visible here; set `directory` to a shared folder")
    if launch := load_launch(folder):
        os.umask(launch.umask)
        launch.config = for_this_node(launch.config)
        try:
            chain = DriverChain(folder, launch.config, tag)
        except ConfigError as error:
            sys.exit(f"teamster: {error}. {CANNOT_SUBMIT}")
        claim, handover = DriverClaim(folder), chain.handover_time()
        if chain.wait_for_turn(claim, handover, early_signals):
            DetachedDriver(
                folder, launch, claim, chain=chain, tag=tag, handover=handover, early_signals=early_signals
            ).drive()
    _exit(0)


class DetachedDriver:
    """Owns the run's claim, journal and chain record while it is this process's turn.

    The pipeline runs in the main thread. One more thread renews the claim, and another keeps successors queued.
    """

    def __init__(
        self,
        folder: RunFolder,
        launch: Launch,
        claim: DriverClaim,
        *,
        pipe: int | None = None,
        chain: DriverChain | None = None,
        tag: str | None = None,
        handover: float | None = None,
        early_signals: Sequence[int] = (),
    ) -> None:
        self._folder, self._launch, self._config, self._claim = folder, launch, launch.config, claim
        self._pipe, self._chain, self._tag, self._handover = pipe, chain, tag, handover
        self._early_signals = early_signals
        self._chain_record = claims.load_chain_record(folder)
        self._journal = Journal(folder.journal)
        self._notifier = Notifier(self._config, folder, self._journal)
        self._journal.listeners += [self._notifier.on_event, self._note_progress]
        self._lock = threading.RLock()
        """Held to change the chain record, and for good by whichever thread ends the process."""
        self._queue_lock = threading.Lock()
        self._is_planned = self._is_ending = False
        self._warnings: set[str] = set()

    def drive(self) -> NoReturn:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        error: BaseException | None = None
        try:
            threading.Thread(target=self._watch, name="teamster-claim", daemon=True).start()
            if self._chain_record.ending is None:
                self._take_over()
                if self._chain:
                    self._hand_over_on_signals(self._chain)
                self._run_pipeline()
            self._is_ending = True
        except BaseException as raised:
            self._is_ending = True
            error = raised
        self._end(error)

    # Beginning

    def _take_over(self) -> None:
        record = self._chain_record
        earlier, last_tag, has_died = record.holders, record.job_tag, record.is_driving
        with self._lock:
            record.holders = [*earlier[-_HOLDERS_KEPT:], Holder.this_process()]
            record.job_tag, record.is_driving = self._tag, True
            if has_died:  # counted before a successor is queued, so that the chain cannot go on for ever
                record.deaths += 1
            claims.save_chain_record(self._folder, record)
        self._journal.end_torn_line()
        job = os.environ.get("TEAMSTER_JOB_ID") if self._chain else None
        self._journal.write(DriverChanged(host=os.uname().nodename, pid=os.getpid(), job=job))
        if self._chain:
            # First of all, in case this driver is killed too, and before a worker can take the last free place.
            self._chain.try_to_top_up(self._warn)
            threading.Thread(target=self._keep_successors, name="teamster-successors", daemon=True).start()
        end_leases_of(earlier, self._config)
        if claims.cancel_file(self._folder).exists():
            raise KeyboardInterrupt
        if self._chain and has_died:
            self._judge_death(*self._chain.how_it_ended(last_tag))

    def _judge_death(self, account: str, is_to_blame: bool) -> None:
        if not is_to_blame:
            with self._lock:
                self._chain_record.deaths -= 1
                claims.save_chain_record(self._folder, self._chain_record)
        elif self._chain_record.deaths < MAX_DEATHS:
            self._warn(f"the driver died ({account}), and its successor has taken over")
        else:
            raise TeamsterError(
                f"the driver died {MAX_DEATHS} times in a row with no task finished, so the run stops. The last was "
                f"{account}. If it lacked memory or time, raise [driver] memory or walltime. "
                + end_of_driver_log(self._folder)
            )

    def _hand_over_on_signals(self, chain: DriverChain) -> None:
        """A signal that came earlier was held back, so that this driver could queue its successor."""
        for name in ("SIGTERM", *chain.jobs.backend.warning_signals):
            signal.signal(signal.Signals[name], lambda *_: self._hand_over("its job was told to end"))
        if self._early_signals:
            self._hand_over("its job was told to end")

    def _run_pipeline(self) -> None:
        from teamster.pipeline.detach.building import DetachedBuild  # slow to import, so only now

        if self._config.driver and not self._chain:
            self._chain = DriverChain(self._folder, self._config, None)
        build = DetachedBuild(self._folder, self._launch, self._journal, self._on_planned)
        build.run(follows_another=self._tag is not None)

    def _on_planned(self) -> None:
        if self._is_planned:
            return
        self._is_planned = True
        if self._chain and not self._tag:
            first = self._queue_first_jobs(self._chain)
            self._hand_over(f"job {first} will drive it")
        self._answer(UNDER_WAY)

    def _queue_first_jobs(self, chain: DriverChain) -> str | None:
        self._folder.mark_driver_jobs()
        return chain.top_up()[0].id

    def _answer(self, answer: bytes) -> None:
        """Tell the launcher, which may have gone."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            with suppress(OSError), open(pipe, "wb") as file:
                file.write(answer)

    # Meanwhile

    def _watch(self) -> None:
        was_cancelled = False
        while True:
            if not self._claim.renew():
                with self._lock:  # unless this driver has just ended the claim itself
                    print("teamster: another process has taken over this run", file=sys.stderr)
                    _exit(1)
            if not (was_cancelled or self._is_ending) and claims.cancel_file(self._folder).exists():
                was_cancelled = True
                os.kill(os.getpid(), signal.SIGINT)
            if self._handover and time.time() > self._handover:
                self._hand_over("its job neared its walltime", at_walltime=True)
            time.sleep(claims.HEARTBEAT)

    def _keep_successors(self) -> None:
        assert self._chain
        while True:
            time.sleep(TOP_UP_INTERVAL)
            with self._queue_lock:
                if not self._is_ending:
                    self._chain.try_to_top_up(self._warn)

    def _note_progress(self, event: Event) -> None:
        # The journal's lock is held here, so waiting for this one could deadlock with a handover.
        if isinstance(event, BatchEnded) and event.done and self._chain_record.deaths:
            self._chain_record.deaths = 0
            with suppress(OSError):
                claims.save_chain_record(self._folder, self._chain_record)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._journal.write(Notice(text=storable(text), level="warning"))

    # Leaving

    def _hand_over(self, reason: str, at_walltime: bool = False) -> None:
        """Exit, and leave the run to the next driver. It returns only if the run is ending anyway."""
        if self._is_ending:
            return
        with self._lock:
            if self._is_ending:
                return
            if at_walltime and not self._is_planned:  # it counts as a death, or the chain could go on for ever
                print("teamster: the walltime was too short to load and plan the run", file=sys.stderr)
            else:
                self._chain_record.is_driving = False
                if at_walltime:
                    self._chain_record.deaths = 0
            with suppress(OSError):
                claims.save_chain_record(self._folder, self._chain_record)
            self._journal.write(StandingWarnings(texts=[f"the run waits for a driver job to start ({reason})"]))
            self._claim.hand_on()
            self._answer(UNDER_WAY)
            _exit(0)

    def _end(self, error: BaseException | None) -> NoReturn:
        """Each step may be repeated by a successor, should this driver be killed on the way."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        with self._lock:
            if not self._claim.renew():
                _exit(1)
            if self._chain_record.ending is None:
                self._chain_record.ending = self._record(error)
                with suppress(OSError):
                    claims.save_chain_record(self._folder, self._chain_record)
        from teamster.values.wire import pickle_failure

        if not has_ended(self._folder):
            if self._tag and error and not self._is_planned and not self._config.keep:
                with suppress(NoAnswer, ConfigError):  # this driver may have failed before it adopted them
                    cancel_workers(self._folder)
            self._notifier.run_ended(self._chain_record.ending)
            self._journal.write(RunEnded(outcome=self._chain_record.ending))
        with self._lock, self._queue_lock:
            self._claim.end()
            if self._chain:
                with suppress(NoAnswer, ConfigError):  # they also leave as soon as they start
                    self._chain.jobs.cancel(except_tag=self._tag)
            self._answer(UNDER_WAY if error is None else pickle_failure(_for_launcher(error)))
            _exit(0)

    def _record(self, error: BaseException | None) -> Ending:
        if error is None:
            return "finished"
        if isinstance(error, KeyboardInterrupt | SystemExit):
            text = CANCELLED if claims.cancel_file(self._folder).exists() else "the driver was told to end"
            self._journal.write(Notice(text=text, level="error"))
            return "interrupted"
        if not isinstance(error, TeamsterError):
            traceback.print_exception(error)
        text = str(error) if isinstance(error, TeamsterError) else f"the driver failed: {error!r}"
        self._journal.write(Notice(text=storable(text, _LONGEST_ERROR), level="error"))
        return "failed"


def _for_launcher(error: BaseException) -> BaseException:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return TeamsterError("the run was ended before it was under way")
    return error


def _exit(status: int) -> NoReturn:
    """Without the handlers that would close the cluster and cancel its jobs."""
    with suppress(OSError, ValueError, RuntimeError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
