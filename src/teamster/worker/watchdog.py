"""The watchdog: a small process beside each supervisor, which kills the worker's tasks when they may no longer run.

That is when the worker's lease has ended (see `protocol.worker_lease`), or when the supervisor has died. It is a
process of its own so that it acts even if the supervisor is frozen.
"""

import ctypes
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from teamster.journal.processes import birth_of, process_table
from teamster.protocol.task_folders import remove_folder
from teamster.protocol.worker_lease import LeaseTimes, WorkerRecord, revocation_file

MARK = "TEAMSTER_WORKER"
"""A variable that the tasks' processes inherit, by which those that have left their parent are still found."""
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "_CONDOR_JOB_AD")
_IGNORED_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGTSTP")


class WatchdogConfig(msgspec.Struct):
    """What the supervisor tells its watchdog at the start."""

    supervisor: int
    mark: str
    record_file: str
    record: WorkerRecord


class Update(msgspec.Struct, omit_defaults=True):
    """A line from the supervisor."""

    confirmed: float = 0.0
    """When it sent a ping that the driver has now answered."""
    targets: list[str] | None = None
    scratch: str | None = None
    """The worker's scratch folder, which a supervisor that is killed cannot remove itself. Empty once it will."""
    leaves_cleanly: bool = False
    """It is about to exit with no task cut short, so what the tasks have left running is to be spared."""


def lease_clock() -> float:
    """The same in every process of a machine. On Linux it also counts the time for which the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def new_mark(job: str) -> str:
    return f"{job}/{process_table()}/{os.urandom(8).hex()}"


def _is_from_another_node(mark: str, own_mark: str) -> bool:
    """Whether `mark` is that of a worker of the same job on another machine."""
    job, table, _ = own_mark.split("/")
    return mark.startswith(f"{job}/") and not mark.startswith(f"{job}/{table}/")


class TaskProcesses:
    """All that a supervisor has started, however far removed, except the watchdog.

    They include what tasks on the job's other nodes have launched here, such as MPI ranks. Across a cut, those tasks
    cannot end them.
    """

    def __init__(self, supervisor: int, mark: str) -> None:
        self._mark = mark
        self.includes_launched = True
        self.supervisor: psutil.Process | None = None
        if os.getppid() == supervisor:  # otherwise it has died already
            with suppress(psutil.Error):
                self.supervisor = psutil.Process(supervisor)

    def _find(self) -> set[psutil.Process]:
        children: dict[int, list[psutil.Process]] = {}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid == os.getpid() or process.status() == psutil.STATUS_ZOMBIE:
                    continue
                children.setdefault(process.ppid(), []).append(process)
                if process == self.supervisor or self._is_marked(process):
                    found.append(process)
        for process in found:
            found += children.pop(process.pid, [])
        return set(found)

    def _is_marked(self, process: psutil.Process) -> bool:
        if process.uids().real != os.getuid():
            return False
        variables = process.environ()
        # A batch job that a task has submitted inherits the mark, and may run on this node.
        is_other_job = any(name in variables and variables[name] != os.environ.get(name) for name in _JOB_IDS)
        mark = variables.get(MARK, "")
        was_launched = self.includes_launched and _is_from_another_node(mark, self._mark)
        return (mark == self._mark or was_launched) and not is_other_job

    def pause(self) -> list[psutil.Process]:
        """Stop them, and the supervisor too, so that none starts another. Returns those that were not stopped yet."""
        seen: set[psutil.Process] = set()
        paused = []
        while new := self._find() - seen:
            seen |= new
            for process in new:
                with suppress(psutil.Error):
                    if process.status() != psutil.STATUS_STOPPED:
                        process.suspend()
                        paused.append(process)
        return paused

    def kill(self) -> None:
        """The supervisor is left stopped, because the job may end with it."""
        self.pause()
        for process in self._find() - {self.supervisor}:
            with suppress(psutil.Error):
                process.kill()


class Watchdog:
    """Owns the lease's deadline and the worker's record.

    A lost file system may block for ever, so only a second thread touches it, and the main thread keeps the time.
    """

    def __init__(self, setting: WatchdogConfig) -> None:
        self._processes = TaskProcesses(setting.supervisor, setting.mark)
        self._supervisor = setting.supervisor
        self._path, self._record = Path(setting.record_file), setting.record
        self._record.process_table = process_table()
        self._record.processes = [(pid, birth_of(pid) or 0) for pid in (setting.supervisor, os.getpid())]
        self._times = LeaseTimes(setting.record.reconnect_timeout)
        self._confirmed = self._renewed_by_file = lease_clock()
        self._is_revoked = False
        self._targets_changed = False
        self._leaves_cleanly = False
        self._writer: threading.Thread | None = None
        self._unread = b""
        self.scratch = ""

    def run(self) -> None:
        _continue_after_stops(self._times.ping)
        with suppress(OSError):
            os.write(1, b"ready\n")
        while self._read_updates():
            if self._age() > self._times.term:
                self._renew_late()
            if self._is_revoked:
                return self._fence("a driver has given up on this worker")
            if self._age() > self._times.term:
                return self._fence(f"neither the driver nor the run folder was reached for {self._age():.0f} s")
            if self._targets_changed or self._age() > self._times.silence / 2:
                self._start_writing(self._renew)
        if not self._leaves_cleanly:
            self._processes.supervisor = None  # it is dead, or waits for this process to end
            self._processes.includes_launched = False  # their tasks can reach them, and may be healthy
            self._processes.kill()
        return self._record_end()

    def _age(self) -> float:
        return lease_clock() - max(self._confirmed, self._renewed_by_file)

    def _read_updates(self) -> bool:
        """Wait a moment for the supervisor's lines. False once it has closed the pipe or died."""
        if not select.select([0], [], [], self._times.ping / 5)[0]:
            # A child that a plain Dask task has forked keeps the pipe open.
            return os.getppid() == self._supervisor and not self._leaves_cleanly
        data = os.read(0, 2**16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            update = msgspec.json.decode(line, type=Update)
            self._confirmed = max(self._confirmed, update.confirmed)
            self.scratch = self.scratch if update.scratch is None else update.scratch
            self._leaves_cleanly |= update.leaves_cleanly
            if update.targets is not None:
                self._record.targets, self._targets_changed = update.targets, True
        return bool(data)

    def _renew_late(self) -> None:
        """The whole job may have been frozen, with a driver that waited for it. Tasks stand still until we know."""
        paused = self._processes.pause()
        deadline = lease_clock() + self._times.margin / 2
        while self._age() > self._times.term and not self._is_revoked and lease_clock() < deadline:
            self._start_writing(self._renew)
            time.sleep(0.05)
        if self._age() <= self._times.term and not self._is_revoked:
            for process in paused:
                with suppress(psutil.Error):
                    process.resume()

    def _start_writing(self, write: Callable[[], None]) -> None:
        if self._writer is None or not self._writer.is_alive():
            self._writer = threading.Thread(target=write, daemon=True)
            self._writer.start()

    def _renew(self) -> None:
        """Write first and look second. A driver revokes first and reads second, so one of the two sees the other."""
        began = lease_clock()
        self._record.renewals += 1
        self._targets_changed = False
        try:
            self._write_record()
        except OSError:
            self._targets_changed = True
            time.sleep(self._times.ping)
            return
        try:
            revocation_file(self._path).open("rb").close()
            self._is_revoked = True
        except FileNotFoundError:
            self._renewed_by_file = began
        except OSError:
            time.sleep(self._times.ping)

    def _write_record(self) -> None:
        draft = self._path.with_name(f".{self._path.name}")
        draft.write_bytes(msgspec.json.encode(self._record))
        draft.replace(self._path)

    def _record_end(self, log_line: str = "") -> None:
        earlier_writer = self._writer
        self._record.ended = True

        def write() -> None:
            if earlier_writer:
                earlier_writer.join()
            with suppress(OSError):
                self._write_record()
                os.write(2, log_line.encode())

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        writer.join(5)

    def _fence(self, reason: str) -> None:
        self._processes.kill()
        self._record_end(f"teamster: {reason}, so its tasks were killed\n")
        if self._processes.supervisor:
            with suppress(psutil.Error):
                self._processes.supervisor.kill()


def _continue_after_stops(interval: float) -> None:
    """Have Linux send this process SIGCONT regularly, so that it still acts when its whole job is sent SIGSTOP."""
    signal.signal(signal.SIGCONT, lambda number, frame: None)  # Linux halts a timer whose signal has no handler
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL("librt.so.1")
        # struct sigevent is 64 bytes: a pointer, the signal, and zeros that ask for it to be sent.
        event = (ctypes.c_int * 16)()
        event[ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)] = signal.SIGCONT
        timer = ctypes.c_void_p()
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
            period = divmod(int(interval * 1e9), 10**9)
            library.timer_settime(timer, 0, (ctypes.c_long * 4)(*period, *period), None)


if __name__ == "__main__":
    for name in _IGNORED_SIGNALS:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    watchdog = Watchdog(msgspec.json.decode(sys.argv[1], type=WatchdogConfig))
    watchdog.run()
    remove_folder(watchdog.scratch)
    os._exit(0)  # the other thread may be stuck
